"""Maps the train step over a mesh, and keeps the devices fed."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from fgsm_jax import compilation, devices
from fgsm_jax.data.dataset import Dataset
from fgsm_jax.devices import SPLIT, WHOLE
from fgsm_jax.models.network import Variables
from fgsm_jax.training import feed
from fgsm_jax.training.trainer import STATE_SPECS, Batch, Trainer, TrainState

_MOST_STEPS_PER_CALL = 16


class Engine:
    """Runs steps without waiting for them.

    On a CPU the host waits for every call, and several devices pay for fresh scratch memory,
    so one call takes up to `depth` steps in a compiled loop.
    On an accelerator the host just queues them ahead.
    """

    def __init__(
        self, trainer: Trainer, data: Dataset, mesh: Mesh, *, seed: int, stream: bool | None = None
    ) -> None:
        self.trainer, self.mesh, self._seed = trainer, mesh, seed
        self._shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), STATE_SPECS)
        self._init = jax.jit(trainer.init, out_shardings=self._shardings)
        # Jitted by itself so that the check below and the loop share one trace.
        self._step = jax.jit(self._mapped(trainer.step_and_log))
        self.template = jax.tree.map(
            lambda sharding, part: jax.tree.map(
                lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), part
            ),
            self._shardings,
            self._init.eval_shape(np.uint32(seed), None),
        )
        dtype = feed.image_dtype(data)
        self._batch = batch = jax.tree.map(
            lambda leaf: leaf.update(sharding=NamedSharding(mesh, SPLIT)),
            trainer.batch_shapes(dtype),
        )
        rolls = devices.on_cpu() and compilation.loops_well(self._step, self.template, batch)
        self.depth = min(_MOST_STEPS_PER_CALL, trainer.steps_per_epoch) if rolls else 1
        self._feed = feed.Feed(
            data,
            mesh,
            seed=seed,
            batch_size=trainer.batch_size,
            depth=self.depth,
            extra_rows=trainer.extra_rows,
            stream=not feed.fits_on_device(data) if stream is None else stream,
        )
        shardings = self._shardings, NamedSharding(mesh, WHOLE)
        self._advance = jax.jit(self._steps, donate_argnums=0, out_shardings=shardings)

    def init(self, variables: Variables | None = None) -> TrainState:
        return self._init(np.uint32(self._seed), variables)

    def advance(self, state: TrainState, step: int, count: int) -> tuple[TrainState, Any]:
        """Takes `count` steps of one epoch, at most `depth`, from `step`. It uses up `state`.

        Returns:
            The new state, and `depth` values of each logged scalar. Those past `count` are 0.
        """
        with self._precision():
            return self._advance(state, self._feed.batches(step, step + count), np.int32(count))

    def trace(self) -> Any:
        """The program that `advance` runs, to be lowered or compiled for any back end."""
        stacked = NamedSharding(self.mesh, feed.STACKED)
        batches = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(
                (self.depth, *leaf.shape), leaf.dtype, sharding=stacked
            ),
            self._batch,
        )
        return self._advance.trace(self.template, batches, jax.ShapeDtypeStruct((), np.int32))

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        # Left alone, a TPU multiplies float32 in bfloat16.
        is_rounded = jax.default_backend() == "tpu" and self.trainer.network.precision == "float32"
        return devices.search_precision() if is_rounded else contextlib.nullcontext()

    def _mapped(self, step: Any) -> Any:
        return jax.shard_map(
            step,
            mesh=self.mesh,
            in_specs=(STATE_SPECS, SPLIT),
            out_specs=(STATE_SPECS, WHOLE),
            check_vma=False,
        )

    def _steps(self, state: TrainState, batches: Batch, count: jax.Array) -> Any:
        def take(position: Any, state: TrainState) -> Any:
            return self._step(state, jax.tree.map(lambda leaf: leaf[position], batches))

        def take_and_note(position: Any, carry: Any) -> Any:
            state, scalars = take(position, carry[0])
            return state, jax.tree.map(
                lambda row, new: row.at[position].set(new), carry[1], scalars
            )

        names = self._step.eval_shape(self.template, self._batch)[1]
        carry = state, {name: jnp.zeros(self.depth) for name in names}
        if self.depth == 1:
            return take_and_note(0, carry)
        return jax.lax.fori_loop(0, count, take_and_note, carry)
