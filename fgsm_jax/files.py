"""Paths, and writes that a kill or a full disk cannot leave half done."""

import contextlib
import errno
import fcntl
import fnmatch
import hashlib
import io
import json
import os
import pathlib
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, Self

import fsspec.config
import jax
import numpy as np
import platformdirs
from etils import epath
from etils.epath import gpath

from fgsm_jax.errors import InputError, RunError

PathLike = str | os.PathLike[str]

FORMAT_VERSION = 2
"""The version of workdirs and exported models that this release writes."""


class _LiteralPath(gpath.PosixGPath):
    """A path whose own brackets and stars are never a pattern. Orbax searches through it too."""

    def glob(self, pattern: str) -> Iterator[Self]:
        first, _, rest = pattern.partition("/")
        for child in self.iterdir() if self.is_dir() else ():
            if fnmatch.fnmatchcase(child.name, first):
                yield from child.glob(rest) if rest else [child]


def is_remote(path: PathLike) -> bool:
    return re.match(r"[a-z0-9]+://", os.fspath(path)) is not None


def absolute(path: PathLike) -> epath.Path:
    """A local or `gs://` path that a later change of directory does not affect."""
    # With TensorFlow installed, etils would reach buckets through it. It asks at its first use.
    os.environ.setdefault("EPATH_USE_TF", "false")
    if not is_remote(path):
        return _LiteralPath(os.path.abspath(os.path.expanduser(path)))
    if not os.fspath(path).startswith(("gs://", "s3://", "az://")):
        raise InputError(f"{path} is neither a local path nor a gs:// one.")
    if re.search(r"[][*?#]", os.fspath(path)):
        raise InputError(f"A path in a bucket cannot hold any of []*?#, and {path} does.")
    # Other hosts, and Orbax's own client, write behind the back of a cached listing.
    fsspec.config.conf.setdefault("gs", {}).setdefault("use_listings_cache", False)
    return _LiteralPath(path)


def cache_folder() -> pathlib.Path:
    """Where downloads, decoded images and compiled programs are kept by default."""
    return platformdirs.user_cache_path("fgsm_jax")


def write(path: epath.Path, content: str | bytes) -> None:
    """Replaces a file in one step."""
    data = content.encode() if isinstance(content, str) else content
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        if is_remote(path):  # A bucket shows an object only once it is whole.
            path.write_bytes(data)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror or error}.") from error


def append(path: epath.Path, content: bytes) -> None:
    """Appends to a local file."""
    try:
        with open(path, "ab") as file:
            file.write(content)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def locked(path: PathLike, wait: bool) -> Iterator[bool]:
    """Holds a lock that the system frees when this process dies, and says whether it could.

    Raises:
        BlockingIOError: If another process holds it, and `wait` is not set.
    """
    with open(path, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            is_locked = True
        except OSError as error:
            # Some network file systems have no locks.
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
            is_locked = False
        yield is_locked


def check_room(folder: pathlib.Path, size: int, purpose: str) -> None:
    """Refuses work whose output would not fit on the disk."""
    if size > (free := shutil.disk_usage(folder).free):
        raise InputError(
            f"{purpose} needs {size / 2**20:,.0f} MiB in {folder}, and the disk has "
            f"{free / 2**20:,.0f} MiB free."
        )


def write_json(path: epath.Path, content: Any) -> None:
    write(path, json_text(content))


def json_text(content: Any) -> str:
    return json.dumps(content, indent=2) + "\n"


def as_read(content: Any) -> Any:
    """`content` as it comes back from a JSON file, with lists for tuples."""
    return json.loads(json.dumps(content))


def write_arrays(path: epath.Path, **arrays: Any) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    write(path, buffer.getvalue())


def read_json(path: epath.Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from error


def read_if_whole(path: epath.Path) -> Any:
    """A JSON file that can be made again, or None if it is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def read_versioned(path: epath.Path) -> Mapping[str, Any]:
    """Reads the description of a workdir or an export, unless it is from a later release."""
    record = read_json(path)
    version = record.get("format_version") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} was not written by fgsm_jax: it has no format_version.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this fgsm_jax reads up to "
            f"{FORMAT_VERSION}. Upgrade fgsm_jax."
        )
    return record


def digest(*parts: Any) -> str:
    """A short hash of arrays and JSON values."""
    hasher = hashlib.sha256()
    for part in parts:
        if hasattr(part, "shape"):
            is_key = jax.dtypes.issubdtype(part.dtype, jax.dtypes.prng_key)
            array = np.ascontiguousarray(jax.random.key_data(part) if is_key else part)
            hasher.update(f"{array.dtype}{array.shape}".encode())
            hasher.update(array.reshape(-1).view(np.uint8).data)
        else:
            hasher.update(json.dumps(part, sort_keys=True).encode())
    return hasher.hexdigest()[:16]
