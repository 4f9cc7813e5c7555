"""Extra or generated training images, which fill a fixed share of each batch."""

import dataclasses
import pathlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

from fgsm_jax import arrays
from fgsm_jax.data import dataset, folders, overlap, sources
from fgsm_jax.data.dataset import Dataset, Split
from fgsm_jax.data.decoded import Resize
from fgsm_jax.errors import InputError


def added(data: Dataset, source: Any, directory: str | None, resize: Resize) -> Dataset:
    """`data` with the images of a .npz file, a folder of class folders, a mapping or a pair."""
    if isinstance(source, str):
        split = _read(pathlib.Path(source).expanduser(), data, directory, resize)
    elif isinstance(source, Mapping):
        images, labels = (source[name] for name in _names(source))
        split = dataset.checked_split(images, labels, "extra")
    elif isinstance(source, tuple | list) and len(source) == 2:
        split = dataset.checked_split(source[0], source[1], "extra")
    else:
        raise InputError("The plug-in in data.extra must return images and labels.")
    if split.images.shape[1:] != data.train.images.shape[1:]:
        raise InputError(
            f"The extra images are {split.images.shape[1:]} and the training images "
            f"{data.train.images.shape[1:]}. They must have one shape."
        )
    arrays.check_label_range(split.labels, data.num_classes, "The extra labels")
    _check_no_leak(data, split)
    return dataclasses.replace(data, extra=split)


def _check_no_leak(data: Dataset, extra: Split) -> None:
    """Refuses held-out images that are in the extra data and not in the training set already."""
    for role, held in (("validation", data.validation), ("test", data.test)):
        if held is None:
            continue
        leaked = overlap.find_duplicates(held.images, extra.images)
        if leaked.any():
            leaked &= ~overlap.find_duplicates(held.images, data.train.images)
        if leaked.any():
            raise InputError(
                f"data.extra holds {leaked.sum()} of the {role} images, the first of which has "
                f"index {leaked.argmax()}. Remove them from data.extra."
            )


def _read(path: pathlib.Path, data: Dataset, directory: str | None, resize: Resize) -> Split:
    cache = sources.cache_in(directory)
    if path.is_dir():
        classes = data.class_names or [str(label) for label in range(data.num_classes)]
        return folders.load_split(path, classes, resize, data.train.images.shape[-1] == 1, cache)
    if not path.is_file():
        raise InputError(f"data.extra is {path}, and there is no such file or folder.")
    images, labels = sources.read_npz(path, cache, _names)
    return dataset.checked_split(images, labels, "extra")


def _names(available: Iterable[str]) -> list[str]:
    """Published sets call them `image` and `label`; `x` and `y`, or `x_train`, will also do."""
    names = {re.sub(r"train|[^a-z]", "", name.lower()): name for name in available}
    found = [
        next((names[word] for word in words if word in names), None)
        for words in (dataset.IMAGE_WORDS, dataset.LABEL_WORDS)
    ]
    if None in found:
        raise InputError(f"data.extra needs arrays named image and label, not {list(available)}.")
    return [name for name in found if name]
