"""The paper's augmentation: a random crop and a horizontal flip."""

from typing import Annotated

import jax

from fgsm_jax import kinds
from fgsm_jax.data import augment
from fgsm_jax.methods.step import Step


def crop_flip(
    step: Step, *, shift: Annotated[float, kinds.number(0, 0.5)] = augment.USUAL_SHIFT
) -> jax.Array:
    """Crops each image from a copy that is reflected at its borders, and flips half of them.

    It also becomes `step.augment`, so that a pattern which belongs to an image can move with it.

    Args:
        shift: The furthest that a crop moves an image, as a share of its side, rounded down to
            whole pixels. At 32x32 the default is 4 pixels, and 0.03125 is 1 pixel.
    """
    keys, (_, height, width, _) = step.example_keys("augment"), step.clean.shape
    step.augment = augment.draw(keys, height, width, shift).apply
    return step.augment(step.clean)


AUGMENTATIONS = {"crop_flip": crop_flip}
