"""A run's folder: whose it is, and who is using it."""

import contextlib
import glob
import itertools
import pathlib
import shlex
from collections.abc import Iterator

from etils import epath
from ml_collections import ConfigDict

from fgsm_jax import files, hosts
from fgsm_jax.bridge import exports
from fgsm_jax.config import identity, presets, resolve, slots
from fgsm_jax.errors import InputError
from fgsm_jax.experiment import record
from fgsm_jax.experiment.record import Record

_RUN_FILES = ("checkpoints", "metrics.jsonl", "results.json", "curves.png")
_MOST_FLAGS_OFFERED = 3
_CHANGED_SINCE_FORMAT_1 = ("method.gradalign_weight", "method.weightnorm_weight")
"""Fields whose defaults follow other fields in a new way, which renames a run's default folder."""


def default(name: str, config: ConfigDict, base: ConfigDict) -> pathlib.Path:
    """The folder in runs/ for a config that flags have made from the `base` called `name`."""
    # An L2 config may leave eps to a flag, and then resolves only with one stated.
    base = presets.override(base, {"eps": base.eps})
    resolved, root = resolve.resolve(config, architecture={}), pathlib.Path("runs")
    if not (suffix := identity.suffix(resolved, resolve.resolve(base, architecture={}))):
        return root / name
    folders = sorted(root.glob(f"{glob.escape(name)}-*"))
    # The hash at its end identifies a folder. The words before it are only for people.
    known = (each for each in folders if each.name.endswith(suffix[-9:]))
    earlier = (each for each in folders if _had_other_defaults(files.absolute(each), config))
    return next(itertools.chain(known, earlier), root / f"{name}{suffix}")


def _had_other_defaults(workdir: epath.Path, config: ConfigDict) -> bool:
    """Whether a run of format 1 differs only in changed defaults, which `config` leaves open.

    The same command then made it, so the user is told how to resume it.
    """
    stored = files.read_if_whole(workdir / record.NAME) or {}
    if stored.get("format_version") != 1:
        return False
    differences = identity.differences(
        identity.of(record.fields(record.read(workdir))),
        identity.of(identity.as_json(resolve.resolve(config, architecture={}))),
    )
    given = presets.to_flat(config)
    left_open = {name for name in _CHANGED_SINCE_FORMAT_1 if given.get(name) is None}
    # These two are settled only when the data are loaded.
    changed = differences.keys() - {"data.augment", "data.interleave"}
    return bool(changed) and changed <= left_open


@contextlib.contextmanager
def claim(workdir: epath.Path, new: Record, resume: bool) -> Iterator[None]:
    """Holds a workdir for this run. One that belongs to another is left untouched.

    Args:
        resume: Accept the workdir although its plug-ins cannot be compared with this run's.
    """
    _check_owner(workdir, new, resume)
    hosts.wait_for_all()
    with _lock(workdir):
        if hosts.is_first():
            if stored := _check_owner(workdir, new, resume):
                new = record.resumed(stored, new)
            files.write_json(workdir / record.NAME, new)
            for leftover in list(workdir.glob(".*.partial")):
                leftover.unlink()
        hosts.wait_for_all()
        yield


def has_checkpoints(workdir: epath.Path) -> bool:
    return any((workdir / "checkpoints").glob("*"))


def holds_work(workdir: epath.Path) -> bool:
    """A run that failed before its first epoch leaves nothing to lose."""
    metrics = workdir / "metrics.jsonl"
    return (
        (workdir / "results.json").exists()
        or (metrics.exists() and metrics.stat().length > 0)
        or has_checkpoints(workdir)
    )


def _check_owner(workdir: epath.Path, new: Record, resume: bool) -> Record | None:
    """The record of this same run, if the workdir holds work of it."""
    if workdir.exists() and not workdir.is_dir():
        raise InputError(f"The workdir {workdir} is a file.")
    if not (workdir / record.NAME).exists():
        if exports.holds_export(workdir):
            raise InputError(f"{workdir} is an export. Train in a workdir of its own.")
        if foreign := [name for name in _RUN_FILES if (workdir / name).exists()]:
            raise InputError(
                f"{workdir} holds {foreign[0]} of something else. Choose another workdir."
            )
        return None
    stored = record.read(workdir)
    if not holds_work(workdir):
        return None
    if changes := record.changes(stored, new):
        raise InputError(
            f"{workdir} holds another run: {'; '.join(changes)}. {_advice(workdir, stored, new)}"
        )
    if not resume and record.compare_plugins(stored, new) == "unverified":
        raise InputError(
            f"The plug-ins of the run in {workdir} cannot be compared with these, since they call "
            "host code or were traced under other library versions. If they and all that they "
            "read are unchanged, add --resume (resume=True in Python). Otherwise choose another "
            "workdir."
        )
    if (workdir / "results.json").exists() and not has_checkpoints(workdir):
        raise InputError(
            f"{workdir} holds this run's results, but its checkpoints are gone. Training again "
            "would replace those results, so choose another workdir, or delete that one."
        )
    return stored


def _advice(workdir: epath.Path, stored: Record, new: Record) -> str:
    theirs, mine = (identity.of(record.fields(each)) for each in (stored, new))
    differences = identity.differences(theirs, mine)
    for name in (*record.BY_CONTENT, *(slots.BUILT_IN.keys() - {"data.augment"})):
        differences.pop(name, None)
    if not differences or len(differences) > _MOST_FLAGS_OFFERED:
        return "Choose another workdir, or delete that one."
    flags = (f"--config.{name}={identity.show(name, value)}" for name, value in differences.items())
    words = shlex.join([*flags, f"--workdir={workdir}"])
    return f"Resume it with {words}, or choose another workdir."


@contextlib.contextmanager
def _lock(workdir: epath.Path) -> Iterator[None]:
    """Buckets have no locks."""
    if files.is_remote(workdir) or not hosts.is_first():
        yield
        return
    with contextlib.ExitStack() as stack:
        try:
            workdir.mkdir(parents=True, exist_ok=True)
            stack.enter_context(files.locked(workdir / ".lock", wait=False))
        except BlockingIOError:
            raise InputError(f"Another process is using {workdir}.") from None
        except OSError as error:
            raise InputError(f"Cannot write in {workdir}: {error.strerror}.") from error
        yield
