"""LIET: starts from a pattern for each class, and keeps the predictions before and after close."""

from typing import Annotated

import jax
import jax.numpy as jnp

from fgsm_jax import kinds, threat
from fgsm_jax.methods.base import preset
from fgsm_jax.methods.step import Step
from fgsm_jax.parts import LinfOnly, Share, Stateful, Weight


def _init(image_shape: tuple[int, ...], num_classes: int) -> jax.Array:
    return jnp.zeros((num_classes, *image_shape))


def start(
    step: Step,
    patterns: jax.Array,
    *,
    refresh_steps: Annotated[int, kinds.whole(1)] = 20,
    replaced: tuple[Share, Share] = (0.1, 0.5),
    noise: float,
    norm: LinfOnly,
) -> tuple[jax.Array, jax.Array]:
    """The image plus or minus its class's pattern, a share of which is replaced by noise.

    Args:
        refresh_steps: The number of steps after which LIET remakes its class patterns from a grey
            image.
        replaced: The range from which each batch draws the share of a pattern to replace by noise.
    """
    logits_fn, classes = step.frozen_logits(train=False), jnp.arange(len(patterns))

    def refreshed() -> jax.Array:
        gradient = jax.grad(lambda x: step.cross_entropy(logits_fn(x), classes).sum())
        return step.eps * step.threat.direction(gradient(jnp.full_like(patterns, 0.5)))

    is_due = step.clock.step_in_epoch % refresh_steps == 0
    current = jax.lax.cond(is_due, refreshed, lambda: patterns)
    share = replaced[0] + (replaced[1] - replaced[0]) * step.batch_uniform()
    sign = jnp.where(step.batch_uniform() < 0.5, -1, 1)
    is_noise = step.uniform(step.clean.shape[1:]) < share
    offset = jnp.where(is_noise, noise * step.eps * step.noise(), current[step.labels])
    return threat.clip(step.clean + sign * offset), current


def loss(step: Step, *, weight: Weight = 100.0) -> jax.Array:
    """The Jensen-Shannon divergence of the two predictions, weighted more each epoch.

    Args:
        weight: The weight of LIET's divergence in the last epoch. It rises linearly.
    """
    both = jax.nn.log_softmax(jnp.stack([step.logits(step.start), step.logits(step.adversarial)]))
    middle = jax.nn.logsumexp(both, axis=0) - jnp.log(2)
    divergence = (jnp.exp(both) * (both - middle)).sum(axis=-1).mean(axis=0)
    return weight * (step.clock.epoch + 1) / step.clock.epochs * divergence


STARTS = {"liet": Stateful(_init, start)}
LOSSES = {"liet": loss}
PRESETS = {
    "liet": preset(
        start="liet", attack="fgsm", losses=("liet",), label_smoothing=0.6, smoothing_form="random"
    )
}
