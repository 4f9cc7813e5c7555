"""Decodes a folder of images into a data set."""

import contextlib
import itertools
import os
import pathlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image, ImageOps

from fgsm_jax import files
from fgsm_jax.data import decoded, layouts
from fgsm_jax.data.dataset import Dataset, Split
from fgsm_jax.data.decoded import Resize
from fgsm_jax.data.layouts import Listing
from fgsm_jax.errors import InputError

_GREY_MODES = {"1", "L", "LA", "I;16"}
_IMAGES_PER_TASK = 16
_MOST_UNUSED_BITS = 1


def load(
    root: pathlib.Path,
    resize: Resize,
    cache: pathlib.Path,
    class_order: Sequence[str] | None = None,
    needs_train: bool = True,
) -> Dataset:
    """Decodes a directory of images. The last two arguments are those of `layouts.find`."""
    classes, train_listing, test_listing = layouts.find(root, class_order, needs_train)
    headers = {path: _header(path) for path, _ in itertools.chain(train_listing, test_listing)}
    is_grey = all(mode in _GREY_MODES for mode, _ in headers.values())
    _check_range([path for path, (_, is_deep) in headers.items() if is_deep])

    test = _decode(test_listing, resize, is_grey, cache)
    train = _decode(train_listing, resize, is_grey, cache) if train_listing else test.part(slice(0))
    if train.images.shape[1:] != test.images.shape[1:]:
        raise InputError(
            f"The training images are {train.images.shape[1:3]} and the test images "
            f"{test.images.shape[1:3]}. Set data.image_size to resize them all."
        )
    listing_hash = files.digest(sorted((classes[label], path.stem) for path, label in test_listing))
    return Dataset(train, test, len(classes), class_names=classes, listing_hash=listing_hash)


def load_split(
    folder: pathlib.Path,
    classes: Sequence[str],
    resize: Resize,
    is_grey: bool,
    cache: pathlib.Path,
) -> Split:
    """One folder of class folders, whose classes and channels another data set has decided."""
    listing = layouts.find_split(folder, classes)
    _check_range([path for path, _ in listing if _header(path)[1]])
    return _decode(listing, resize, is_grey, cache)


def _decode(listing: Listing, resize: Resize, is_grey: bool, cache: pathlib.Path) -> Split:
    stats = ((os.fspath(path.absolute()), label, path.stat()) for path, label in listing)
    stamps = [(name, label, stat.st_size, stat.st_mtime_ns) for name, label, stat in stats]
    identity = (stamps, resize.cache_key, is_grey)
    return decoded.cached(cache, identity, len(listing), lambda: _read(listing, resize, is_grey))


@contextlib.contextmanager
def _opened(path: pathlib.Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {path}: {error}") from error


def _header(path: pathlib.Path) -> tuple[str, bool]:
    """The image's mode, and whether the file has 16 bits a channel."""
    with _opened(path) as image:
        stored_as = str([tile[3] for tile in getattr(image, "tile", ())])
        return image.mode, image.mode.startswith("I;16") or ";16" in stored_as


def _check_range(deep_images: list[pathlib.Path]) -> None:
    """Refuses 16-bit files that hold, say, 12-bit values: eps is a share of the full range."""
    highest = 0
    for path in deep_images:
        with _opened(path) as image:
            pixels = np.asarray(image)
            if pixels.ndim == 3:  # Pillow keeps only the upper 8 bits of colour images.
                pixels = 256 * pixels[..., :3].astype(int) + 255
            highest = max(highest, int(pixels.max()))
        if highest.bit_length() >= 16 - _MOST_UNUSED_BITS:
            return
    if deep_images:
        raise InputError(
            f"The 16-bit images, such as {deep_images[0]}, span only 0 to {highest} of the range 0 "
            f"to 65535, as {highest.bit_length()}-bit data would. Eps is a share of the whole "
            "range, so rescale them to fill it, or save them in a .npz as floats in [0, 1]."
        )


def _pixels(path: pathlib.Path, resize: Resize, is_grey: bool) -> np.ndarray:
    with _opened(path) as image:
        image = ImageOps.exif_transpose(image)
        if image.mode in ("I", "F"):
            raise ValueError("32-bit pixels have no known range; save it with 8 or 16 bits.")
        if image.mode.startswith("I;16"):
            # Pillow's own conversion would clip 16-bit pixels instead of scaling them.
            image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return resize.apply(image.convert("L" if is_grey else "RGB"))


def _read(listing: Listing, resize: Resize, is_grey: bool) -> Iterator[decoded.Example]:
    def decode(first: int) -> list[decoded.Example]:
        share = listing[first : first + _IMAGES_PER_TASK]
        return [(str(path), _pixels(path, resize, is_grey), label) for path, label in share]

    workers = min(os.cpu_count() or 1, 16)
    firsts = range(0, len(listing), _IMAGES_PER_TASK)
    with ThreadPoolExecutor(workers) as pool:
        # A few tasks at a time, so that decoded images do not pile up in memory.
        for wave in range(0, len(firsts), 4 * workers):
            yield from itertools.chain(*pool.map(decode, firsts[wave : wave + 4 * workers]))
