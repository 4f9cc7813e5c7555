"""Finds a data set by its name."""

import functools
import math
import pathlib
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from PIL import Image

from fgsm_jax import files
from fgsm_jax.data import cifar, dataset, decoded, folders, tfds
from fgsm_jax.data.decoded import Resize
from fgsm_jax.errors import InputError, unknown

NAMES = (*cifar.RELEASES, "digits")
_DIGITS_TEST_SIZE = 360
_LARGEST_NPZ_IN_MEMORY = 2**30


def load(
    name: str,
    directory: str | None = None,
    resize: Resize = Resize(),  # noqa: B008
    class_order: Sequence[str] | None = None,
    needs_train: bool = True,
) -> dataset.Dataset:
    """Loads `cifar10`, `cifar100`, `digits`, `tfds:NAME`, a .npz file or a folder of images.

    Args:
        name: One of the above.
        directory: Where downloads and decoded images are kept; by default the user's cache.
        resize: How digits, and folder and TFDS images, are resized.
        class_order: For a folder, as in `layouts.find`.
        needs_train: If false, a file or folder may lack training images, and `train` is empty.
    """
    cache, path = cache_in(directory), pathlib.Path(name).expanduser()
    if name.startswith("tfds:"):
        return tfds.load(name.removeprefix("tfds:"), directory, resize, cache)
    if name == "digits":
        return _digits(resize)
    if is_resizable(name):
        return folders.load(path, resize, cache, class_order, needs_train)
    if resize.size is not None and (name in NAMES or path.exists()):
        raise InputError(f"data.image_size resizes folders, TFDS sets and digits, not {name}.")
    if name in cifar.RELEASES:
        return cifar.load(cifar.RELEASES[name], cache)
    if path.is_file():
        subject = f"The arrays in {path}"
        choose = functools.partial(dataset.array_names, subject=subject, needs_train=needs_train)
        arrays = read_npz(path, cache, choose)
        return (
            dataset.from_test_arrays(*arrays) if len(arrays) == 2 else dataset.from_arrays(arrays)
        )
    if path.suffix or len(path.parts) > 1:
        raise InputError(f"data.name is {name}, and there is no such file or folder.")
    raise unknown("data set", name, [*NAMES, "tfds:NAME", "FILE.npz", "FOLDER"])


def cache_in(directory: str | None) -> pathlib.Path:
    return pathlib.Path(directory).expanduser() if directory else files.cache_folder() / "data"


def is_path(name: str) -> bool:
    return name not in (*NAMES, "arrays") and not name.startswith("tfds:")


def is_resizable(name: str) -> bool:
    is_directory = name not in NAMES and pathlib.Path(name).expanduser().is_dir()
    return is_directory or name == "digits" or name.startswith("tfds:")


def _digits(resize: Resize) -> dataset.Dataset:
    from sklearn.datasets import load_digits  # Slow to import, and needed only here.

    digits = load_digits()
    pixels = (digits.images * (255 / 16)).round().astype(np.uint8)
    images = np.stack([resize.apply(Image.fromarray(image)) for image in pixels])
    train, test = slice(-_DIGITS_TEST_SIZE), slice(-_DIGITS_TEST_SIZE, None)
    return dataset.from_arrays(
        (images[train], digits.target[train], images[test], digits.target[test])
    )


def read_npz(
    path: pathlib.Path, cache: pathlib.Path, choose: Callable[[Iterable[str]], list[str]]
) -> list[np.ndarray]:
    """The arrays that `choose` picks from the file's names. Large ones are mapped from disk."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {each.filename.removesuffix(".npy"): each for each in archive.infolist()}
            return [_member(archive, members[name], cache) for name in choose(members)]
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise InputError(f"{path} is not a usable .npz file of numeric arrays: {error}") from error


def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, cache: pathlib.Path) -> np.ndarray:
    with archive.open(member) as file:
        is_first_version = np.lib.format.read_magic(file) == (1, 0)
        read_header = getattr(np.lib.format, f"read_array_header_{2 - is_first_version}_0")
        shape, _, dtype = read_header(file)
        if (
            claimed := math.prod(shape) * dtype.itemsize
        ) > member.file_size and not dtype.hasobject:
            raise ValueError(
                f"{member.filename} claims {claimed:,} bytes, over the limit of the "
                f"{member.file_size:,} that it holds."
            )
        file.seek(0)
        if member.file_size <= _LARGEST_NPZ_IN_MEMORY:
            return np.lib.format.read_array(file, allow_pickle=False)

        def unpack(folder: pathlib.Path) -> None:
            files.check_room(folder, member.file_size, f"Unpacking {member.filename}")
            with (folder / "array.npy").open("wb") as copy:
                shutil.copyfileobj(file, copy)

        return decoded.kept(cache, (member.CRC, member.file_size), ["array.npy"], unpack)[0]
