"""Decodes a stream of images once into a file that later runs map from disk."""

import contextlib
import os
import pathlib
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from fgsm_jax import console, files
from fgsm_jax.data.dataset import Split
from fgsm_jax.errors import InputError, RunError

Example = tuple[str, np.ndarray, int]
"""A name for messages, uint8 pixels `[height, width, channels]`, and a class."""


INTERPOLATIONS = ("bicubic", "bilinear", "nearest", "lanczos", "box", "hamming")


class Resize(NamedTuple):
    """The fields `data.image_size`, `data.crop_fraction` and `data.interpolation`."""

    size: int | None = None
    crop_fraction: float | None = None
    interpolation: str = "bicubic"

    def apply(self, image: Image.Image) -> np.ndarray:
        """Returns an image's pixels; with a size, its central square at that size."""
        method = Image.Resampling[self.interpolation.upper()]
        if self.size and self.crop_fraction:
            # The rounding is that of torchvision's Resize and CenterCrop, which timm uses.
            short_side = int(self.size / self.crop_fraction)
            width, height = (int(short_side * side / min(image.size)) for side in image.size)
            left, top = (round((side - self.size) / 2) for side in (width, height))
            image = image.resize((width, height), method)
            image = image.crop((left, top, left + self.size, top + self.size))
        elif self.size:
            image = ImageOps.fit(image, (self.size, self.size), method)
        return np.atleast_3d(np.asarray(image))

    @property
    def cache_key(self) -> object:
        return self.size if self == Resize(self.size) else self


def cached(
    directory: pathlib.Path, identity: object, count: int, read: Callable[[], Iterable[Example]]
) -> Split:
    """The examples that `read` gives, which runs only if `identity` is new to the cache."""
    names = ["images.npy", "labels.npy"]
    images, labels = kept(directory, identity, names, lambda folder: _write(folder, count, read()))
    return Split(images, np.array(labels))


def kept(
    directory: pathlib.Path,
    identity: object,
    names: Sequence[str],
    make: Callable[[pathlib.Path], None],
) -> list[np.ndarray]:
    """Maps .npy files from the cache. If they are missing or cut short, `make` writes them."""
    folder = directory / "decoded" / files.digest(identity)

    def mapped() -> list[np.ndarray]:
        return [np.load(folder / name, mmap_mode="r") for name in names]

    with contextlib.suppress(OSError, ValueError, EOFError):
        return mapped()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with files.locked(folder.parent / ".lock", wait=True) as is_locked:
            # Another process may have made them meanwhile.
            with contextlib.suppress(OSError, ValueError, EOFError):
                return mapped()
            # Every writer holds the lock, so any scratch folder is one that a kill left behind.
            for leftover in list(folder.parent.glob("*/tmp*/")) if is_locked else ():
                shutil.rmtree(leftover, ignore_errors=True)
            folder.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                make(pathlib.Path(scratch))
                for name in names:
                    os.replace(pathlib.Path(scratch, name), folder / name)
    except OSError as error:
        raise RunError(
            f"Cannot write in {folder.parent}: {error.strerror}. Set data.dir to another folder."
        ) from error
    return mapped()


def _write(folder: pathlib.Path, count: int, examples: Iterable[Example]) -> None:
    labels: list[int] = []
    with (folder / "images.npy").open("wb") as file, console.progress("decoding", count) as bar:
        for name, pixels, label in examples:
            if not labels:
                first, shape = name, pixels.shape
                files.check_room(folder, count * pixels.size, f"Decoding {count:,} images")
                header = {"descr": "|u1", "fortran_order": False, "shape": (count, *shape)}
                np.lib.format.write_array_header_1_0(file, header)
            if pixels.shape != shape:
                raise InputError(
                    f"Images differ in size: {first} is {shape[1]}x{shape[0]} and {name} is "
                    f"{pixels.shape[1]}x{pixels.shape[0]}. Set data.image_size to resize them all."
                )
            file.write(pixels.tobytes())
            labels.append(label)
            bar.update()
    np.save(folder / "labels.npy", np.array(labels, np.int32))
