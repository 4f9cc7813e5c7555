"""A data set in the one form that training and evaluation use."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fgsm_jax import arrays, console, files, sampling
from fgsm_jax.data import augment
from fgsm_jax.errors import InputError

ARRAY_NAMES = ("x_train", "y_train", "x_test", "y_test")
TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "val", "valid", "validation")
"""In order of preference. Many sets publish labels for their validation images only."""
IMAGE_WORDS = ("x", "images", "image", "imgs", "data", "inputs")
LABEL_WORDS = ("y", "labels", "label", "targets")
MAX_CLASSES = 100_000
SOURCE_HASH_PREFIX = "source:"
_LEAST_HIGHEST_PIXEL = 0.07
_CHUNK_BYTES = 2**24


class Split(NamedTuple):
    """Images `[count, height, width, channels]`, perhaps mapped from disk, and their classes."""

    images: np.ndarray
    labels: np.ndarray

    def part(self, rows: slice | np.ndarray) -> "Split":
        return Split(self.images[rows], self.labels[rows])

    def digest(self) -> str:
        return files.digest(*(files.digest(chunk) for chunk in _chunks(self.images)), self.labels)


class Normalization(NamedTuple):
    """The mean and standard deviation of each channel, on the [0, 1] scale."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


class Outline(NamedTuple):
    """All that a traced program depends on."""

    image_shape: tuple[int, ...]
    num_classes: int
    num_examples: int


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Training, test and validation images.

    Attributes:
        normalization: Set where a data set has conventional values; otherwise they are measured.
        suited: The `augment` and `interleave` settings that suit it. A source sets those that
            it knows, and `subset` works out the rest.
        extra: Further training images, which are drawn with replacement.
        class_names: The names of the classes, where the source gives them.
        listing_hash: For a directory, a hash of the test images' class and file names.
        source_split: A hash of the source's labels or file names, and one of its validation cut if
            it has one. They identify the split at any image size.
    """

    train: Split
    test: Split
    num_classes: int
    normalization: Normalization | None = None
    validation: Split | None = None
    suited: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    extra: Split | None = None
    class_names: Sequence[str] = ()
    listing_hash: str | None = None
    source_split: tuple[str, str | None] | None = None

    @property
    def outline(self) -> Outline:
        return Outline(self.train.images.shape[1:], self.num_classes, len(self.train.labels))


def from_arrays(source: Any, num_classes: int | None = None) -> Dataset:
    """Checks a user's arrays.

    Args:
        source: A mapping with `x_train`, `y_train`, `x_test` and `y_test`; those four in
            that order; or `((x_train, y_train), (x_test, y_test))`, as Keras gives them.
        num_classes: By default one more than the highest training label.
    """
    x_train, y_train, x_test, y_test = _four_arrays(source)
    train, test = checked_split(x_train, y_train, "train"), checked_split(x_test, y_test, "test")
    if train.images.shape[1:] != test.images.shape[1:]:
        raise InputError(
            f"The training images are {train.images.shape[1:]} and the test images "
            f"{test.images.shape[1:]}. They must have one shape."
        )
    _check_brightness(train.images)
    if num_classes is None:
        num_classes = np.shape(y_train)[1] if np.ndim(y_train) == 2 else 1
        num_classes = max(num_classes, int(train.labels.max()) + 1)
    if not 2 <= num_classes <= MAX_CLASSES:
        raise InputError(f"The labels give {num_classes} classes; 2 to {MAX_CLASSES} can be used.")
    arrays.check_label_range(train.labels, num_classes, "y_train")
    arrays.check_label_range(test.labels, num_classes, "y_test")
    return Dataset(train, test, num_classes)


def from_test_arrays(images: Any, labels: Any) -> Dataset:
    """Returns a data set for evaluation, whose `train` is empty."""
    test = checked_split(images, labels, "test")
    _check_brightness(test.images)
    return Dataset(test.part(slice(0)), test, int(test.labels.max()) + 1)


def array_names(available: Iterable[Any], subject: str, needs_train: bool = True) -> list[str]:
    """Which names hold the four arrays, spelt as `x_train`, `X_train`, `train_images` and so on.

    Without `needs_train`, the two test arrays are enough, and they may be called `x` and `y`.
    """
    names = {re.sub(r"[^a-z]", "", str(name).lower()): name for name in available}

    def pair(splits: Sequence[str]) -> list[str] | None:
        for split in splits:
            found = [
                [
                    names[key]
                    for word in words
                    for key in (word + split, split + word)
                    if key in names
                ]
                for words in (IMAGE_WORDS, LABEL_WORDS)
            ]
            if all(found):
                return [each[0] for each in found]
        return None

    train, test = pair(TRAIN_NAMES), pair(TEST_NAMES)
    if not (needs_train or train) and (only_pair := test or pair([""])):
        return only_pair
    if not train or not test:
        missing = [name for name in ARRAY_NAMES if name.replace("_", "") not in names]
        raise InputError(f"{subject} lack {', '.join(missing)}; they hold {list(names.values())}.")
    if "test" not in test[0].lower():
        console.say(f"There are no labelled test images, so {test[0]} serves as the test set.")
    return train + test


def subset(
    dataset: Dataset, train_size: int | None, validation_size: int, interleave: bool | None = None
) -> Dataset:
    """Holds out the last training images for validation, and keeps the first of the rest.

    With `interleave` the classes take turns first, so that a set sorted by class is cut fairly.
    """
    available = len(dataset.train.labels) - validation_size
    if available < (train_size or 1):
        raise InputError(
            f"data.train_size={train_size} and data.validation_size={validation_size} need more "
            f"than the {len(dataset.train.labels)} training images that there are."
        )
    whole = dataset.train
    cuts: list[Any] = [slice(train_size or available), slice(available, None)]
    is_sorted = any(sampling.is_lopsided(whole.labels[cut], whole.labels) for cut in cuts)
    if is_sorted if interleave is None else interleave:
        order = sampling.interleaved(whole.labels)
        cuts = [order[cut] for cut in cuts]
    train, validation = (whole.part(cut) for cut in cuts)
    note_missing_classes(train, dataset.num_classes, "training")
    suited = {**dataset.suited, "interleave": is_sorted}
    if "augment" not in suited:
        suited["augment"] = not augment.has_handedness(*whole)
    source_hash = dataset.listing_hash or files.digest(whole.labels, dataset.test.labels)
    cut_hash = files.digest(whole.labels, np.arange(len(whole.labels))[cuts[1]])
    return dataclasses.replace(
        dataset,
        train=train,
        validation=validation if validation_size else None,
        suited=suited,
        source_split=(SOURCE_HASH_PREFIX + source_hash, cut_hash if validation_size else None),
    )


def note_missing_classes(split: Split, num_classes: int, role: str) -> None:
    present = len(np.unique(split.labels))
    if present < num_classes:
        console.say(
            f"Warning: the {len(split.labels)} {role} images hold only {present} of the "
            f"{num_classes} classes."
        )


def measure_normalization(images: np.ndarray) -> Normalization:
    sums = np.zeros((2, images.shape[-1]))
    for chunk in _chunks(images):
        pixels = arrays.unit_floats(chunk).reshape(-1, images.shape[-1]).astype(np.float64)
        sums += np.einsum("pc->c", pixels), np.einsum("pc,pc->c", pixels, pixels)
    mean, square = sums / np.prod(images.shape[:-1])
    std = np.sqrt(np.maximum(square - mean**2, 0)).round(6)
    # A constant channel has nothing to scale.
    return Normalization(tuple(mean.round(6).tolist()), tuple(np.where(std, std, 1).tolist()))


def _four_arrays(source: Any) -> Sequence[Any]:
    if isinstance(source, Mapping):
        return [source[name] for name in array_names(source, "The data")]
    match source:
        case [[x_train, y_train], [x_test, y_test]] | [x_train, y_train, x_test, y_test]:
            return x_train, y_train, x_test, y_test
    raise InputError(f"Data must be a mapping or a tuple of {', '.join(ARRAY_NAMES)}.")


def checked_split(images: Any, labels: Any, name: str) -> Split:
    images = _channels_last(arrays.checked_images(images, f"x_{name}"), f"x_{name}")
    return Split(_compact(images), arrays.checked_labels(labels, len(images), f"y_{name}"))


def _check_brightness(images: np.ndarray) -> None:
    """Refuses pixels on a smaller scale, such as 12-bit values divided by 65535."""
    highest = 0.0
    for chunk in _chunks(images):
        if (highest := max(highest, float(arrays.unit_floats(chunk).max()))) > _LEAST_HIGHEST_PIXEL:
            return
    if highest:
        raise InputError(
            f"The images span only 0 to {highest:.3g} of the range 0 to 1. "
            "Eps is a share of the whole range, so rescale them to fill it."
        )


def _channels_last(images: np.ndarray, name: str) -> np.ndarray:
    if images.ndim == 3:
        return images[..., None]
    first, last = images.shape[1] <= 4, images.shape[3] <= 4
    if first == last:
        raise InputError(
            f"{name} has the shape {images.shape}, which could be channels first or last. "
            "Images need 1 to 4 channels and more than 4 pixels a side."
        )
    return images.transpose(0, 2, 3, 1) if first else images


def _compact(images: np.ndarray) -> np.ndarray:
    """Stores floats that came from 8-bit pixels as those pixels, so both forms train alike."""
    if images.dtype == np.uint8 or isinstance(images, np.memmap):
        return images
    levels = []
    for chunk in _chunks(images):
        scaled = arrays.unit_floats(chunk) * 255
        if np.abs(scaled - scaled.round()).max() > 1e-4:
            return arrays.unit_floats(images)
        levels.append(scaled.round().astype(np.uint8))
    return np.concatenate(levels)


def _chunks(images: np.ndarray) -> Iterator[np.ndarray]:
    rows = max(1, _CHUNK_BYTES // (4 * images[0].size))
    return (images[first : first + rows] for first in range(0, len(images), rows))
