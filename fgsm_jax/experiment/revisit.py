"""Evaluating a stored model again, on its own data or on data that the user names."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from fgsm_jax import devices, files, hosts, parts, threat
from fgsm_jax.bridge import exports
from fgsm_jax.config import identity, presets
from fgsm_jax.config.fields import FIELDS
from fgsm_jax.config.resolve import resolve
from fgsm_jax.data import dataset, sources
from fgsm_jax.data.dataset import Dataset
from fgsm_jax.errors import InputError
from fgsm_jax.evaluation import surface
from fgsm_jax.experiment import assessment, held_out, record, results, stored, wiring
from fgsm_jax.experiment.held_out import Selection
from fgsm_jax.experiment.stored import Stored
from fgsm_jax.models import description, verification
from fgsm_jax.models.readings import Scaling

FIELDS_OF_EVALUATION = (
    *("norm", "eps", "data.name", "data.dir", *exports.PREPROCESSING),
    *(name for name in FIELDS if name.startswith("eval.") and name != "eval.checkpoint"),
)
SURFACE = "loss_surface.png"
_PLOT = "accuracy_against_eps.png"
_MOST_IMAGES_MEASURED = 100_000
_SOURCE_FIELDS = {"data.name", *exports.PREPROCESSING}


def evaluate_stored(
    model: Stored,
    overrides: Mapping[str, Any],
    out: epath.Path,
    *,
    radii: Sequence[float] = (),
    official: bool = False,
    accept_misfit: bool = False,
    source: Stored | None = None,
    draw_surface: bool = False,
    resume: bool = False,
) -> Iterator[dict[str, Any]]:
    """The results at each radius as they arrive. Their records are kept in `out`.

    Args:
        source: Adds a transfer attack from this model.
        draw_surface: Also writes a picture of the loss, at the first radius.
        resume: Continue unfinished evaluations also of a model that has no exact key.
    """
    check_overrides(model, overrides)
    if model.directory and not model.record and out.is_relative_to(model.directory):
        raise InputError(
            f"{out} is inside the export, and evaluation records name local paths. Choose an "
            "output directory (--out) outside it."
        )
    own_norm = model.settings.get("norm", "linf")
    if threat.parse_norm(overrides.get("norm", own_norm)) != own_norm and not radii:
        raise InputError("An eps has no meaning under another norm. Give one, such as --eps=0.5.")
    first = {"eps": radii[0]} if radii else {}
    model, config, images = prepare(model, {**overrides, **first}, accept_misfit)
    assessor = assessment.Assessor(model, images, config, out, source, resume)
    if draw_surface:
        ball = {"eps": config.eps, "norm": config.norm}
        sample = images.split.part(slice(surface.MOST_IMAGES))
        measured = surface.loss_surface(model.classifier, *sample, **ball)
        if hosts.is_first():
            measured.figure().write(out / SURFACE)
    suites = [
        *config.eval.suites,
        *[assessment.TRANSFER] * bool(source),
        *[assessment.OFFICIAL] * official,
    ]
    for eps in [threat.parse_radius(each, "eps", config.norm) for each in radii or [config.eps]]:
        view = assessor.view(eps, suites)
        if out == model.directory and hosts.is_first():
            results.update(out, view)
        yield view


def check_overrides(model: Stored, overrides: Mapping[str, Any]) -> None:
    """Refuses the fields that an evaluation of `model` would ignore."""
    usable = {*FIELDS_OF_EVALUATION, *["eval.checkpoint"] * bool(model.record)}
    if {**model.settings, **overrides}.get("eval.split") == "validation":
        usable |= {"data.validation_size", "data.interleave"}
    for name in overrides:
        # A field that no config has is either an option of a data plug-in, or refused later.
        is_option = name.startswith("data.") and name not in FIELDS
        if not (name in usable or is_option or (name.startswith("eval.") and name not in FIELDS)):
            raise InputError(f"{name} does not apply to this evaluation.")


def get_default_output(model: Stored, name: files.PathLike) -> epath.Path:
    """Returns a workdir itself, and for any other model a directory under runs/."""
    if model.record and model.directory:
        return model.directory
    text = os.fspath(name)
    if stored.is_code(name) and not model.is_ours:
        return files.absolute(f"runs/evaluate-{text.replace(':', '.')}")
    stem = files.absolute(identity.folder_name(text) if stored.is_on_hub(name) else name).stem
    return files.absolute(f"runs/evaluate-{stem}-{description.digest(model.classifier)[:8]}")


def evaluate_run(
    path: files.PathLike,
    changes: Mapping[str, Any] | None = None,
    *,
    out: files.PathLike | None = None,
    official: bool = False,
    transfer_from: files.PathLike | None = None,
    loss_surface: bool = False,
    accept_misfit: bool = False,
    resume: bool = False,
) -> dict[str, Any]:
    """What the `evaluate` command does: attacks a stored model, and keeps the result.

    Args:
        path: A workdir, an export, `hf://OWNER/REPO` or `MODULE:FUNCTION`. Its run, if it has one,
            decides the data, the threat and the suites.
        changes: Other values of `norm`, `eps`, `data.*` and `eval.*` fields, by dotted name.
        out: Where the records go. By default, a workdir itself or a directory under runs/.
        official: Run the official AutoAttack, in place of the run's own suites.
        transfer_from: A model to run a transfer attack from, in place of the run's own suites.
        loss_surface: Also write loss_surface.png.
        accept_misfit: As in `evaluate`.
        resume: Continue an unfinished evaluation of a model whose code cannot be compared.

    Returns:
        The accuracies and reports, laid out as in results.json.
    """
    devices.prepare()
    fields = dict(changes or {})
    if official or transfer_from:
        fields.setdefault("eval.suites", ())
    if stored.is_code(path):
        model = stored.open_code(os.fspath(path))
    else:
        model = stored.open_named(path, fields.get("eval.checkpoint"))
    radii = [fields.pop("eps")] if "eps" in fields else []
    views = evaluate_stored(
        model,
        fields,
        files.absolute(out) if out else get_default_output(model, path),
        radii=radii,
        official=official,
        accept_misfit=accept_misfit,
        source=stored.open_transfer_source(transfer_from) if transfer_from else None,
        draw_surface=loss_surface,
        resume=resume,
    )
    return next(views)


def prepare(
    model: Stored, overrides: Mapping[str, Any], accept_misfit: bool
) -> tuple[Stored, ConfigDict, Selection]:
    """The verified model, the config of its evaluation, and the images to score."""
    fields = {**model.settings, **overrides}
    if fields.get("data.name", "arrays") == "arrays":
        raise InputError("Name the model's data set, as in --config.data.name=cifar10.")
    if fields.get("eval.split") == "validation" and not model.origin.held_out:
        raise InputError(
            "This model's training is not known to have held out any validation images, so they "
            "may be images that it was trained on. Use eval.split=test."
        )
    # Options belong to the parts of training, which an evaluation does not need.
    for name in ("data.augment", "data.extra"):
        fields.pop(name, None)
    # The model's own preprocessing does not apply to arrays, which are used as they are.
    data_name = presets.checked("data.name", fields["data.name"])
    if parts.is_plugin(data_name) or not sources.is_resizable(data_name):
        fields = {
            k: v for k, v in fields.items() if k in overrides or k not in exports.PREPROCESSING
        }
    base = presets.override(presets.compose(), {k: v for k, v in fields.items() if k in FIELDS})
    options = {k: v for k, v in fields.items() if k in overrides or presets.has_field(base, k)}
    config = resolve(presets.override(base, options))
    whole = _load(model, config, is_named=bool(overrides.keys() - (FIELDS.keys() - _SOURCE_FIELDS)))
    held = config.data.validation_size if config.eval.split == "validation" else 0
    data = dataset.subset(whole, None, held, config.data.interleave) if held else whole

    classifier = model.classifier
    if model.any_size:
        shape = (*data.test.images.shape[1:3], classifier.network.image_shape[2])
        network = dataclasses.replace(classifier.network, image_shape=shape)
        classifier = dataclasses.replace(classifier, network=network)
    if model.is_ours:
        held_out.check_fit(classifier, data)
    held_out.check_unseen(model.origin.held_out, config, data)
    if data.class_names:
        is_random = "rand" in config.eval.suites
        logit_count = assessment.count_logits(classifier, data.test, is_random)
        logit_names = model.origin.class_names
        is_in_string_order = model.record and record.get_class_order(model.record) == ()
        if is_in_string_order and data.num_classes == logit_count:
            logit_names = tuple(sorted(data.class_names))
        data = held_out.map_labels(data, logit_names, logit_count)
    if model.origin.reading:
        sample = data.train.images[:_MOST_IMAGES_MEASURED]
        scaling = Scaling(*dataset.measure_normalization(sample)) if len(sample) else None
        classifier = verification.verified(
            classifier,
            *held_out.whole_split(config, data),
            accept_misfit,
            scaling,
        )
    model = dataclasses.replace(model, classifier=classifier, settings=fields)
    return model, config, held_out.select(config, data)


def write(outcomes: list[dict[str, Any]], folder: epath.Path) -> list[str]:
    """Writes a view of the results at one eps or several, and returns the names of its files."""
    (folder / _PLOT).unlink(missing_ok=True)
    files.write_json(folder / "evaluation.json", outcomes)
    if len(outcomes) == 1:
        return ["evaluation.json"]
    from fgsm_jax.evaluation import pictures  # Matplotlib is slow to import.

    first = outcomes[0]
    curves = {
        suite: {0: first["clean_accuracy"]}
        | {outcome["eps"]: outcome["robust_accuracy"][suite] for outcome in outcomes}
        for suite in first["robust_accuracy"]
    }
    pictures.accuracy_against_eps(curves, first["count"], first["norm"]).write(folder / _PLOT)
    return ["evaluation.json", _PLOT]


def _load(model: Stored, config: ConfigDict, is_named: bool) -> Dataset:
    is_own_data = bool(model.record) and not is_named
    # In the run's own order, the hashes of its data stay comparable.
    class_order = (
        record.get_class_order(model.record) if model.record else model.origin.class_names or None
    )
    needs_train = is_own_data or config.eval.split == "validation"
    whole = wiring.load_whole(config, None, class_order, needs_train)
    if model.record and is_own_data:
        own = model.record["config"]["data"]
        cut = dataset.subset(whole, own["train_size"], own["validation_size"], own["interleave"])
        held_out.check_own_data(model.record, model.reported, cut, config.data.name)
    return whole
