"""Batches for the devices, from a copy that lives there or streamed from the host."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from fgsm_jax import arrays, devices
from fgsm_jax.data.dataset import Dataset, Split
from fgsm_jax.training.trainer import Batch

STACKED = PartitionSpec(None, devices.BATCH_AXIS)
"""How several batches, `[steps, batch, ...]`, lie on a mesh."""

_RESIDENT_SHARE = 0.25
_RESIDENT_BYTES_ON_CPU = 2**30


def image_dtype(data: Dataset) -> Any:
    return np.uint8 if all(each.images.dtype == np.uint8 for each in _sources(data)) else np.float32


def fits_on_device(data: Dataset) -> bool:
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    size = sum(each.images.size for each in _sources(data)) * np.dtype(image_dtype(data)).itemsize
    return size <= (_RESIDENT_SHARE * memory if memory else _RESIDENT_BYTES_ON_CPU)


def _sources(data: Dataset) -> list[Split]:
    return [data.train, data.extra] if data.extra else [data.train]


class Feed:
    """Gives the batches of any steps. Their order depends on the seed and the epoch alone.

    Extra images are numbered after the training images. They fill the last `extra_rows` of each
    batch, drawn with replacement. An epoch keeps its number of steps, so a shuffled pass over the
    training images then spans several epochs.
    """

    def __init__(
        self,
        data: Dataset,
        mesh: Mesh,
        *,
        seed: int,
        batch_size: int,
        depth: int,
        stream: bool,
        extra_rows: int = 0,
    ) -> None:
        self._data, self._mesh, self._seed = data, mesh, seed
        self._batch_size, self._depth, self._extra_rows = batch_size, depth, extra_rows
        self._steps_per_epoch = len(data.train.labels) // batch_size
        self._labels = np.concatenate([each.labels for each in _sources(data)])
        self._sharding = NamedSharding(mesh, STACKED)
        self._resident = None
        if not stream:
            is_ready = not data.extra and data.train.images.dtype == image_dtype(data)
            images = data.train.images if is_ready else self._images(np.arange(len(self._labels)))
            self._resident = devices.place(Split(images, self._labels), mesh)
        self._order = functools.lru_cache(maxsize=2)(self._shuffle)
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[Batch]] = {}

    def batches(self, step: int, next_step: int) -> Batch:
        """`depth` batches from `step` on, wrapping within its epoch.

        While the devices work on them, those from `next_step` on are read from disk.
        """
        epoch, first = divmod(step, self._steps_per_epoch)
        if self._resident is not None:
            order = self._order(epoch)
            return _gather(self._resident, order, np.int32(first), self._depth, self._sharding)
        ready = self._ahead.get(step) or self._reader.submit(self._read, step)
        self._ahead = {next_step: self._reader.submit(self._read, next_step)}
        return ready.result()

    def _shuffle(self, epoch: int) -> Any:
        count, steps = len(self._data.train.labels), self._steps_per_epoch
        rows = self._batch_size - self._extra_rows
        # A pass drops its last partial batch.
        steps_per_pass = count // rows
        first_pass, skipped = divmod(epoch * steps, steps_per_pass)
        passes = range(first_pass, ((epoch + 1) * steps - 1) // steps_per_pass + 1)
        # RandomState, unlike Generator, gives the same numbers in every NumPy release.
        shuffled = (np.random.RandomState([self._seed, each]).permutation(count) for each in passes)
        order = np.concatenate([each[: steps_per_pass * rows] for each in shuffled])
        order = order.reshape(-1, rows)[skipped : skipped + steps]
        if self._extra_rows:
            random = np.random.RandomState([self._seed, epoch, 1])
            drawn = random.randint(count, len(self._labels), (steps, self._extra_rows))
            order = np.hstack([order, drawn])
        order = order.astype(np.int32)
        return order if self._resident is None else devices.place(order, self._mesh)

    def _images(self, indices: np.ndarray) -> np.ndarray:
        dtype, first = image_dtype(self._data), 0
        images = np.empty(indices.shape + self._data.train.images.shape[1:], dtype)
        for source in _sources(self._data):
            is_here = (indices >= first) & (indices < first + len(source.labels))
            found = source.images[indices[is_here] - first]
            images[is_here] = found if dtype == np.uint8 else arrays.unit_floats(found)
            first += len(source.labels)
        return images

    def _read(self, step: int) -> Batch:
        epoch, first = divmod(step, self._steps_per_epoch)
        indices = self._order(epoch).take(first + np.arange(self._depth), axis=0, mode="wrap")

        def rows(read: Callable[[np.ndarray], np.ndarray], *shape: int) -> jax.Array:
            # The callback runs for this host's devices only.
            def own(part: Any) -> np.ndarray:
                return read(indices[part[:2]])

            return jax.make_array_from_callback(indices.shape + shape, self._sharding, own)

        images = rows(self._images, *self._data.train.images.shape[1:])
        return Batch(images, rows(self._labels.__getitem__), rows(np.asarray))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _gather(split: Any, order: jax.Array, first: jax.Array, depth: int, sharding: Any) -> Batch:
    indices = order[(first + np.arange(depth)) % len(order)]
    indices = jax.lax.with_sharding_constraint(indices, sharding)
    batch = Batch(split.images[indices], split.labels[indices], indices)
    return jax.lax.with_sharding_constraint(batch, sharding)
