"""What each command does with its flags."""

import contextlib
import os
import pathlib
import re
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from etils import epath

from fgsm_jax import devices, files, hosts, kinds
from fgsm_jax.bridge import exports
from fgsm_jax.cli import per_device
from fgsm_jax.config import identity, loading, presets
from fgsm_jax.config.fields import FIELDS
from fgsm_jax.errors import InputError
from fgsm_jax.evaluation.report import text_table
from fgsm_jax.experiment import results, revisit, run, stored, workdir


def train(flags: Namespace) -> None:
    base, overrides = loading.load_config(flags.config), _merge_overrides(flags, norm="norm")
    config = presets.override(base, overrides)
    if config.norm != kinds.norm(base.norm, "norm") and "eps" not in overrides:
        raise InputError(
            f"norm={config.norm} differs from the config's norm={base.norm}, so --config.eps must "
            "be set too."
        )
    name = loading.name_of(flags.config)
    path = files.absolute(flags.workdir or workdir.default(name, config, base))
    with _joined(flags):
        run.check_settings(config, path, stated=overrides)
        _show(run.train_and_evaluate(config, path, resume=flags.resume, stated=overrides))


def evaluate(flags: Namespace) -> None:
    overrides = _merge_overrides(
        flags,
        eps="eps",
        norm="norm",
        suite="eval.suites",
        allow_masked_gradients="eval.allow_masked_gradients",
    )
    radii = kinds.several(kinds.radius)(overrides.pop("eps", ()), "eps")
    if flags.official or flags.transfer_from:
        overrides.setdefault("eval.suites", ())
    if flags.official or any(map(stored.is_code, (flags.model, flags.transfer_from or ""))):
        # PyTorch needs a share of the GPU's memory.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    with _joined(flags):
        devices.announce()
        model = _open(flags, ("norm", "eps", "data.", "eval."))
        overrides = {name: x for name, x in overrides.items() if not name.startswith("model.")}
        out = files.absolute(flags.out or revisit.get_default_output(model, flags.model))
        options = {
            "official": flags.official,
            "accept_misfit": flags.accept_misfit,
            "draw_surface": flags.loss_surface,
            "resume": flags.resume,
            "source": flags.transfer_from and stored.open_transfer_source(flags.transfer_from),
        }
        outcomes = []
        for outcome in revisit.evaluate_stored(model, overrides, out, radii=radii, **options):
            outcomes.append(outcome)
            _show(text_table(results.rows(outcome)) + "\n")
        if hosts.is_first():
            written = revisit.write(outcomes, out) + [revisit.SURFACE] * flags.loss_surface
            _show(f"Wrote {' and '.join(written)} in {out}")


def export(flags: Namespace) -> None:
    source = _path(flags.model)
    default = source.with_suffix(".export") if source.is_file() else source / "export"
    model = _open(flags, ("eval.checkpoint", "data."))
    fields = {name: x for name, x in flags.overrides.items() if not name.startswith("model.")}
    revisit.check_overrides(model, fields)
    if fields.keys() - {"eval.checkpoint"}:
        model = revisit.prepare(model, fields, flags.accept_misfit)[0]
    folder = stored.export_stored(model, files.absolute(flags.out or default))
    print(f"Wrote {folder}. In that folder, PyTorch loads it with: from model import load")


def sweep(flags: Namespace) -> None:
    from fgsm_jax.studies import study, sweeps

    match = re.fullmatch(r"(\d+)/(\d+)", flags.shard)
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"--shard is INDEX/COUNT, with the index from 0, not {flags.shard!r}.")
    shard = int(match[1]), int(match[2])
    if flags.per_device and not flags.plan:
        per_device.sweep(flags.argv, shard)
        return
    devices.check_platform()
    loaded = study.load(pathlib.Path(flags.study), flags.overrides)
    sweeps.sweep(
        loaded, files.absolute(flags.root), shard=shard, plan_only=flags.plan, resume=flags.resume
    )


def report(flags: Namespace) -> None:
    from fgsm_jax.studies import outcomes, reports, study

    first = pathlib.Path(flags.sources[0])
    if len(flags.sources) == 1 and first.suffix == ".py":
        name, loaded = first.stem, study.load(first, flags.overrides)
        groups = outcomes.of_study(loaded, files.absolute(flags.root))
    elif flags.overrides:
        raise InputError("--config fields apply to a study, not to workdirs.")
    else:
        name, loaded = "runs", study.Study("Runs", [])
        groups = outcomes.of_workdirs([files.absolute(path) for path in flags.sources])
    out = files.absolute(flags.out or f"runs/reports/{name}")
    print(f"{reports.write(loaded, groups, out)}\nWrote tables and figures in {out}")


def _path(name: str) -> epath.Path:
    """A model on the Hub has none, so its outputs go in a folder of runs/ that is named for it."""
    is_remote = stored.is_on_hub(name)
    return files.absolute(f"runs/{identity.folder_name(name)}" if is_remote else name)


def _merge_overrides(flags: Namespace, **fields_by_flag: str) -> dict[str, Any]:
    """Returns the `--config.*` values, with those of the flags that are short for a field."""
    overrides = dict(flags.overrides)
    for flag, field in fields_by_flag.items():
        if (value := getattr(flags, flag)) is not None and overrides.setdefault(
            field, value
        ) != value:
            raise InputError(f"--{flag.replace('_', '-')} and --config.{field} differ. Give one.")
    return overrides


def _open(flags: Namespace, usable: tuple[str, ...]) -> stored.Stored:
    path = _path(flags.model)
    if path.name == exports.WEIGHTS and exports.holds_export(path.parent):
        path = path.parent
    values = {
        name: presets.checked(name, value) if name in FIELDS else value
        for name, value in flags.overrides.items()
    }
    if unused := [
        name for name in values if not name.startswith(usable + ("model.",) * path.is_file())
    ]:
        raise InputError(f"--config.{unused[0]} does not apply to this command and model.")
    if not path.is_file():
        if flags.normalization or flags.shortcut or flags.weights or flags.image_size:
            raise InputError(
                "--normalization, --shortcut, --weights and --image-size apply to a PyTorch "
                "checkpoint file."
            )
        if flags.command is evaluate and stored.is_code(flags.model):
            return stored.open_code(flags.model)
        name = flags.model if stored.is_on_hub(flags.model) else path
        return stored.open_named(name, values.get("eval.checkpoint"))
    normalization = flags.normalization
    if normalization and "/" in normalization:
        parts = normalization.split("/")
        normalization = [
            kinds.several(kinds.number(-1e9))(part, "--normalization") for part in parts
        ]
    fields = {
        name[len("model.") :]: value for name, value in values.items() if name.startswith("model.")
    }
    classifier = stored.import_checkpoint(
        path,
        normalization=normalization,
        shortcut=flags.shortcut,
        image_size=flags.image_size or 32,
        weights=flags.weights,
        **fields,
    )
    return stored.Stored(classifier, f"the checkpoint {path.name}", any_size=not flags.image_size)


@contextlib.contextmanager
def _joined(flags: Namespace) -> Iterator[None]:
    address = flags.coordinator, flags.num_processes, flags.process_id
    if flags.distributed or any(value is not None for value in address):
        hosts.join(*address)
    devices.check_platform()
    with devices.explaining_failures("train.batch_size or eval.batch_size"):
        yield


def _show(result: object) -> None:
    if hosts.is_first():
        print(result, flush=True)
