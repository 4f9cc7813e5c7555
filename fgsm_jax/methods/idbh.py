"""IDBH (Li and Spratling, 2023): a flip, a crop and shift, a colour or shape change, an erasure."""

import jax
import jax.numpy as jnp
import numpy as np

from fgsm_jax import arrays, threat
from fgsm_jax.data import augment
from fgsm_jax.methods.step import Step
from fgsm_jax.parts import Share

_MOST_CROPPED = 10 / 32
_ERASURE_TRIES = 10
_LUMINANCE = np.array([0.2989, 0.587, 0.114])


def idbh(step: Step, *, erase: Share = 0.5) -> jax.Array:
    """Replaces the usual crop and flip.

    Args:
        erase: The probability that IDBH erases a rectangle: 0.5 in its weak form, and 1 in its
            strong one.
    """
    images = _flip_and_shift(step.clean, *step.uniform((7,)).T)
    images = _change_colour_or_shape(images, *step.uniform((4,)).T)
    return _erase(images, step.uniform() < erase, step.uniform((_ERASURE_TRIES + 1, 2)))


def _below(draw: jax.Array, count: jax.Array | int) -> jax.Array:
    return (draw * count).astype(int)


def _sample(images: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """The pixels at `[batch, height, width]` positions, and black outside the image."""
    pixels = jnp.arange(len(images))[:, None, None], rows, columns
    return images.at[pixels].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _flip_and_shift(images: jax.Array, flip: jax.Array, *draws: jax.Array) -> jax.Array:
    """Cuts a smaller window out of each image, and pastes it anywhere on a black canvas."""
    _, height, width, _ = images.shape
    total = _below(draws[0], round(_MOST_CROPPED * min(height, width)) + 1)
    across = _below(draws[1], total + 1)

    def sources(size: int, lost: jax.Array, cut: jax.Array, paste: jax.Array) -> jax.Array:
        within = jnp.arange(size) - _below(paste, lost + 1)[:, None]
        is_inside = (within >= 0) & (within < (size - lost)[:, None])
        return jnp.where(is_inside, within + _below(cut, lost + 1)[:, None], size)

    rows, columns = sources(height, total - across, *draws[2:4]), sources(width, across, *draws[4:])
    columns = jnp.where(flip[:, None] < 0.5, width - 1 - columns, columns)
    return _sample(images, rows[:, :, None], columns[:, None, :])


def _change_colour_or_shape(
    images: jax.Array, pick: jax.Array, strength: jax.Array, side: jax.Array, axis: jax.Array
) -> jax.Array:
    """One of eight equally likely operations, as torchvision defines them."""
    pick, sign = _below(pick, 8), jnp.where(side < 0.5, -1, 1)
    is_rgb = images.shape[-1] == 3
    grey = (images * _LUMINANCE if is_rgb else images / images.shape[-1]).sum(-1, keepdims=True)

    def blend(other: jax.Array | float, least: float) -> jax.Array:
        factor = arrays.per_image(least + (1.9 - least) * strength, images)
        return threat.clip(other + factor * (images - other))

    low, high = images.min((1, 2), keepdims=True), images.max((1, 2), keepdims=True)
    stretched = jnp.where(high > low, (images - low) / jnp.where(high > low, high - low, 1), images)
    slant, angle = (
        jnp.tan(sign * (0.05 + 0.1 * strength)),
        sign * jnp.radians(1 + _below(strength, 10)),
    )
    ones = jnp.ones_like(slant)
    shear = jnp.array([[ones, slant * (axis < 0.5)], [slant * (axis >= 0.5), ones]])
    rotation = jnp.array([[jnp.cos(angle), jnp.sin(angle)], [-jnp.sin(angle), jnp.cos(angle)]])
    warped = _warp(images, jnp.where(pick == 6, shear, rotation))
    results = (
        *(blend(grey, 0.1), blend(_blurred(images), 0.1)),
        *(blend(0.0, 0.5), blend(grey.mean((1, 2), keepdims=True), 0.5)),
        *(stretched, _equalized(images), warped, warped),
    )
    choice = jnp.broadcast_to(arrays.per_image(pick, images), images.shape).astype(jnp.int32)
    return jax.lax.select_n(choice, *(each.astype(images.dtype) for each in results))


def _warp(images: jax.Array, matrices: jax.Array) -> jax.Array:
    """Nearest-neighbour sampling through `[2, 2, batch]` matrices, about the image's centre."""
    centre = (np.array(images.shape[1:3])[:, None, None] - 1) / 2
    offsets = np.indices(images.shape[1:3]) - centre
    sources = (matrices[..., None, None] * offsets[:, None]).sum(axis=1) + centre[:, None]
    return _sample(images, *jnp.round(sources).astype(int))


def _blurred(images: jax.Array) -> jax.Array:
    """A 3x3 mean that counts its centre five times. The border stays as it is."""
    rows = images[:, :-2] + images[:, 1:-1] + images[:, 2:]
    sums = rows[:, :, :-2] + rows[:, :, 1:-1] + rows[:, :, 2:]
    return images.at[:, 1:-1, 1:-1].set((sums + 4 * images[:, 1:-1, 1:-1]) / 13)


def _equalized(images: jax.Array) -> jax.Array:
    def channel(levels: jax.Array) -> jax.Array:
        counts = jnp.bincount(levels.ravel(), length=256)
        step = (levels.size - counts[levels.max()]) // 255
        table = (jnp.cumsum(counts) - counts + step // 2) // jnp.maximum(step, 1)
        return jnp.where(step > 0, jnp.minimum(table, 255)[levels], levels)

    return jax.vmap(jax.vmap(channel, 2, 2))(jnp.round(255 * images).astype(int)) / 255


def _erase(images: jax.Array, is_wanted: jax.Array, draws: jax.Array) -> jax.Array:
    """Blackens the first of several random rectangles that fits inside the image."""
    shape = np.array(images.shape[1:3])
    areas = shape.prod() * (0.02 + 0.31 * draws[:, 1:, 0])
    ratios = 0.3 * (3.3 / 0.3) ** draws[:, 1:, 1]
    tries = jnp.round(jnp.sqrt(jnp.stack([areas * ratios, areas / ratios], axis=-1)))
    fits = (tries < shape).all(axis=-1)
    sides = tries[jnp.arange(len(images)), fits.argmax(axis=1)]
    sides *= (is_wanted & fits.any(axis=1))[:, None]
    corners = jnp.floor(draws[:, 0] * (shape - sides + 1))
    return jnp.where(augment.boxes(images, corners, sides), 0, images)


AUGMENTATIONS = {"idbh": idbh}
PRESETS = {"idbh": {"data.augment": ("idbh",)}}
