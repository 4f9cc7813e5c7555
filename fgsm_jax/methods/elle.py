"""ELLE (Abad Rocamora et al., 2024): penalises the loss for not being linear inside the ball."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fgsm_jax import arrays
from fgsm_jax.methods.base import preset
from fgsm_jax.methods.step import Step
from fgsm_jax.parts import Stateful, Weight, derived

_DECAY = 0.99
_FEWEST_EARLIER_ERRORS = 3


class History(NamedTuple):
    weight: jax.Array
    steps: jax.Array
    mean: jax.Array
    variance: jax.Array


def _authors_weight(config: Any) -> float:
    if "elle_adaptive" in config.method.losses:
        return 4000.0
    return 1000.0 if 255 * config.eps < 9 or config.norm != "linf" else 5000.0


def loss(step: Step, *, weight: Weight = derived(_authors_weight)) -> jax.Array:
    """ELLE with a constant weight.

    Args:
        weight: The weight of ELLE's linearity error. None means 1000 up to eps 8/255 and 5000
            beyond, or 4000 in `elle_adaptive`.
    """
    return weight * _linearity_error(step)


def _init(image_shape: tuple[int, ...], num_classes: int) -> History:
    return History(*jnp.zeros(4))


def adaptive_loss(step: Step, past: History, *, elle_weight: float) -> tuple[jax.Array, History]:
    """ELLE-A: the weight jumps up after an unusually large error, and then decays."""
    error = step.batch_mean(_linearity_error(step))
    surprise = jax.lax.stop_gradient(error) - past.mean
    spiked = (past.steps >= _FEWEST_EARLIER_ERRORS) & (surprise > 2 * jnp.sqrt(past.variance))
    steps = past.steps + 1
    return past.weight * error, History(
        weight=jnp.where(spiked, elle_weight, _DECAY * past.weight),
        steps=steps,
        mean=past.mean + surprise / steps,
        variance=past.steps / steps * (past.variance + surprise**2 / steps),
    )


def _linearity_error(step: Step) -> jax.Array:
    """The squared gap between the loss on a random chord of the ball and its interpolation."""
    a, b = (step.clean + step.threat.sample(step.uniform, step.clean.shape[1:]) for _ in range(2))
    t = step.uniform()
    between = a + arrays.per_image(t, a) * (b - a)
    # One batch, so that the three points share their batch statistics. The gap is smaller than
    # bfloat16's rounding.
    logits = step.logits(jnp.concatenate([a, b, between]), precise=True)
    at_a, at_b, at_between = map(step.cross_entropy, jnp.split(logits, 3))
    return jnp.square(at_between - (1 - t) * at_a - t * at_b)


LOSSES = {"elle": loss, "elle_adaptive": Stateful(_init, adaptive_loss)}
PRESETS = {name: preset(losses=(name,)) for name in LOSSES}
