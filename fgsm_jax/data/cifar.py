"""CIFAR-10 and CIFAR-100, from the official archives."""

import codecs
import hashlib
import io
import math
import os
import pathlib
import pickle
import tarfile
import zlib
from typing import Any, NamedTuple

import numpy as np
import pooch

from fgsm_jax.data.dataset import Dataset, Normalization, Split
from fgsm_jax.errors import InputError, describe

_PLANES = (3, 32, 32)
_PLAIN_DATA = {
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    ("numpy", "_reconstruct"): np.empty(0).__reduce__()[0],
    ("numpy", "_frombuffer"): np.empty(1).__reduce_ex__(5)[0],
    ("_codecs", "encode"): lambda text, _: codecs.encode(text, "latin1"),
}
_TEN_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"
_HUNDRED_CLASSES = """
apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly
camel can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup
dinosaur dolphin elephant flatfish forest fox girl hamster house kangaroo keyboard lamp lawn_mower
leopard lion lizard lobster man maple_tree motorcycle mountain mouse mushroom oak_tree orange orchid
otter palm_tree pear pickup_truck pine_tree plain plate poppy porcupine possum rabbit raccoon ray
road rocket rose sea seal shark shrew skunk skyscraper snail snake spider squirrel streetcar
sunflower sweet_pepper table tank telephone television tiger tractor train trout tulip turtle
wardrobe whale willow_tree wolf woman worm
"""


class Release(NamedTuple):
    url: str
    sha256: str
    folder: str
    python_folder: str
    train_files: dict[str, int]
    """The name of each file, and how many images it holds."""
    test_files: dict[str, int]
    label_bytes: int
    num_classes: int
    normalization: Normalization | None
    class_names: tuple[str, ...]


RELEASES = {
    "cifar10": Release(
        url="https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        sha256="c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        folder="cifar-10-batches-bin",
        python_folder="cifar-10-batches-py",
        train_files={f"data_batch_{number}.bin": 10_000 for number in range(1, 6)},
        test_files={"test_batch.bin": 10_000},
        label_bytes=1,
        num_classes=10,
        normalization=Normalization((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
        class_names=tuple(_TEN_CLASSES.split()),
    ),
    "cifar100": Release(
        url="https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
        sha256="58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
        folder="cifar-100-binary",
        python_folder="cifar-100-python",
        train_files={"train.bin": 50_000},
        test_files={"test.bin": 10_000},
        label_bytes=2,
        num_classes=100,
        normalization=None,
        class_names=tuple(_HUNDRED_CLASSES.split()),
    ),
}


def load(release: Release, directory: pathlib.Path) -> Dataset:
    """Reads either official form in `directory`, unpacked or not, or else downloads one."""
    names = [*release.train_files, *release.test_files]
    pickles = [name.removesuffix(".bin") for name in names]
    python_archive = directory / f"cifar-{release.num_classes}-python.tar.gz"
    if origin := _unpacked(directory, release.folder, names):
        contents = {name: _content(origin / name) for name in names}
    elif origin := _unpacked(directory, release.python_folder, pickles):
        contents = {f"{name}.bin": _from_pickle(release, origin / name) for name in pickles}
    elif origin := next(filter(_is_python_archive, (directory, python_archive)), None):
        members = _members(origin)
        contents = {
            f"{name}.bin": _from_pickle(release, origin / name, members.get(name, b""))
            for name in pickles
        }
    else:
        origin = directory if directory.is_file() else _fetch(release, directory)
        contents = _read_archive(release, origin)

    def split(counts: dict[str, int]) -> Split:
        records = np.concatenate(
            [
                _records(release, contents.get(name, b""), counts[name], origin / name)
                for name in counts
            ]
        )
        images = records[:, release.label_bytes :].reshape(-1, *_PLANES).transpose(0, 2, 3, 1)
        return Split(images, records[:, release.label_bytes - 1].astype(np.int32))

    train, test = split(release.train_files), split(release.test_files)
    suited, classes = {"augment": True}, release.class_names
    return Dataset(
        train, test, release.num_classes, release.normalization, None, suited, None, classes
    )


def _unpacked(directory: pathlib.Path, folder: str, names: list[str]) -> pathlib.Path | None:
    places = (directory / folder, directory)
    return next((at for at in places if any((at / name).is_file() for name in names)), None)


def _content(path: pathlib.Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def _is_python_archive(path: pathlib.Path) -> bool:
    return path.is_file() and "python" in path.name


class _ArrayUnpickler(pickle.Unpickler):
    """Builds NumPy arrays and plain values, and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module.partition(".")[0], name) not in _PLAIN_DATA:
            raise pickle.UnpicklingError(f"it holds {module}.{name}, which is not plain data")
        return _PLAIN_DATA[module.partition(".")[0], name]


def _from_pickle(release: Release, path: pathlib.Path, content: bytes | None = None) -> bytes:
    """A batch of the Python version, which torchvision downloads, in the binary layout."""
    try:
        file = io.BytesIO(_content(path) if content is None else content)
        stored = _ArrayUnpickler(file, encoding="latin1").load()
        batch = {os.fsdecode(key): value for key, value in stored.items()}
        labels = np.asarray(batch.get("fine_labels", batch.get("labels")), np.uint8)
        return np.column_stack([*[labels] * release.label_bytes, batch["data"]]).tobytes()
    except Exception as error:  # Unpickling fails in many ways.
        raise InputError(f"{path} is missing or damaged ({describe(error)}).") from error


def _fetch(release: Release, directory: pathlib.Path) -> pathlib.Path:
    archive = directory / release.url.rpartition("/")[2]
    # pooch would replace a file that fails its checksum, and that file may be the user's.
    if not archive.exists():
        try:
            pooch.retrieve(release.url, release.sha256, archive.name, directory, progressbar=True)
        except (OSError, ValueError) as error:
            raise InputError(
                f"Could not download {release.url}: {error}\n"
                f"Try again, or put {archive.name} in {directory} by hand."
            ) from error
    return archive


def _read_archive(release: Release, archive: pathlib.Path) -> dict[str, bytes]:
    with archive.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if found != release.sha256:
        raise InputError(
            f"{archive} is damaged, or is not {release.url}: its SHA-256 is {found}, not "
            f"{release.sha256}. Delete it to download it again."
        )
    return _members(archive)


def _members(archive: pathlib.Path) -> dict[str, bytes]:
    try:
        with tarfile.open(archive) as tar:
            members = ((member.name, tar.extractfile(member)) for member in tar)
            return {name.rpartition("/")[2]: file.read() for name, file in members if file}
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise InputError(f"{archive} is damaged ({describe(error)}).") from error


def _records(release: Release, content: bytes, count: int, path: pathlib.Path) -> np.ndarray:
    size = count * (release.label_bytes + math.prod(_PLANES))
    if len(content) != size:
        raise InputError(
            f"{path} is missing or damaged: it has {len(content)} bytes, not {size}. "
            f"Unpack {release.url} again."
        )
    records = np.frombuffer(content, np.uint8).reshape(count, -1)
    if records[:, release.label_bytes - 1].max() >= release.num_classes:
        raise InputError(f"{path} is damaged: it has labels past {release.num_classes - 1}.")
    return records
