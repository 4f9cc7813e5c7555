"""Models at rest: in a workdir, an export or a PyTorch checkpoint."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from etils import epath

from fgsm_jax import arrays, console, devices, files, kinds, parts
from fgsm_jax.bridge import cards, exports, imports
from fgsm_jax.config import presets, slots
from fgsm_jax.data import sources
from fgsm_jax.errors import InputError, RunError, blaming, unknown
from fgsm_jax.evaluation import frameworks
from fgsm_jax.experiment import card_facts, fingerprints, record, results, workdir
from fgsm_jax.experiment.record import Record
from fgsm_jax.experiment.results import Results
from fgsm_jax.models import description, plugins, readings, verification
from fgsm_jax.models.network import Classifier, Network
from fgsm_jax.models.origin import Origin
from fgsm_jax.training import checkpoints, collapse
from fgsm_jax.training.checkpoints import Progress


@dataclasses.dataclass(frozen=True)
class Stored:
    """A classifier and where it came from.

    Attributes:
        classifier: Ours, or for an evaluation any model that a user's own code made.
        label: Which weights these are, in words.
        settings: Config fields that suit it, by dotted name: its eps, data and evaluation.
        directory: Its workdir or export, if it has one here.
        record: The config.json of its run, if it is in a workdir.
        reported: The results.json there.
        card_facts: Gives what its model card would say.
        any_size: Whether the size of its images is unknown, and so is that of the data.
    """

    classifier: Any
    label: str
    progress: Progress = dataclasses.field(default_factory=Progress)
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    directory: epath.Path | None = None
    record: Record | None = None
    reported: Results | None = None
    card_facts: Callable[[], cards.Facts] = dict
    any_size: bool = False

    @property
    def is_ours(self) -> bool:
        return isinstance(self.classifier, Classifier)

    @property
    def origin(self) -> Origin:
        return self.classifier.origin if self.is_ours else Origin()


def load(path: files.PathLike, *, checkpoint: str | None = None, model: Any = None) -> Classifier:
    """Opens a workdir or an export, on any number of devices.

    Args:
        path: The folder, or `hf://OWNER/REPO` for an export or one of timm's ImageNet ResNets on
            the Hugging Face Hub.
        checkpoint: In a workdir, `"last"` or the monitor's `"best"`. By default, the one that
            its results.json describes.
        model: The run's model plug-in, if it cannot be imported by name.

    Returns:
        A function from images `[batch, height, width, channels]` in [0, 1] to logits.
    """
    devices.prepare()
    return open_named(path, checkpoint, model).classifier


def export(
    source: files.PathLike | Classifier, folder: files.PathLike, *, checkpoint: str | None = None
) -> epath.Path:
    """Writes a classifier, or a workdir's, as a folder that plain PyTorch can load."""
    if isinstance(source, Classifier):
        _refuse_workdir_arguments("A Classifier", checkpoint, None)
        return export_stored(Stored(source, "a classifier"), files.absolute(folder))
    return export_stored(open_named(source, checkpoint), files.absolute(folder))


def export_stored(model: Stored, folder: epath.Path) -> epath.Path:
    # An export gets passed around, so it names no local paths or plug-ins.
    settings = {
        name: value
        for name, value in model.settings.items()
        if (name in exports.PUBLIC_SETTINGS and value not in (None, "bicubic"))
        or (name == "data.name" and value in sources.NAMES)
    }
    exports.write(model.classifier, folder, settings, model.card_facts())
    announce_origin(model.classifier, "Exported")
    return folder


def announce_origin(classifier: Classifier, action: str) -> None:
    """Says what a user of these weights should know, where no report will."""
    if classifier.origin.reading:
        console.say(f"{action} an imported checkpoint, read as: {readings.describe(classifier)}")
    for message in classifier.origin.warnings().values():
        console.say(f"Warning: {message}")


