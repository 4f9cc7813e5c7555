"""Winograd's F(4x4, 3x3) convolution, which needs a quarter of the multiplications."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

_TILE = 4
_PATCH = _TILE + 2
_MOST_PIXELS_IN_ONE_PRODUCT = 64

# Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks": B^T, G and A^T.
_PATCH_TRANSFORM = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_KERNEL_TRANSFORM = (
    np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
)
_TILE_TRANSFORM = np.array(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)


@jax.jit
def transform(kernel: jax.Array) -> jax.Array:
    """A 3x3 HWIO kernel as `convolve` takes it."""
    matrix = np.kron(_KERNEL_TRANSFORM, _KERNEL_TRANSFORM).astype(kernel.dtype)
    return (matrix @ kernel.reshape(9, -1)).reshape(_PATCH**2, *kernel.shape[2:])


@jax.jit
def convolve(images: jax.Array, weights: jax.Array) -> jax.Array:
    """Cross-correlates NHWC `images` with a transformed kernel, at stride 1 and padded by 1."""
    batch, height, width, channels = images.shape
    down, across = -(-height // _TILE), -(-width // _TILE)

    def apply(matrix: np.ndarray, values: jax.Array) -> jax.Array:
        return matrix.astype(images.dtype) @ values.reshape(matrix.shape[1], -1)

    # With the pixels leading, each transform is one product that also pads and cuts patches.
    pixels = _unfused_transpose(images, (1, 2, 0, 3))
    rows, columns = _patch_matrix(height), _patch_matrix(width)
    if height * width <= _MOST_PIXELS_IN_ONE_PRODUCT:
        both = np.einsum("aph,bqw->abpqhw", rows, columns)
        patches = apply(both.reshape(-1, height * width), pixels)
    else:
        strips = apply(rows.reshape(-1, height), pixels).reshape(_PATCH * down, width, -1)
        each_strip = jnp.broadcast_to(
            columns.reshape(-1, width).astype(images.dtype), (len(strips), _PATCH * across, width)
        )
        patches = (each_strip @ strips).reshape(_PATCH, down, _PATCH, -1).swapaxes(1, 2)

    products = patches.reshape(_PATCH**2, -1, channels) @ weights
    tiles = apply(np.kron(_TILE_TRANSFORM, _TILE_TRANSFORM), products)
    tiles = tiles.reshape(_TILE, _TILE, down, across, batch, -1)
    features = _unfused_transpose(tiles, (4, 2, 0, 3, 1, 5))
    return features.reshape(batch, down * _TILE, across * _TILE, -1)[:, :height, :width]


def _patch_matrix(size: int) -> np.ndarray:
    """Takes a line of pixels to its transformed, zero-padded patches: `[6, tiles, size]`."""
    tiles = -(-size // _TILE)
    matrix = np.zeros((_PATCH, tiles, _TILE * tiles + 2))
    for tile in range(tiles):
        matrix[:, tile, _TILE * tile : _TILE * tile + _PATCH] = _PATCH_TRANSFORM
    return matrix[:, :, 1 : size + 1]


def _unfused_transpose(values: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    # Fused into a transpose, the neighbouring batch norm and activation lose their
    # vector instructions, which makes a softplus network half as slow again.
    with set_xla_metadata(inlineable="false"):
        return _transpose(values, axes)


_transpose = jax.jit(jax.lax.transpose, static_argnums=1)
