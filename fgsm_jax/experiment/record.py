"""config.json: what a run is, and whether a config describes the same run."""

import importlib.metadata
import os
import platform
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from fgsm_jax import devices, files, parts
from fgsm_jax.config import identity, loading, presets, slots
from fgsm_jax.data import cifar, sources
from fgsm_jax.data.dataset import Dataset, Outline
from fgsm_jax.errors import InputError
from fgsm_jax.experiment import fingerprints, held_out
from fgsm_jax.models import description
from fgsm_jax.models.network import Classifier, Network
from fgsm_jax.training.trainer import Trainer
from fgsm_jax.version import __version__

Record = Mapping[str, Any]

NAME = "config.json"
BY_CONTENT = {"data.name", "data.extra", "model.init_from"}
_LIBRARIES = ("jax", "flax", "optax", "orbax-checkpoint")


def make(
    config: ConfigDict,
    data: Dataset,
    trainer: Trainer,
    initial: Classifier | None,
    pretraining: Mapping[str, Any] | None,
) -> dict[str, Any]:
    """The record of a run whose config has been settled for its data."""
    hashes, network = fingerprints.hash_plugins(config, trainer), trainer.network
    inputs = hash_inputs(data, initial)
    is_seen = initial is not None and held_out.may_have_seen(initial, data)
    return {
        "format_version": files.FORMAT_VERSION,
        "config": presets.from_flat(identity.as_json(config)).to_dict(),
        "inputs": inputs,
        "pretraining": pretraining,
        "data": {
            "location": _location(config),
            "training_images": len(data.train.labels),
            "class_names": list(data.class_names),
            "test_data": data.test.digest(),
            "suited": dict(data.suited),
            "held_out": None if is_seen else inputs["validation_data"],
            "source_split": data.source_split,
            "earlier": initial.origin.trainings if initial else (),
        },
        "plugins": {fingerprints.get_tracer(): hashes} if hashes else {},
        "given_as_objects": _given_as_objects(config),
        "model_plugin": _model_plugin(config, network),
        "plugin_defaults": identity.plugin_defaults(config),
        "model": description.describe(network),
        "devices": devices.describe(),
        "versions": {
            "fgsm_jax": __version__,
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in _LIBRARIES},
        },
    }


def hash_inputs(data: Dataset, initial: Classifier | None) -> dict[str, str | None]:
    return {
        "training_data": data.train.digest(),
        "validation_data": data.validation.digest() if data.validation else None,
        "extra_data": data.extra.digest() if data.extra else None,
        "initial_weights": description.digest(initial) if initial else None,
    }


def diff_inputs(stored: Record, inputs: Mapping[str, str | None]) -> list[str]:
    """Returns the names of the `inputs` that differ from a stored run's."""
    differences = identity.differences(inputs, stored["inputs"])
    if stored["format_version"] == 1 and not stored["model"]["architecture"]:
        differences.pop("initial_weights", None)  # That hash covered the plug-in's source text.
    return list(differences)


def get_class_order(record: Record) -> Sequence[str] | None:
    """Returns the order of a run's class directories, as `layouts.find` takes it."""
    name = record["config"]["data"]["name"]
    if record["format_version"] == 1 and sources.is_path(name) and not name.endswith(".npz"):
        return ()
    return record["data"].get("class_names") or None


def read(workdir: epath.Path) -> Record:
    """A workdir's record, in the current format."""
    if not (workdir / NAME).exists():
        raise InputError(
            f"{workdir} is not a workdir or an export: it has no config.json or model.json."
        )
    record = files.read_versioned(workdir / NAME)
    if not {"config", "inputs", "plugins", "model"} <= record.keys():
        raise InputError(f"{workdir / NAME} is damaged, or is not the record of a run.")
    return _from_format_1(record) if record["format_version"] == 1 else record


def get_version(record: Record) -> str:
    """Returns the release that began a run. Release 0.2.0, of format 2, called itself 0.1.0."""
    version = record["versions"]["fgsm_jax"]
    return "0.2.0" if (version, record["format_version"]) == ("0.1.0", 2) else version


def resumed(stored: Record, new: Record) -> Record:
    """The record of a run that goes on. It keeps the hashes, devices and versions of its start."""
    versions = {**stored["versions"], "fgsm_jax": get_version(stored)}
    kept = {"devices": stored["devices"], "versions": versions}
    return {**new, **kept, "plugins": {**stored["plugins"], **new["plugins"]}}


def fields(record: Record) -> dict[str, Any]:
    return presets.to_flat(record["config"])


