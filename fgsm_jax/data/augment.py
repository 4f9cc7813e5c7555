"""The geometry of augmentation: crops, flips and boxes, and whether a flip suits the data."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fgsm_jax import arrays, sampling

USUAL_SHIFT = 4 / 32
_SAMPLE_VALUES, _MOST_SAMPLED = 2**23, 2000
_HANDED_SHARE = 0.8


class Augmentation(NamedTuple):
    """For each example, the source row and column of every pixel."""

    rows: jax.Array
    columns: jax.Array

    def apply(self, images: jax.Array) -> jax.Array:
        """Crops and flips images, or anything else `[batch, height, width, ...]`."""
        examples = jnp.arange(len(images))[:, None, None]
        pixels = examples, self.rows[:, :, None], self.columns[:, None, :]
        return jnp.asarray(images).at[pixels].get(mode="promise_in_bounds")


def draw(keys: jax.Array, height: int, width: int, shift: float = USUAL_SHIFT) -> Augmentation:
    """A crop from the image reflected outward by the share `shift` of its side, and a fair flip."""
    uniform = jax.vmap(lambda key: jax.random.uniform(key, (3, 1), jnp.float32))(keys)

    def shifted(size: int, position: jax.Array) -> jax.Array:
        padding = int(size * shift)
        index = jnp.arange(size) + (position * (2 * padding + 1)).astype(jnp.int32) - padding
        return size - 1 - jnp.abs(size - 1 - jnp.abs(index))

    rows, columns = shifted(height, uniform[:, 0]), shifted(width, uniform[:, 1])
    return Augmentation(rows, jnp.where(uniform[:, 2] < 0.5, columns[:, ::-1], columns))


def has_handedness(images: np.ndarray, labels: np.ndarray) -> bool:
    """Whether images can be told from their mirror images, so that a flip would falsify them.

    Each image's difference from its mirror image is compared with that of the rest of its class.
    They point the same way for half of all photographs, and for nearly all digits.
    """
    count = min(max(_SAMPLE_VALUES // images[0].size, 200), _MOST_SAMPLED)
    rows = sampling.fair_rows(labels, count)
    pixels = arrays.unit_floats(images[rows])
    lean = (pixels - pixels[:, :, ::-1]).reshape(len(rows), -1)
    agreeing = 0
    for label in np.unique(labels[rows]):
        members = lean[labels[rows] == label]
        agreeing += int((np.einsum("ip,ip->i", members, members.sum(axis=0) - members) > 0).sum())
    # The second term keeps a handful of images from deciding it by chance.
    return agreeing > max(_HANDED_SHARE * len(rows), len(rows) / 2 + 2 * len(rows) ** 0.5)


def boxes(images: jax.Array, corners: jax.Array, sides: jax.Array) -> jax.Array:
    """Masks `[count, height, width, 1]` of boxes, from their first rows and columns and sizes."""
    ends = corners + sides
    rows, columns = (
        (jnp.arange(size) >= corners[:, axis, None]) & (jnp.arange(size) < ends[:, axis, None])
        for axis, size in enumerate(images.shape[1:3])
    )
    return rows[:, :, None, None] & columns[:, None, :, None]
