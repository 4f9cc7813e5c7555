"""Orbax checkpoints. Each holds the state, the best weights so far and the run's log."""

import contextlib
import dataclasses
import functools
import logging
import re
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from flax import traverse_util

from fgsm_jax import console, devices, hosts
from fgsm_jax.errors import InputError, RunError
from fgsm_jax.models.network import Variables
from fgsm_jax.training.trainer import TrainState

_KEPT = 2


@dataclasses.dataclass
class Progress:
    """What the host knows of a run: finished epochs, and the part of the current one."""

    step: int = 0
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    loss_sum: float = 0.0
    seconds: float = 0.0
    sums: dict[str, float] = dataclasses.field(default_factory=dict)
    """Of the other logged scalars, over `summed_steps` steps."""
    summed_steps: int = 0


@dataclasses.dataclass
class Snapshot:
    state: TrainState
    best: Variables
    progress: Progress


class Checkpoints(contextlib.AbstractContextManager["Checkpoints"]):
    """Saves in the background, and keeps the checkpoint before the newest in reserve."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        options = ocp.CheckpointManagerOptions(max_to_keep=_KEPT, cleanup_tmp_directories=True)
        with self._explaining():
            self._manager = ocp.CheckpointManager(folder, options=options)

    def __enter__(self) -> "Checkpoints":
        # A save fails in a thread of its own, between two of our calls.
        self._quiet = contextlib.ExitStack()
        self._quiet.enter_context(_quietly())
        return self

    def __exit__(self, *exception: object) -> None:
        with self._quiet, self._explaining():
            self._manager.close()

    def save(self, snapshot: Snapshot) -> None:
        arrays = _flat({"state": snapshot.state, "best": snapshot.best})
        items = ocp.args.Composite(
            arrays=ocp.args.PyTreeSave(arrays),
            progress=ocp.args.JsonSave(dataclasses.asdict(snapshot.progress)),
        )
        with self._explaining():
            self._manager.save(snapshot.progress.step, args=items)

    def restore(self, template: TrainState) -> Snapshot | None:
        """The newest readable checkpoint, laid out on the devices as `template` is."""
        tree = {"state": template, "best": template.variables}
        flat = _flat(tree)
        damaged: dict[int, str] = {}
        for step in reversed(saved_steps(self._folder)):
            try:
                progress = read_progress(self._folder, step)
                arrays = _read(self._folder, step, flat)
            except RunError as error:
                damaged[step] = str(error)
            if hosts.gather(step in damaged).any():
                damaged.setdefault(step, f"Another host cannot read checkpoint {step}.")
                continue
            # Only now is it clear that the fault is in those files, and not in the storage.
            for newer, message in damaged.items():
                console.say(f"Warning: {message} Going back to the one before.")
                self._set_aside(newer)
            restored = jax.tree.unflatten(jax.tree.structure(tree), [arrays[key] for key in flat])
            return Snapshot(restored["state"], restored["best"], progress)
        if damaged:
            raise RunError(" ".join(damaged.values()))
        return None

    def _set_aside(self, step: int) -> None:
        hosts.wait_for_all()
        if hosts.is_first():
            aside = self._folder.parent / "damaged_checkpoint"
            aside.rmtree(missing_ok=True)
            (self._folder / str(step)).rename(aside)
        hosts.wait_for_all()
        self._manager.reload()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            with _quietly():
                yield
        except (OSError, ValueError) as error:
            cause = "the disk is full" if "No space left" in str(error) else _summary(error)
            raise RunError(
                f"Cannot write a checkpoint in {self._folder}: {cause}. Earlier checkpoints are "
                "intact, and the same command resumes from them."
            ) from error


def check_path(workdir: epath.Path) -> None:
    """Refuses, before any training, a folder name that Orbax cannot save under and read back."""
    if "\\" in str(workdir):  # TensorStore takes it for a separator, and would write elsewhere.
        raise InputError(f"A workdir's path cannot hold a backslash, and {workdir} does.")
    if any(part.endswith(".__lock") for part in workdir.parts):  # TensorStore reserves these.
        raise InputError(f"No folder in a workdir's path can end in .__lock, as in {workdir}.")
    if not re.search(r"[^A-Za-z0-9_=,./-]|orbax", str(workdir).removeprefix("gs:")):
        return
    trial, item = workdir / ".trial", devices.place({"value": np.arange(3)}, devices.mesh_of())
    try:
        with _quietly(), ocp.CheckpointManager(trial) as manager:
            manager.save(0, args=ocp.args.Composite(arrays=ocp.args.PyTreeSave(item)), force=True)
        _read(trial, saved_steps(trial)[0], item)
    except Exception as error:  # Orbax raises bare Exceptions.
        raise InputError(
            f"Checkpoints cannot be kept in {str(workdir)!r} ({_summary(error)}). Choose a "
            "workdir with a plainer name."
        ) from error
    finally:
        hosts.wait_for_all()
        if hosts.is_first():
            trial.rmtree(missing_ok=True)


def saved_steps(folder: epath.Path) -> list[int]:
    """The steps of the finished checkpoints, in order."""
    if not folder.exists():
        return []
    with _quietly():
        return sorted(ocp.utils.checkpoint_steps(folder))


def read_progress(folder: epath.Path, step: int) -> Progress:
    with _reading(folder, step):
        return Progress(**ocp.JsonCheckpointHandler().restore(folder / str(step) / "progress"))


def read_variables(folder: epath.Path, step: int, template: Variables, part: str) -> Variables:
    """Reads one set of weights to the host: `best`, `state/variables` or `state/average`."""
    flat = {f"{part}/{key}": leaf for key, leaf in _flat(template).items()}
    arrays = _read(folder, step, flat)
    stored = traverse_util.unflatten_dict(
        {key.removeprefix(f"{part}/"): array for key, array in arrays.items()}, sep="/"
    )
    if jax.tree.map(np.shape, list(flat.values())) != [arrays[key].shape for key in flat]:
        raise InputError(f"The weights in {folder} do not have the shapes that the model has.")
    return {"batch_stats": {}, **stored}


def _flat(tree: Any) -> dict[str, Any]:
    """Leaves by path, so that no library's classes are part of the format."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def _read(folder: epath.Path, step: int, flat: dict[str, Any]) -> dict[str, Any]:
    destinations = {
        key: ocp.ArrayRestoreArgs(sharding=leaf.sharding, global_shape=leaf.shape, dtype=leaf.dtype)
        if leaf.sharding is not None
        else ocp.RestoreArgs(restore_type=np.ndarray)
        for key, leaf in flat.items()
    }
    args = ocp.args.PyTreeRestore(item=flat, restore_args=destinations, partial_restore=True)
    with _reading(folder, step):
        return ocp.PyTreeCheckpointHandler().restore(folder / str(step) / "arrays", args=args)


@contextlib.contextmanager
def _reading(folder: epath.Path, step: int) -> Iterator[None]:
    try:
        with _quietly():
            yield
    except (jax.errors.JaxRuntimeError, MemoryError):
        raise
    except Exception as error:  # Orbax raises bare Exceptions for unreadable arrays.
        raise RunError(
            f"The checkpoint {folder / str(step)} is damaged or is not this model's "
            f"({_summary(error)})."
        ) from error


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Orbax logs tracebacks for failures that it goes on to raise, and that we explain."""
    _ignore_late_callbacks()
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


@functools.cache
def _ignore_late_callbacks() -> None:
    """After one array fails, TensorStore finishes the others and calls a loop that is closed."""
    usual_hook = sys.unraisablehook

    def hook(dropped: Any) -> None:
        if str(dropped.exc_value) != "Event loop is closed":
            usual_hook(dropped)

    sys.unraisablehook = hook


def _summary(error: BaseException) -> str:
    return str(error).partition("\n")[0][:200]
