"""FGSM-PGI in its MEP form (Jia et al., 2022): each example starts from its earlier attacks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fgsm_jax import arrays
from fgsm_jax.methods.base import preset
from fgsm_jax.methods.step import Step
from fgsm_jax.parts import LinfOnly, Share, Stateful, Weight

_MOMENTUM = 0.3


class Prior(NamedTuple):
    offset: jax.Array
    momentum: jax.Array
    period: jax.Array
    """Which period between resets this is from. An epoch may skip an example."""


def _init(image_shape: tuple[int, ...], num_classes: int) -> Prior:
    return Prior(jnp.zeros(image_shape), jnp.zeros(image_shape), jnp.int32(-1))


def start(
    step: Step, prior: Prior, *, reset: Share = 40 / 110, norm: LinfOnly
) -> tuple[jax.Array, Prior]:
    """The image plus its remembered offset, which is not cropped, flipped or clipped.

    Args:
        reset: The share of the run between two resets of FGSM-PGI's remembered starts.
    """
    reset_epochs = max(round(reset * step.clock.epochs), 1)
    period = jnp.full_like(prior.period, step.clock.epoch // reset_epochs)
    stale = arrays.per_image(prior.period != period, step.clean)
    corner = jnp.where(step.noise() < 0, -step.eps, step.eps)
    points = step.clean + jnp.where(stale, corner, prior.offset)

    gradient = step.input_gradient(points)
    total = step.whole_batch(jnp.abs(gradient).sum(axis=(1, 2, 3))).sum()
    momentum = gradient / jnp.where(total > 0, total, 1)
    momentum += _MOMENTUM * jnp.where(stale, 0, prior.momentum)
    ahead = step.threat.ascend(points, momentum, step.eps, around=step.clean)
    return points, Prior(ahead - step.clean, momentum, period)


def loss(step: Step, *, weight: Weight = 10.0) -> jax.Array:
    """The mean squared change in the logits from the start to the adversarial image.

    Args:
        weight: The weight of FGSM-PGI's penalty on the squared change in the logits.
    """
    return weight * jnp.square(step.logits(step.adversarial) - step.logits(step.start)).mean()


STARTS = {"pgi": Stateful(_init, start, per_example=True)}
LOSSES = {"pgi": loss}
PRESETS = {
    "pgi": preset(
        start="pgi", attack="fgsm", losses=("pgi",), label_smoothing=0.4, smoothing_form="others"
    )
}