def outline(record: Record) -> Outline:
    model = record["model"]
    count = record["data"]["training_images"]
    return Outline(tuple(model["image_shape"]), model["num_classes"], count)


def compare_plugins(stored: Record, new: Record) -> fingerprints.Comparison:
    return fingerprints.compare_hashes(stored["plugins"], _get_hashes(new))


def _get_hashes(record: Record) -> fingerprints.Hashes:
    return record["plugins"].get(fingerprints.get_tracer(), {})


def changes(stored: Record, new: Record) -> list[str]:
    """How a new run is known to differ from a stored one, in words."""
    comparison = compare_plugins(stored, new)
    before, now = (identity.of(fields(each)) for each in (stored, new))
    # An option that the stored run did not record had its default then.
    before, now = new["plugin_defaults"] | before, stored.get("plugin_defaults", {}) | now
    if comparison != "unverified":
        before, now = map(identity.without_plugin_names, (before, now))
    if comparison == "same":
        before, now = map(identity.drop_plugin_options, (before, now))
    # The data and the initial weights are known by their content, so they may move.
    differences = identity.differences(now, before).keys() - BY_CONTENT
    if bool(before["data.extra"]) != bool(now["data.extra"]):
        differences.add("data.extra")
    if differences:
        return [
            f"{name} is {identity.show(name, fields(stored).get(name, before.get(name)))} there "
            f"and {identity.show(name, fields(new).get(name))} here"
            for name in sorted(differences)
        ]
    # The step's trace holds the data's normalisation, so a change of data is named first.
    if inputs := diff_inputs(stored, new["inputs"]):
        return [f"its {name.replace('_', ' ')} differ" for name in inputs]
    if comparison == "changed":
        changed = identity.differences(_get_hashes(new), _get_hashes(stored))
        # A recorded name, such as a lambda's, need not be importable.
        step_slots = [slot for slot in fingerprints.STEP_SLOTS if ":" in str(fields(new).get(slot))]
        # A changed model also changes the step's trace.
        names = [*changed.keys() - {fingerprints.STEP}] or step_slots
        return [f"what the plug-in in {' or '.join(names)} computes has changed"]
    return []


def _given_as_objects(config: ConfigDict) -> list[str]:
    """The fields whose recorded names would not bring back what the run was given."""
    found = ["data.name"] * (config.data.name == "arrays")
    for use in slots.uses(presets.to_flat(config)):
        if not isinstance(use.value, str):
            module, _, name = parts.name_of(use.value).partition(":")
            if (
                module == "__main__"
                or getattr(sys.modules.get(module), name, None) is not use.value
            ):
                found.append(use.label)
    return found


def _model_plugin(config: ConfigDict, network: Network) -> dict[str, Any] | None:
    """The `model` fields that build a plug-in network, which a fine-tuned run inherits."""
    if network.architecture:
        return None
    if config.model.init_from:
        return model_plugin(read(files.absolute(config.model.init_from)))
    return {name: x for name, x in identity.as_json(config).items() if name.startswith("model.")}


def model_plugin(record: Record) -> dict[str, Any]:
    return record.get("model_plugin") or fields(record)


def _location(config: ConfigDict) -> dict[str, str]:
    """The data's paths, in a form that leads to them from any folder."""
    name, folder = config.data.name, config.data.dir
    paths = {"data.dir": folder} if folder else {}
    if config.data.extra and not parts.is_plugin(config.data.extra):
        paths["data.extra"] = config.data.extra
    if config.model.init_from and not files.is_remote(config.model.init_from):
        paths["model.init_from"] = config.model.init_from
    if not parts.is_plugin(name) and sources.is_path(name):
        paths["data.name"] = name
    return {field: os.fspath(files.absolute(path)) for field, path in paths.items()}


def _from_format_1(record: Record) -> Record:
    """It hashed plug-ins by their source, and cut and augmented any data in one way."""
    config = loading.from_format_1(record["config"])
    hashes = {field: value for field, value in record["plugins"].items() if field != "data.name"}
    if config["model"]["init_from"] and not record["model"]["architecture"]:
        hashes["model.init_from"] = record["inputs"]["initial_weights"]
    release = cifar.RELEASES.get(config["data"]["name"])
    data = {
        "class_names": release.class_names if release else (),
        "location": {},
        "training_images": config["data"]["train_size"],
        "test_data": None,
        "suited": {"augment": config["data"]["name"] != "digits", "interleave": False},
        "held_out": record["inputs"]["validation_data"],
    }
    return {
        **record,
        "config": config,
        "data": data,
        "plugins": {"source": hashes} if hashes else {},
    }
