"""Lists the images and classes of a folder, in the layouts in which data sets are published."""

import contextlib
import os
import pathlib
import re
from collections.abc import Iterator, Sequence

from PIL import Image

from fgsm_jax import console
from fgsm_jax.data import class_mapping, label_files
from fgsm_jax.data.dataset import TEST_NAMES, TRAIN_NAMES
from fgsm_jax.errors import InputError

Listing = list[tuple[pathlib.Path, int]]
_Classes = dict[str, list[pathlib.Path]]

_LITTER = {"__macosx", "__pycache__", "@eadir", "icon\r", "readme", "license", "licence"}
# Pillow cannot read these, but passing over them would drop images in silence.
_OTHER_IMAGES = {"", ".heic", ".heif", ".avif", ".jxl", ".svg", ".dcm", ".dng", ".raw", ".npy"}
_UNLABELLED_NAMES = {"images", "unknown", "unlabeled", "unlabelled"}
_KAGGLE_IMAGENET = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC")


def find(
    root: pathlib.Path, class_order: Sequence[str] | None = None, needs_train: bool = True
) -> tuple[list[str], Listing, Listing]:
    """Returns the class names, the training images and the test images.

    Args:
        class_order: A model's class names, whose order is used if they are this set's classes.
            Empty means string order, which runs of format 1 used and did not record.
        needs_train: If false, `root` may also hold only a test split, or be that split itself.
    """
    given_root, root = root, _skip_wrappers(root)
    trains, tests = _named(root, TRAIN_NAMES), _named(root, TEST_NAMES)
    # A class can be called "train" or "test" too, and then holds its images directly.
    has_other_entries = len(_entries(root)) > len(trains) + len(tests)
    if not needs_train and has_other_entries and not any(map(_is_labelled, (*trains, *tests))):
        trains, tests = [], [root]
    if not tests or (needs_train and not trains):
        missing = "train" if needs_train and not trains else "test or val"
        raise InputError(
            f"{given_root} has no {missing} folder. Lay images out as train/CLASS/IMAGE and "
            "test/CLASS/IMAGE."
        )
    train = _by_class(trains[0]) if trains else {}
    if trains and len(train) < 2:
        raise InputError(f"{trains[0]} needs a folder for each of at least 2 classes.")
    if empty := [name for name, paths in train.items() if not paths]:
        raise InputError(f"{trains[0] / empty[0]} holds no images.")
    test_directory, test = _choose_test_split(tests, train)
    if test_directory != root and not test_directory.name.lower().startswith("test"):
        console.say(f"No test images have labels, so {test_directory} serves as the test set.")
    classes = _order_classes(list(train or test), class_order)
    train_listing = _listing(trains[0], train, classes) if trains else []
    return classes, train_listing, _listing(test_directory, test, classes)


def find_split(folder: pathlib.Path, classes: Sequence[str]) -> Listing:
    return _listing(folder, _by_class(folder), list(classes))


def _skip_wrappers(root: pathlib.Path) -> pathlib.Path:
    """Descends through the directories that an unzipped archive adds around a data set."""
    while not _named(root, (*TRAIN_NAMES, *TEST_NAMES)):
        if kaggle := [root / path for path in _KAGGLE_IMAGENET if (root / path).is_dir()]:
            return kaggle[0]
        entries = _entries(root)
        if len(entries) != 1 or not entries[0].is_dir() or not _has_directories(entries[0]):
            break
        root = entries[0]
    return root


def _has_directories(directory: pathlib.Path) -> bool:
    return any(entry.is_dir() for entry in _entries(directory))


def _order_classes(names: list[str], class_order: Sequence[str] | None) -> list[str]:
    if class_order is not None and not class_order:
        return sorted(names)
    if class_order and len(class_order) == len(names):
        with contextlib.suppress(InputError):
            indices = class_mapping.match_class_names(names, class_order, "the model")
            return [name for _, name in sorted(zip(indices, names, strict=True))]
    return class_mapping.sort_class_names(names)


def _named(root: pathlib.Path, names: Sequence[str]) -> list[pathlib.Path]:
    folders = {entry.name.lower(): entry for entry in _entries(root) if entry.is_dir()}
    return [folders[name] for name in names if name in folders]


