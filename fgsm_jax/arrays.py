"""Batches of images, labels and logits: checks on those that users hand over, and conversions."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fgsm_jax.errors import InputError


def checked_images(images: Any, name: str = "images") -> np.ndarray:
    """Returns uint8 or floating-point images, refusing any that are not on the pixel scale."""
    array = np.asanyarray(images)
    if array.ndim not in (3, 4) or array.size == 0:
        raise InputError(
            f"{name} must have the shape (count, height, width, channels), not {array.shape}."
        )
    if array.dtype == np.uint8:
        return array
    if not jnp.issubdtype(array.dtype, jnp.floating):
        span = f" from {array.min()} to {array.max()}" if array.dtype.kind in "iu" else ""
        raise InputError(f"{name} must be uint8, or floats in [0, 1], not {array.dtype}{span}.")
    low, high = float(array.min()), float(array.max())
    if 0 <= low <= high <= 1:
        return array
    if not np.isfinite([low, high]).all():
        raise InputError(f"{name} hold NaN or infinite values.")
    cause = (
        "They look already normalised; pass plain pixels, and let the model normalise."
        if low < 0
        else "They look not divided by 255; divide them, or pass uint8."
    )
    raise InputError(f"{name} must lie in [0, 1], and span {low:.4g} to {high:.4g}. {cause}")


def checked_labels(labels: Any, count: int, name: str = "labels") -> np.ndarray:
    """Returns one int32 class per image, from plain, column or exactly one-hot labels."""
    array = np.asarray(labels)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must be class numbers, not {array.dtype}.")
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2:
        if not (np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all()):
            raise InputError(f"{name} are soft labels. Pass class numbers or exact one-hot rows.")
        array = array.argmax(axis=1)
    if array.shape != (count,):
        raise InputError(f"{name} have the shape {array.shape}, and there are {count} images.")
    if not ((array >= 0) & (array < 2**31) & (array == np.floor(array))).all():
        raise InputError(
            f"{name} must be whole numbers from 0, and span {array.min()} to {array.max()}."
        )
    return array.astype(np.int32)


def check_label_range(labels: np.ndarray, num_classes: int, name: str = "labels") -> None:
    if labels.max() >= num_classes:
        raise InputError(
            f"{name} include {labels.max()}, but with {num_classes} classes the range is "
            f"0-{num_classes - 1}."
        )


def on_host(values: Any) -> Any:
    """A PyTorch tensor on any device as a NumPy array, and anything else as it is."""
    if not hasattr(values, "detach"):
        return values
    tensor = values.detach().cpu()
    # NumPy has no bfloat16.
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


def logits_in(output: Any, count: int, fewest_classes: int = 2) -> jax.Array:
    return jnp.asarray(find_logits(output, count, fewest_classes))


def find_logits(output: Any, count: int, fewest_classes: int) -> Any:
    """The logits in what a model returns: an array, a member named `logits`, or a tuple's first."""
    if isinstance(output, Mapping):
        output = output.get("logits", output)
    output = getattr(output, "logits", output)
    if isinstance(output, tuple | list):
        tables = [each for each in output if getattr(each, "ndim", 0) == 2]
        tables = [each for each in tables if each.shape[1] >= fewest_classes] or tables
        # A narrower table after the first suggests (features, logits).
        if tables and tables[0].shape[1] == min(each.shape[1] for each in tables):
            output = tables[0]
    shape: tuple[int, ...] = getattr(output, "shape", ())
    if len(shape) != 2 or shape[0] != count or shape[1] < 2:
        raise InputError(
            "The model must return logits of the shape (batch, classes), with at least 2 classes. "
            f"For {count} images it returned {jax.tree.map(np.shape, output)}. Wrap it in a "
            "function that returns the logits alone."
        )
    return output


def unit_floats(images: np.ndarray) -> np.ndarray:
    """Checked images as float32 in [0, 1], on the host."""
    if images.dtype == np.uint8:
        return np.divide(images, 255, dtype=np.float32)
    return np.asarray(images, np.float32)


def unit_pixels(images: jax.Array) -> jax.Array:
    """Images as floats in [0, 1], on the device."""
    return jnp.asarray(images) / np.float32(255) if images.dtype == jnp.uint8 else images


def per_image(values: jax.Array, like: jax.Array) -> jax.Array:
    """Shapes one value per example so that it broadcasts against `like`."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))


def is_right(logits: Any, labels: Any) -> Any:
    """Which examples are classified correctly, in JAX or NumPy. Non-finite logits never are."""
    return (logits.argmax(axis=-1) == labels) & (abs(logits) < np.inf).all(axis=-1)