def import_checkpoint(
    path: files.PathLike,
    *,
    normalization: str | Sequence[Sequence[float]] | None = None,
    shortcut: str | None = None,
    image_size: int = 32,
    weights: str | None = None,
    images: Any = None,
    accept_misfit: bool = False,
    **model_fields: Any,
) -> Classifier:
    """Reads a PyTorch PreActResNet, ResNet or WideResNet, and runs none of the file's code.

    The keys of a state dict do not show its whole forward pass. What you do not state is found
    from the batch-norm statistics when `evaluate` first scores images, or now if you give some.
    What you do state is checked against them.

    Args:
        path: A `torch.save` or safetensors file. Width, depth and classes are read from it.
        normalization: What the network was trained with, if the file does not hold it:
            `"cifar10"`, `"cifar100"`, `"imagenet"`, `"mnist"`, `"per-image"`, `"none"`, or
            `(mean, std)`.
        shortcut: Whether a pre-activation block's shortcut reads its `"raw"` or `"activated"`
            input. Both are common in PreActResNets, and their keys are the same.
        image_size: The side of the images that it takes.
        weights: Which set of weights to read, if the file holds several.
        images: About a hundred images like those that it was trained on.
        accept_misfit: Keep the stated reading even if it does not fit `images`.
        **model_fields: Any of `activation`, `softplus_alpha`, `first_stride`,
            `unstrided_stage`, `stem_pool` and `padding`.
    """
    devices.prepare()
    file = files.absolute(path)
    if not file.is_file():
        raise InputError(f"There is no file {file}.")
    stated = {"normalization": normalization} if normalization is not None else {}
    for name, value in (model_fields | ({"shortcut": shortcut} if shortcut else {})).items():
        if name not in (*readings.MODEL_FIELDS, "shortcut"):
            raise unknown("choice for an import", name, readings.MODEL_FIELDS)
        stated[name] = presets.checked(f"model.{name}", value)
    if exports.holds_export(file.parent) and file.name == exports.WEIGHTS:
        if stated or weights:
            raise InputError(f"{file} is part of an export, whose model.json describes the model.")
        return load(file.parent)
    sample = None if images is None else arrays.checked_images(images)
    shape = (kinds.whole(5, 4096)(image_size, "image_size"),) * 2
    classifier = imports.read(file, shape if sample is None else sample.shape[1:3], weights, stated)
    if sample is None:
        announce_origin(classifier, "Opened")
        return classifier
    return verification.verified(classifier, sample, accept_misfit=accept_misfit)


def open_code(name: str) -> Stored:
    """The model that `module:name` is, or that it returns when called with no arguments."""
    found = parts.find(name)
    is_needed = (
        each.default is each.empty
        for each in parts.parameters(found).values()
        if each.name != "self" and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    )
    if not (frameworks.is_module(found) or isinstance(found, Classifier) or any(is_needed)):
        with blaming(f"Calling {name}"):
            found = found()
    if not callable(found):
        raise InputError(f"{name} must return a model, and returned {found!r:.100}.")
    return Stored(found, name)


def is_on_hub(name: files.PathLike) -> bool:
    return os.fspath(name).startswith("hf://")


def open_named(name: files.PathLike, checkpoint: str | None = None, model: Any = None) -> Stored:
    if not is_on_hub(name):
        return open_folder(files.absolute(name), checkpoint, model)
    from fgsm_jax.bridge import hub  # Its client is slow to import.

    _refuse_workdir_arguments(os.fspath(name), checkpoint, model)
    return _of_export(hub.read(os.fspath(name)), os.fspath(name))


def is_code(name: files.PathLike) -> bool:
    """Whether `name` is a `MODULE:FUNCTION`, and no path."""
    return parts.is_plugin(os.fspath(name)) and not os.path.exists(name)


def open_transfer_source(name: files.PathLike) -> Stored:
    """Opens a workdir, an export, a Hub model, a checkpoint file or `MODULE:FUNCTION`."""
    if os.path.isfile(name):
        return Stored(import_checkpoint(name), os.fspath(name))
    return open_code(os.fspath(name)) if is_code(name) else open_named(name)


def _refuse_workdir_arguments(subject: str, checkpoint: str | None, model: Any) -> None:
    if checkpoint is not None or model is not None:
        argument = "model" if checkpoint is None else f"checkpoint={checkpoint!r} (eval.checkpoint)"
        raise InputError(f"{argument} applies to a workdir. {subject} holds one fixed model.")


def _of_export(found: exports.Export, label: str) -> Stored:
    return Stored(found.classifier, label, settings=found.settings, card_facts=lambda: found.facts)


