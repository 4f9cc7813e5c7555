"""CutMix (Yun et al., 2019): a box from another image, with the labels mixed to match."""

import jax
import jax.numpy as jnp

from fgsm_jax.data import augment
from fgsm_jax.methods.step import Step


def cutmix(step: Step) -> tuple[jax.Array, jax.Array]:
    """Fills one box, the same for the whole batch, from each image's partner in a permutation.

    The box's nominal area is uniform. The labels are mixed by the area left after clipping.
    """
    images, targets = step.whole_batch(step.clean), step.whole_batch(step.targets)
    partners = step.own_rows(jnp.argsort(step.batch_uniform((len(images),))))
    shape = jnp.array(images.shape[1:3])
    halves = jnp.floor(shape / 2 * jnp.sqrt(1 - step.batch_uniform()))
    centre = jnp.floor(step.batch_uniform((2,)) * shape)
    box = augment.boxes(images, (centre - halves)[None], 2 * halves)
    share = box.mean(dtype=images.dtype)
    mixed = jnp.where(box, images[partners], step.clean)
    return mixed, (1 - share) * step.targets + share * targets[partners]


AUGMENTATIONS = {"cutmix": cutmix}
PRESETS = {"cutmix": {"data.augment": ("crop_flip", "cutmix")}}
