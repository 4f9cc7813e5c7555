"""Evaluations as records. Each is written once, under a key made of all that decides it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from fgsm_jax import arrays, console, files, hosts, parts
from fgsm_jax.bridge.state_dicts import INSTALL_TORCH
from fgsm_jax.data.dataset import Split
from fgsm_jax.errors import import_extra
from fgsm_jax.evaluation import cascade, frameworks, ledger, suites, versions
from fgsm_jax.evaluation.attack import External
from fgsm_jax.evaluation.preconditions import VIOLATIONS
from fgsm_jax.evaluation.transfer import Transfer
from fgsm_jax.experiment import fingerprints, results
from fgsm_jax.experiment.held_out import Selection
from fgsm_jax.experiment.stored import Stored
from fgsm_jax.models import readings
from fgsm_jax.models.network import Classifier

_LEAST_LEAD_OVER_CHANCE = 0.02
OFFICIAL, TRANSFER = "official-autoattack", "transfer"


def official_autoattack(classifier: Any, seed: int = 0) -> list[External]:
    """The authors' own AutoAttack as a suite for `evaluate`, run in PyTorch.

    A PyTorch module is attacked as it is, a built-in model as its PyTorch twin, and any other
    function through JAX.
    """
    import_extra("torch", INSTALL_TORCH)
    from fgsm_jax.bridge import official

    attacks = official.attacks(seed)
    return [
        External(name, attack, official.SOURCE, classifier, official.check_problem)
        for name, attack in attacks.items()
    ]


class ModelKey(NamedTuple):
    """A hash of a model. Unless `is_exact`, it covers only the weights and not the code."""

    digest: str
    is_exact: bool
    num_classes: int


def compute_model_key(model: Stored, split: Split, is_random: bool = False) -> ModelKey:
    if model.is_ours:
        classifier = model.classifier
        return ModelKey(*fingerprints.of_classifier(classifier), classifier.network.num_classes)
    sample = frameworks.examples(model.classifier, *split.part(slice(8)))[:2]
    with frameworks.open_model(model.classifier, *sample, is_random=is_random) as opened:
        key = opened.compute_exact_key()
        return ModelKey(key or opened.digest(), key is not None, opened.num_classes)


def count_logits(classifier: Any, split: Split, is_random: bool) -> int:
    if isinstance(classifier, Classifier):
        return classifier.network.num_classes
    sample = frameworks.examples(classifier, *split.part(slice(8)))[:2]
    with frameworks.open_model(classifier, *sample, is_random=is_random) as opened:
        return opened.num_classes


class Assessor:
    """Evaluates one model on one set of images, and keeps the records under `output_directory`."""

    def __init__(
        self,
        model: Stored,
        images: Selection,
        config: ConfigDict,
        output_directory: epath.Path,
        source: Stored | None = None,
        resume: bool = False,
    ) -> None:
        """Identifies the models.

        Args:
            source: Gives the gradients of the suite `transfer`.
            resume: Continue unfinished evaluations also of a model that has no exact key.
        """
        self._model, self._images, self._config = model, images, config
        self._directory, self._source, self._resume = output_directory, source, resume
        self._model_key = compute_model_key(model, images.split, "rand" in config.eval.suites)
        self._source_key = compute_model_key(source, images.split) if source else None
        self._images_digest = images.split.digest()
        arrays.check_label_range(images.split.labels, self._model_key.num_classes)

    def view(self, eps: float, suite_names: Sequence[str]) -> dict[str, Any]:
        """The accuracy under each suite."""
        attacks = {suite: self._attacks(suite) for suite in suite_names}
        for external in attacks.get(OFFICIAL, ()):
            assert isinstance(external, External)
            shape = self._images.split.images.shape[1:]
            external.check_problem(shape, self._model_key.num_classes, self._config.norm)
        # A suite that can refuse the model's gradients runs before any other's long work.
        order = sorted(
            attacks, key=lambda suite: not suites.select_gradient_attacks(attacks[suite])
        )
        records = {suite: self._evaluated(suite, eps) for suite in order}
        reports = {suite: records[suite] for suite in attacks}
        any_report = next(iter(reports.values()), None) or self._evaluated("clean", 0.0)
        classifier, origin = self._model.classifier, self._model.origin
        return {
            "clean_accuracy": any_report["clean_accuracy"],
            "count": any_report["count"],
            "eps": eps,
            "norm": self._config.norm,
            **self._subject(),
            "images_digest": self._images_digest,
            "checkpoint": self._model.label,
            "weights_digest": self._model_key.digest,
            "has_exact_key": self._model_key.is_exact,
            **({"reading": readings.describe(classifier)} if origin.reading else {}),
            "warnings": any_report["warnings"]
            | origin.warnings()
            | dict(self._images.warnings)
            | _at_chance(any_report["clean_accuracy"], self._images.split.labels, self._model),
            "eval": {name: self._config.eval[name] for name in results.FIELDS},
            **results.summarize_reports(reports),
        }

    def _subject(self) -> dict[str, str]:
        return {"data": parts.name_of(self._config.data.name), "images": self._images.label}

    def _attacks(self, suite: str) -> list[suites.Stage]:
        if suite == OFFICIAL:
            return [*official_autoattack(self._model.classifier, self._config.eval.seed)]
        if suite == TRANSFER and self._source:
            return [Transfer(source=self._source.classifier)]
        return suites.stages("fgsm" if suite == "clean" else suite)

    def _key(self, suite: str, eps: float) -> dict[str, Any]:
        settings = suites.settings(self._attacks(suite), eps, self._model_key.num_classes)
        source = self._source_key if suite == TRANSFER else None
        return {
            **({"source": source.digest} if source else {}),
            "weights": self._model_key.digest,
            "images": self._images_digest,
            "eps": eps,
            "norm": self._config.norm,
            "attacks": files.digest(settings),
            "attacks_version": versions.get_versions(settings),
            "seed": self._config.eval.seed,
        }

    def _has_exact_key(self, suite: str) -> bool:
        source = self._source_key if suite == TRANSFER else None
        return self._model_key.is_exact and (source is None or source.is_exact)

    def _find_reusable(self, suite: str, key: dict[str, Any]) -> dict[str, Any] | None:
        fields = self._config.eval
        for record in results.read_records(self._directory, suite):
            is_same = record["measured"] | {"attacks_version": key["attacks_version"]} == key
            is_refused = not VIOLATIONS.isdisjoint(record["warnings"])
            has_images = (self._directory / record["folder"] / "adversarial.npz").exists()
            if (
                is_same
                and versions.is_current(record)
                and (fields.allow_masked_gradients or not is_refused)
                and (has_images or not fields.save_images)
            ):
                return record
        return None

    def _choose_record_path(self, suite: str, key: dict[str, Any], is_exact: bool) -> str:
        """Without an exact key, a finished record may be of other code, and is not replaced."""
        path = first_path = f"{results.EVALUATIONS}/{suite}-{files.digest(key)[:10]}"
        count = 1
        while not is_exact and (self._directory / path / "report.json").exists():
            count += 1
            path = f"{first_path}-{count}"
        return path

    def _evaluated(self, suite: str, eps: float) -> dict[str, Any]:
        fields, key, is_exact = self._config.eval, self._key(suite, eps), self._has_exact_key(suite)
        found = self._find_reusable(suite, key) if is_exact else None
        if hosts.gather(bool(found)).all() and found:
            return found
        relative_path = self._choose_record_path(suite, key, is_exact)
        directory = self._directory / relative_path
        if not (is_exact or self._resume):
            if hosts.is_first() and ledger.delete_progress(directory):
                console.say(f"Without --resume, the unfinished {suite} evaluation starts again.")
            hosts.wait_for_all()
        try:
            report = cascade.evaluate(
                self._model.classifier,
                *self._images.split,
                eps=eps,
                norm=self._config.norm,
                suite=self._attacks(suite),
                seed=fields.seed,
                batch_size=fields.batch_size,
                progress_dir=directory,
                allow_masked_gradients=fields.allow_masked_gradients,
            )
        except KeyboardInterrupt:
            if not is_exact:
                console.say(
                    "This model's code cannot be compared between runs. If you leave it "
                    "unchanged, add --resume to keep this evaluation's progress."
                )
            raise
        content = {**report.to_dict(), "measured": key}
        content["subject"] = {"suite": suite, **self._subject()}
        hosts.wait_for_all()
        if hosts.is_first():
            if fields.save_images:
                report.save_images(directory)
            files.write_json(directory / "report.json", content)
            ledger.delete_progress(directory)
        hosts.wait_for_all()
        return {**files.as_read(content), "folder": relative_path}


def _at_chance(accuracy: float, labels: np.ndarray, model: Stored) -> dict[str, str]:
    """A model that always gives one class is wholly robust on it, which can pass for skill."""
    chance = np.bincount(labels).max() / len(labels)
    if chance == 1 or accuracy > chance + _LEAST_LEAD_OVER_CHANCE:
        return {}
    figures = (
        f"its clean accuracy is {accuracy:.1%}, and always guessing one class gives {chance:.1%}"
    )
    if model.record is None:
        return {
            "at_chance": f"This model is at chance on these images: {figures}. Check the data set, "
            "the order of its classes and the model's normalisation."
        }
    return {
        "at_chance": f"This model has learned nothing: {figures}. Train for longer, or lower the "
        "learning rate, eps or the weight of a penalty."
    }
