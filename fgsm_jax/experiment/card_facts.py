"""What a model card says of a run. A card gets passed around, so it names no paths or plug-ins."""

import math
from collections.abc import Mapping
from typing import Any

from etils import epath

from fgsm_jax.config import identity, presets, slots
from fgsm_jax.config.fields import FIELDS
from fgsm_jax.data import sources
from fgsm_jax.experiment import fingerprints, record, results
from fgsm_jax.models.network import Classifier

_HIDDEN = "..."
_MEASURES = ("count", "norm", "eps", "clean_accuracy", "robust_accuracy")


def gather(workdir: epath.Path, classifier: Classifier, checkpoint: str) -> dict[str, Any]:
    run, reported = record.read(workdir), results.read(workdir) or {}
    pretraining = results.get_pretraining(run, reported)
    return {
        "checkpoint": checkpoint,
        "command": ["python -m fgsm_jax.main --config=fgsm", *_flags(run, reported)],
        "version": record.get_version(run),
        "training_pflop": reported.get("training_pflop"),
        **({"pretraining": pretraining} if pretraining else {}),
        "evaluations": _evaluations(workdir, fingerprints.of_classifier(classifier)[0]),
    }


def get_total_compute(facts: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the known PFLOP behind the weights of a card, and whether that is all of it."""
    # The cards of release 0.2.0 show fine-tuning only in their command.
    is_fine_tuned = any("model.init_from" in word for word in facts.get("command", ()))
    is_complete = facts.get("pretraining", {}).get("is_complete", not is_fine_tuned)
    pflop = facts.get("training_pflop")
    return {"pflop": pflop or 0.0, "is_complete": is_complete and pflop is not None}


def _flags(run: record.Record, reported: results.Results) -> list[str]:
    """The fields that the default config needs to become the run's."""
    fields, defaults = record.fields(run), identity.as_json(presets.compose())
    # A derived field is None by default, so it is always stated: its rule can change.
    usual = defaults | {f"data.{name}": value for name, value in run["data"]["suited"].items()}
    usual |= {"eps": None} if fields.get("norm", "linf") != "linf" else {}
    values = identity.of(fields)
    if reported.get("epochs", math.inf) < fields["train.epochs"]:
        values["monitor.stop_on_collapse"] = True
    return [
        f"--config.{name}={_shown(name, value)}"
        for name, value in values.items()
        if name in FIELDS and value != usual[name]
    ]


def _shown(name: str, value: Any) -> str:
    if isinstance(value, list):
        return ",".join(_shown(name, each) for each in value)
    public = sources.NAMES if name == "data.name" else slots.BUILT_IN.get(name, ())
    may_be_private = name in record.BY_CONTENT or ":" in str(value)
    return _HIDDEN if may_be_private and value not in public else identity.show(name, value)


def _evaluations(workdir: epath.Path, weights: str) -> list[dict[str, Any]]:
    """Of these weights alone. Where a suite was run again, its lowest result stands."""
    reports = [
        each for each in results.read_records(workdir) if each["measured"]["weights"] == weights
    ]
    lowest = {}
    for each in sorted(reports, key=lambda each: -each["robust_accuracy"]):
        subject, images = each["subject"], each["measured"]["images"]
        data = subject["data"] if subject["data"] in sources.NAMES else f"data set {images[:6]}"
        lowest[subject["suite"], images, each["norm"], each["eps"]] = {
            **subject,
            "data": data,
            **{name: each[name] for name in _MEASURES},
            "warnings": [text for name, text in each["warnings"].items() if name != "collapsed"],
        }
    return list(lowest.values())
