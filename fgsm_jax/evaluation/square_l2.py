"""The L2 form of the Square attack, which moves mass between two random windows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from fgsm_jax import randomness
from fgsm_jax.evaluation.attack import Task

_TILES_A_SIDE = 5
_TINY = 1e-12


@functools.cache
def pattern(side: int) -> np.ndarray:
    """A bump above a dip, of norm 1."""

    def bump(height: int) -> np.ndarray:
        rows, columns = np.indices((height, side))
        rings = np.maximum(abs(rows - height // 2), abs(columns - side // 2))
        tails = np.cumsum(1 / np.arange(max(height, side) // 2 + 1, 0, -1) ** 2)[::-1]
        return tails[rings] / (np.linalg.norm(tails[rings]) or 1)

    both = np.vstack([bump(side // 2), -bump(side - side // 2)])
    return both / np.linalg.norm(both)


def start(task: Task) -> jax.Array:
    """Tiles the image with patterns of random sign and orientation."""
    batch, height, width, channels = task.images.shape
    side = max(height // _TILES_A_SIDE, 1)
    down, across = height // side, max(width // side, 1)
    draws = randomness.drawing(task.keys, jnp.float32)((down, 1, across, 1, channels + 1)) < 0.5
    upright = pattern(side)[:, None, :, None]
    tiles = jnp.where(draws[..., :1], upright, upright.swapaxes(0, 2))
    tiles = (tiles * jnp.where(draws[..., 1:], 1, -1)).reshape(batch, down * side, -1, channels)
    offset = max(height - _TILES_A_SIDE * side, 0) // 2
    change = jnp.pad(tiles, ((0, 0), (offset, side), (offset, side), (0, 0)))[:, :height, :width]
    points = task.threat.ascend(task.images, change, task.threat.eps, around=None)
    return points.astype(task.images.dtype)


def proposal(
    task: Task, points: jax.Array, keys: jax.Array, stages: jax.Array, sides: np.ndarray
) -> jax.Array:
    """Moves one window's share of the change into another. `sides` are those of each stage."""
    _, height, width, channels = task.images.shape
    sides = np.minimum(np.maximum(sides, 3) | 1, min(height, width))
    canvases = np.zeros((len(sides), 2, max(height, width), max(height, width)), np.float32)
    for canvas, side in zip(canvases, sides, strict=True):
        canvas[:, :side, :side] = pattern(side), pattern(side).T

    def propose(change: jax.Array, key: jax.Array, stage: jax.Array) -> jax.Array:
        draws = jax.random.uniform(key, (5 + channels,), jnp.float32)
        side = jnp.asarray(sides)[stage]
        corners = (draws[:4].reshape(2, 2) * (np.array([height, width]) - side)).astype(int)
        offsets = np.indices((height, width)) - corners[..., None, None]
        first, second = ((offsets >= 0) & (offsets < side)).all(axis=1)[..., None]
        canvas = jnp.asarray(canvases)[stage, (draws[4] < 0.5).astype(int), :height, :width]
        shape = jnp.roll(canvas, corners[0], (0, 1))[..., None] * jnp.where(draws[5:] < 0.5, 1, -1)
        unspent = jnp.maximum(task.threat.eps**2 - jnp.square(change).sum(), 0) / channels
        length = jnp.sqrt(_squares(change * (first | second)) + unspent)
        new = length * _unit(shape + _unit(change * first))
        return jnp.where(first, new, jnp.where(second, 0, change))

    change = jax.vmap(propose)(points - task.images, keys, stages)
    return task.threat.ascend(task.images, change, task.threat.eps, around=None).astype(
        points.dtype
    )


def _squares(image: jax.Array) -> jax.Array:
    return jnp.square(image).sum(axis=(0, 1))


def _unit(image: jax.Array) -> jax.Array:
    """Each channel at a norm of 1."""
    return image / (jnp.sqrt(_squares(image)) + _TINY)
