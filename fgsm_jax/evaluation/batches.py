"""Collects images and labels from a Dataset, a DataLoader or another iterable."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fgsm_jax import arrays
from fgsm_jax.data.dataset import IMAGE_WORDS, LABEL_WORDS
from fgsm_jax.errors import InputError

_EXPECTED = (
    "Pass images and labels as arrays, or pass only a Dataset, a DataLoader or an iterable of "
    "(images, labels)."
)


def concatenate_items(values: Any, item_rank: int, name: str) -> Any:
    """Joins a list of batches or of single items into one array. An array is returned as it is."""
    if hasattr(values, "shape") or not isinstance(values, Iterable):
        if hasattr(values, "__getitem__") and not hasattr(values, "__array__"):
            raise InputError(f"{name} is a {type(values).__name__}. {_EXPECTED}")
        return arrays.on_host(values)
    items = list(values)
    try:
        parts = [np.asarray(arrays.on_host(item)) for item in items]
        is_batched = parts[0].ndim > item_rank and not isinstance(items[0], list | tuple)
        return np.concatenate(parts) if is_batched else np.stack(parts)
    except (ValueError, IndexError) as error:
        raise InputError(f"Cannot join the items of {name} ({error}). {_EXPECTED}") from error


def collect_examples(source: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns all images and labels of `source`, whose items are batches or single examples."""
    if hasattr(source, "ndim") or not (isinstance(source, Iterable) or _is_map_style(source)):
        raise InputError(f"labels is missing. {_EXPECTED}")
    if isinstance(source, tuple) and source and getattr(source[0], "ndim", 0) == 4:
        source = [source]
    image_batches: list[np.ndarray] = []
    label_batches = []
    items = (source[i] for i in range(len(source))) if _is_map_style(source) else source
    for item in items:
        images, labels = (np.asarray(arrays.on_host(part)) for part in _split_item(item))
        is_one_label = labels.size == 1 or (labels.ndim == 1 and np.count_nonzero(labels) == 1)
        if images.ndim in (2, 3) and is_one_label:
            images, labels = np.atleast_3d(images)[None], labels.reshape(1, -1)
        elif images.ndim == 3:
            raise InputError(f"A batch of shape {images.shape} needs an axis for its channels.")
        if image_batches and images.shape[1:] != image_batches[0].shape[1:]:
            raise InputError(
                f"Item {len(image_batches)} has images of shape {images.shape[1:]}, and item 0 has "
                f"{image_batches[0].shape[1:]}. Resize all images to one shape."
            )
        # A loader may reuse its buffers for the next batch.
        image_batches.append(arrays.checked_images(images).copy())
        label_batches.append(arrays.checked_labels(labels, len(images)))
    if not image_batches:
        raise InputError("The iterable given as images is empty.")
    return np.concatenate(image_batches), np.concatenate(label_batches)


def get_class_names(source: Any) -> Sequence[str]:
    """Returns the `classes` of a Dataset such as ImageFolder, also behind a loader or a subset."""
    while not hasattr(source, "classes") and hasattr(source, "dataset"):
        source = source.dataset
    return [str(name) for name in getattr(source, "classes", ())]


def _is_map_style(source: Any) -> bool:
    return not isinstance(source, Iterable) and hasattr(source, "__len__")


def _split_item(item: Any) -> Sequence[Any]:
    if isinstance(item, Mapping):
        keys = [
            [key for key in item if key in words]
            for words in ((*IMAGE_WORDS, "img", "pixel_values"), LABEL_WORDS)
        ]
        if any(len(candidates) != 1 for candidates in keys):
            raise InputError(f"Items need one image key and one label key, and have {list(item)}.")
        return [item[key] for (key,) in keys]
    if not (isinstance(item, list | tuple) and len(item) == 2):
        raise InputError(f"labels is missing, and the items of images are no pairs. {_EXPECTED}")
    return item
