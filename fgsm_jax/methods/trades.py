"""TRADES (Zhang et al., 2019), a multi-step baseline: keeps predictions steady in the ball."""

import jax
import jax.numpy as jnp

from fgsm_jax import randomness
from fgsm_jax.methods import attacks
from fgsm_jax.methods.base import preset
from fgsm_jax.methods.step import Step
from fgsm_jax.parts import Weight

_NUDGE = 0.001


def start(step: Step) -> jax.Array:
    """A little off the image, where the divergence has a zero gradient."""
    return step.clean + _NUDGE * randomness.normal(step.uniform(step.clean.shape[1:]))


def attack(step: Step, *, step_size: float, steps: int) -> jax.Array:
    """Raises the divergence from the clean prediction, or from the mixed label after CutMix."""
    reference = step.soft_labels
    if reference is None:
        reference = jax.nn.softmax(step.frozen_logits(train=False, precise=True)(step.clean))

    def climb(points: jax.Array, count: int, precise: bool) -> jax.Array:
        logits_fn = step.frozen_logits(train=False, precise=precise)

        # This differs from the divergence by a constant.
        def cross_entropy(x: jax.Array) -> jax.Array:
            return -(reference * jax.nn.log_softmax(logits_fn(x))).sum(axis=-1)

        return attacks.climb(step, cross_entropy, points, step_size, count)

    # The first step follows the start's small nudge, which bfloat16 would round away.
    return climb(climb(step.start, 1, precise=True), steps - 1, precise=False)


def loss(step: Step, *, weight: Weight = 6.0) -> jax.Array:
    """The KL divergence from the clean prediction to the adversarial one.

    Args:
        weight: The weight of the KL term in TRADES (beta in its paper).
    """
    clean, moved = (jax.nn.log_softmax(step.logits(x)) for x in (step.clean, step.adversarial))
    return weight * (jnp.exp(clean) * (clean - moved)).sum(axis=-1)


STARTS = {"trades": start}
ATTACKS = {"trades": attack}
LOSSES = {"trades": loss}
PRESETS = {
    "trades": preset(
        start="trades",
        attack="trades",
        step_ratio=0.007 / 0.031,
        losses=("trades",),
        cross_entropy_at="clean",
    )
}
