"""Finds a study's runs among the workdirs of a folder, by what their records say they are."""

import collections
import contextlib
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from etils import epath
from ml_collections import ConfigDict

from fgsm_jax import files, parts
from fgsm_jax.config import identity, presets, slots
from fgsm_jax.config.fields import FIELDS
from fgsm_jax.config.resolve import resolve
from fgsm_jax.errors import InputError
from fgsm_jax.experiment import fingerprints, record, stored, wiring
from fgsm_jax.experiment.record import Record
from fgsm_jax.studies import costs
from fgsm_jax.studies.study import Row, Study
from fgsm_jax.training import records

_SETTLED_BY_DATA = {"data.augment": None, "data.interleave": None}
_DERIVED = dict.fromkeys(name for name, field in FIELDS.items() if field.derive)


class Entry(NamedTuple):
    """One run of a study.

    Attributes:
        workdir: Its workdir, if it has one.
        is_verified: Whether that workdir's plug-ins are known to be the study's.
    """

    row: Row
    config: ConfigDict
    workdir: epath.Path | None
    is_verified: bool = True


def find(study: Study, root: epath.Path) -> list[list[Entry]]:
    """For each row, an entry for each seed."""
    known = collections.defaultdict(list)
    for path in sorted(root.glob(f"*/{record.NAME}")):
        # A damaged record is reported when its own run is started.
        with contextlib.suppress(InputError):
            run = record.read(path.parent)
            known[_key(record.fields(run))].append((path.parent, run))
    configs = [study.configs(row) for row in study.rows]
    row_counts = collections.Counter(_whole_key(each) for row in configs for each in row)

    def locate(row: Row, config: ConfigDict) -> Entry:
        unverified = []
        for path, run in known[_key(identity.as_json(config))]:
            if _has_settings(run, config) and _has_stop_rule(path, run, config):
                comparison = _compare_plugins(run, config)
                if comparison == "same":
                    return Entry(row, config, path)
                unverified += [path] * (comparison == "unverified")
        # Without hashes, runs that differ only in their plug-ins are told apart by name alone.
        if unverified and (len(unverified) > 1 or row_counts[_whole_key(config)] > 1):
            name = compute_name(row, config)
            unverified = [path for path in unverified if path.name == name]
        return Entry(row, config, next(iter(unverified), None), not unverified)

    return [
        [locate(row, config) for config in row_configs]
        for row, row_configs in zip(study.rows, configs, strict=True)
    ]


def choose_new_workdir(entry: Entry, root: epath.Path) -> epath.Path:
    """Returns a path for a run that has none, on which all shards agree."""
    name = compute_name(entry.row, entry.config)
    path, count = root / name, 1
    while _holds_other_run(path, entry.config):
        count += 1
        path = root / f"{name}-{count}"
    return path


def compute_name(row: Row, config: ConfigDict) -> str:
    """A folder name that depends on a run's identity alone."""
    values = identity.of(identity.as_json(resolve(config, architecture={})))
    hashes: dict[str, Any] = {}
    if any(use.is_plugin for use in slots.uses(presets.to_flat(config))):
        # A faulty plug-in fails its own run, and not the plan.
        with contextlib.suppress(InputError):
            data = wiring.load_data(config)
            hashes = fingerprints.hash_plugins(config, costs.trainer_of(config, data))
            hashes["data"] = files.digest(data.train.digest(), data.extra and data.extra.digest())
    if None in hashes.values():
        hashes["row"] = row.label
    words = [values[name] for name in ("model.name", "method.start", "method.attack")]
    readable = identity.folder_name("-".join(words + values["method.losses"]))
    changes = identity.differences(values, _defaults())
    if config.monitor.stop_on_collapse:
        changes["monitor.stop_on_collapse"] = True
    return f"{readable}-seed{config.seed}-{files.digest(changes, hashes)[:10]}"


def _holds_other_run(path: epath.Path, config: ConfigDict) -> bool:
    try:
        run = record.read(path)
    except InputError:
        return False
    return not (_has_settings(run, config) and _has_stop_rule(path, run, config))


@functools.cache
def _defaults() -> dict[str, Any]:
    return identity.of(identity.as_json(resolve(presets.compose())))


def _key(fields: Mapping[str, Any]) -> str:
    """Leaves out what a config and a record can spell differently, which `_has_settings` checks."""
    # The crop's options always count, since a config leaves it to the data whether to crop.
    used = identity.of(fields) | identity.of({**fields, **_SETTLED_BY_DATA})
    common = {name: value for name, value in used.items() if name in FIELDS}
    return files.digest(common | _SETTLED_BY_DATA | _DERIVED)


def _whole_key(config: ConfigDict) -> str:
    return files.digest(identity.of(identity.as_json(config)))


def _has_settings(run: Record, config: ConfigDict) -> bool:
    settled = wiring.settled(config, run["data"]["suited"])
    expected = identity.of(identity.as_json(resolve(settled, run["model"]["architecture"] or {})))
    defaults = identity.plugin_defaults(config)
    actual = identity.of(defaults | record.fields(run))
    names = (*_SETTLED_BY_DATA, *_DERIVED, *defaults)
    return all(actual.get(name) == expected.get(name) for name in names)


def _has_stop_rule(path: epath.Path, run: Record, config: ConfigDict) -> bool:
    """Whether the run ends where `config` would end it, and no other study trains it further."""
    history, stops = records.read(path), config.monitor.stop_on_collapse
    if stops and any(row.get("collapsed") for row in history[:-1]):
        return False
    is_complete = len(history) == config.train.epochs
    return is_complete or run["config"]["monitor"]["stop_on_collapse"] == stops


def _compare_plugins(run: Record, config: ConfigDict) -> fingerprints.Comparison:
    config, outline = wiring.settled(config, run["data"]["suited"]), record.outline(run)
    try:
        if parts.is_plugin(config.data.name) or parts.is_plugin(config.data.extra):
            data = wiring.load_data(config)
            digests = data.train.digest(), data.extra and data.extra.digest()
            if digests != (run["inputs"]["training_data"], run["inputs"].get("extra_data")):
                return "changed"
        if not run["plugins"]:
            return "same"
        if outline.num_examples is None:  # Format 1 did not record it.
            return "unverified"
        if config.model.init_from:
            network = stored.network_of(run)
        else:
            mean, std = (tuple(run["model"][name]) for name in ("mean", "std"))
            network = wiring.build_network_for_outline(config, outline, mean, std)
        trainer = wiring.build_trainer(config, outline, network, bool(config.data.extra))
        hashes = fingerprints.hash_plugins(config, trainer)
    except InputError:
        return "changed"
    return fingerprints.compare_hashes(run["plugins"], hashes)
