"""Cutout (DeVries and Taylor, 2017): a black square in each image."""

import jax
import jax.numpy as jnp

from fgsm_jax.data import augment
from fgsm_jax.methods.step import Step
from fgsm_jax.parts import Share


def cutout(step: Step, *, side: Share = 18 / 32) -> jax.Array:
    """Blackens a square that is centred on a random pixel and clipped at the border.

    Args:
        side: The side of Cutout's square, as a share of the image's side. At 32x32 the default
            is 18 pixels.
    """
    shape = jnp.array(step.clean.shape[1:3])
    sides = jnp.round(side * shape)
    corners = jnp.floor(step.uniform((2,)) * shape) - sides // 2
    return jnp.where(augment.boxes(step.clean, corners, sides), 0, step.clean)


AUGMENTATIONS = {"cutout": cutout}
PRESETS = {"cutout": {"data.augment": ("crop_flip", "cutout")}}