def _entries(folder: pathlib.Path) -> list[pathlib.Path]:
    """The folders and image files, without notes, scripts and the litter of file managers."""
    readable = (key for key, kind in Image.registered_extensions().items() if kind in Image.OPEN)
    suffixes = {*readable, *_OTHER_IMAGES}
    with os.scandir(folder) as entries:
        return [
            folder / entry.name
            for entry in sorted(entries, key=lambda entry: entry.name)
            if not entry.name.startswith(".")
            and entry.name.lower() not in _LITTER
            and (entry.is_dir() or os.path.splitext(entry.name)[1].lower() in suffixes)
        ]


def _files(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    for entry in _entries(folder):
        yield from _files(entry) if entry.is_dir() else [entry]


def _annotations(split: pathlib.Path) -> pathlib.Path:
    return split / f"{split.name}_annotations.txt"


def _choose_test_split(tests: list[pathlib.Path], train: _Classes) -> tuple[pathlib.Path, _Classes]:
    """Returns the first labelled split. Class directories take precedence over a CSV file."""
    names = {name.casefold() for name in train}

    def rank_split(split: pathlib.Path) -> int:
        has_class = any(entry.name.casefold() in names for entry in _entries(split))
        if has_class or _annotations(split).exists():
            return 0
        # With a training split, other directories are no classes, as in test/batch1.
        return 1 if _list_flat_images(split) else 2 * bool(train)

    errors = []
    for split in sorted(tests, key=rank_split):
        try:
            return split, _by_class(split)
        except InputError as error:
            if not _list_flat_images(split):
                raise
            errors.append(str(error))
    raise InputError(" ".join(errors))


def _is_labelled(split: pathlib.Path) -> bool:
    return (
        not _list_flat_images(split)
        or _annotations(split).exists()
        or label_files.has_candidates(split)
    )


def _list_flat_images(split: pathlib.Path) -> list[pathlib.Path]:
    """The images of a split that has no class directories, directly or in `images`."""
    entries = _entries(split)
    if len(entries) == 1 and entries[0].name.lower() in _UNLABELLED_NAMES and entries[0].is_dir():
        return list(_files(entries[0]))
    return [] if any(entry.is_dir() for entry in entries) else entries


def _by_class(split: pathlib.Path) -> _Classes:
    entries = _entries(split)
    if _annotations(split).exists() and [entry.name for entry in entries] == ["images"]:
        return _annotated(split)
    if images := _list_flat_images(split):
        if not (labels := label_files.read_labels(split, images)):
            raise InputError(
                f"The images in {split}, such as {images[0].name}, are in no class. Put them in "
                f"class directories, or list their file names and labels in {split.name}.csv."
            )
        classes: _Classes = {}
        for path, label in zip(images, labels, strict=True):
            classes.setdefault(label, []).append(path)
        return classes
    if loose := [entry for entry in entries if not entry.is_dir()]:
        raise InputError(f"{loose[0]} is in no class. Move it into its class's folder.")
    return {folder.name: list(_files(folder)) for folder in entries}


def _annotated(split: pathlib.Path) -> _Classes:
    """Tiny-ImageNet's form: one folder of images, and a line for each with its name and class."""
    lines = _annotations(split).read_text("utf-8-sig", "replace").splitlines()
    cells = (re.findall(r'[^\s",;]+', line) for line in lines)
    named = {words[0]: words[1] for words in cells if len(words) > 1}
    classes: _Classes = {}
    for path in _files(split / "images"):
        if path.name not in named:
            raise InputError(f"{_annotations(split)} gives no class for {path.name}.")
        classes.setdefault(named[path.name], []).append(path)
    return classes


def _listing(split: pathlib.Path, found: _Classes, classes: list[str]) -> Listing:
    found = {name: paths for name, paths in found.items() if paths}
    if not found:
        raise InputError(f"{split} holds no class folders with images.")
    labels = class_mapping.match_class_names(list(found), classes, f"the data set of {split}")
    # Spreading each class evenly makes any first or last N images a fair sample.
    ranked = [
        (rank / len(paths), label, path)
        for label, paths in zip(labels.tolist(), found.values(), strict=True)
        for rank, path in enumerate(paths)
    ]
    return [(path, label) for _, label, path in sorted(ranked)]