def open_folder(path: epath.Path, checkpoint: str | None = None, model: Any = None) -> Stored:
    if checkpoint not in (None, "last", "best"):
        raise InputError(f"checkpoint is 'last' or 'best', not {checkpoint!r}.")
    if path.is_file():
        raise InputError(f"{path} is a file. Give its folder, or use fgsm_jax.import_checkpoint.")
    if exports.holds_export(path) and not workdir.has_checkpoints(path):
        _refuse_workdir_arguments(f"The export {path}", checkpoint, model)
        exported = _of_export(exports.read(path), f"the export {path.parent.name}/{path.name}")
        return dataclasses.replace(exported, directory=path)
    run, reported = record.read(path), results.read(path)
    fields = record.fields(run)
    fields |= {name: at for name, at in run["data"]["location"].items() if os.path.exists(at)}
    if reported:
        fields |= {f"eval.{name}": value for name, value in reported["eval"].items()}
    fields["eval.checkpoint"] = which = checkpoint or fields["eval.checkpoint"]
    network = network_of(run, model)
    try:
        found = read_checkpoint(path, network, which)
    except RunError as error:
        console.say(f"Warning: {error} Trying the one before.")
        found = read_checkpoint(path, network, which, age=1)
    if (done := len(found.progress.history)) < fields["train.epochs"]:
        console.say(f"Warning: {path} has trained {done} of its {fields['train.epochs']} epochs.")
    settings = {
        name: fields[name] for name in fields if name.startswith(("norm", "eps", "data.", "eval."))
    }
    facts = functools.partial(card_facts.gather, path, found.classifier, found.label)
    return dataclasses.replace(found, settings=settings, reported=reported, card_facts=facts)


def read_checkpoint(path: epath.Path, network: Network, which: str, age: int = 0) -> Stored:
    """The `last` or `best` weights in a workdir's newest checkpoint, or `age` before it."""
    folder, run = path / "checkpoints", record.read(path)
    steps = checkpoints.saved_steps(folder)
    if len(steps) <= age:
        raise InputError(f"{path} holds no usable checkpoint.")
    step = steps[-1 - age]
    progress = checkpoints.read_progress(folder, step)
    epoch = collapse.best_epoch(progress.history) if which == "best" else len(progress.history)
    if epoch is None:
        raise InputError(f"{path} has no best checkpoint, since its monitor has not run.")
    averaged = run["config"]["train"]["average_window"] > 0
    part = "best" if which == "best" else "state/average" if averaged else "state/variables"
    variables = checkpoints.read_variables(folder, step, network.shapes, part)
    label = f"the {which} checkpoint, of epoch {epoch}{' (averaged weights)' * averaged}"
    splits = *run["data"].get("earlier", ()), run["data"].get("source_split")
    origin = Origin(
        collapse_epoch=collapse.onset(progress.history[:epoch]),
        data_set=run["data"]["test_data"],
        held_out=run["data"]["held_out"],
        earlier=tuple(tuple(split) for split in splits if split),
        class_names=tuple(run["data"].get("class_names", ())),
    )
    classifier = Classifier(network, jax.device_put(variables), origin)
    return Stored(classifier, label, progress, directory=path, record=run)


def network_of(run: Record, model: Any = None) -> Network:
    described, fields = run["model"], record.model_plugin(run)
    name = fields["model.name"]
    if described["architecture"] is not None:
        if model is not None:
            raise InputError("model applies to a run with a model plug-in, and this one has none.")
        return description.rebuild(described)

    def built(plugin: Any) -> Any:
        use = slots.Use("model.name", None, plugin)
        options = {
            name: option.kind(fields[field], field)
            for name, (field, option) in use.options().items()
            if field in fields
        }
        return plugins.module(parts.bind(use.part, options), described["num_classes"])

    if model is not None:
        return description.rebuild(described, built(model))
    advice = "pass it as load(path, model=...)"
    try:
        module = built(name)
    except InputError as error:
        raise InputError(f"{error} To open this run, {advice}.") from error
    network = description.rebuild(described, module)
    stored_hashes = {
        tracer: {"model": hashes.get("model.init_from", hashes.get("model.name"))}
        for tracer, hashes in run["plugins"].items()
    }
    comparison = fingerprints.compare_hashes(
        stored_hashes, {"model": fingerprints.of_model(network)}
    )
    if comparison == "changed":
        raise InputError(
            f"The model plug-in {name} has changed since this run. If it computes the same, "
            f"{advice}."
        )
    if comparison == "unverified":
        console.say(
            f"Warning: the model plug-in {name} cannot be compared with the one that this run "
            "trained, so results describe its present code with the stored weights."
        )
    return network
