"""Starts: where the attack sets out from."""

from typing import Any, Literal

import jax
import jax.numpy as jnp

from fgsm_jax import threat
from fgsm_jax.methods.base import preset
from fgsm_jax.methods.step import Step
from fgsm_jax.parts import LinfOnly, Share, derived


def clean(step: Step) -> jax.Array:
    """The image itself, as in plain FGSM."""
    return step.clean


def uniform(step: Step, *, noise: float, fixed: bool, clip: bool) -> jax.Array:
    """Eq. 4: the image plus a random point of the ball, whose radius is `noise` times eps.

    A `fixed` pattern belongs to its image for the whole run, and moves with crop and flip.
    """
    ball = threat.Threat(step.threat.norm, noise * step.eps)
    change = ball.sample(lambda shape: step.uniform(shape, fixed), step.clean.shape[1:])
    return ball.project(step.clean + (step.augment(change) if fixed else change), None, clip)


def signs(step: Step, *, noise: float, norm: LinfOnly) -> jax.Array:
    """A random corner of a ball, as in NuAT."""
    radius = noise * step.eps
    return threat.clip(step.clean + jnp.where(step.noise() < 0, -radius, radius))


def _papers_ratio(config: Any) -> float:
    return 0.7 if config.model.name == "wide_resnet" else 0.5 if config.method.fixed else 0.3


def mask(
    step: Step,
    *,
    ratio: Share = derived(_papers_ratio),
    fill: Literal["mean", "black"] = "mean",
    fixed: bool,
) -> jax.Array:
    """Eq. 6: the image with random pixels zeroed, in all their channels.

    A `fixed` mask belongs to its image for the whole run, and moves with crop and flip.

    Args:
        ratio: The share of pixels that the mask zeroes. None means the paper's: 0.3, or 0.5 for
            a fixed mask, or 0.7 in a `wide_resnet`.
        fill: What a masked pixel becomes: the `mean` colour, which is zero after the input's
            normalisation, or `black`.
    """
    dropped = step.uniform((*step.clean.shape[1:3], 1), fixed) < ratio
    colour = step.mean_colour if fill == "mean" else 0
    return jnp.where(step.augment(dropped) if fixed else dropped, colour, step.clean)


STARTS = {"clean": clean, "uniform": uniform, "signs": signs, "mask": mask}
PRESETS = {
    "fast": preset(start="uniform", noise=1.0, fixed=False, attack="fgsm", step_ratio=1.25),
    "fast_fixed": preset(start="uniform", noise=1.0, fixed=True, attack="fgsm", step_ratio=1.25),
    "mask": preset(start="mask", fixed=False, attack="fgsm"),
    "mask_fixed": preset(start="mask", fixed=True, attack="fgsm"),
    "nfgsm": preset(start="uniform", noise=2.0, attack="fgsm", step_ratio=1.0, project=False),
}
