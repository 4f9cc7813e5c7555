"""What runs came to, and which of them may share a line of a table."""

import contextlib
import dataclasses
import os
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from fgsm_jax import files
from fgsm_jax.config import identity, presets
from fgsm_jax.errors import InputError, RunError
from fgsm_jax.experiment import record, results
from fgsm_jax.studies import catalogue, input_check
from fgsm_jax.studies.study import Row, Study, published_figures
from fgsm_jax.training import checkpoints, collapse, records


@dataclasses.dataclass(frozen=True)
class Outcome:
    """One run. Without `results` it is unfinished, and without a `record` it is missing."""

    record: Mapping[str, Any] | None = None
    history: collapse.History = ()
    results: Mapping[str, Any] | None = None
    needs_repair: bool = False
    """Whether the history came from a checkpoint, since metrics.jsonl is cut short."""
    is_stale: bool = False
    """Whether its data or initial weights have changed since. Its results are then withheld."""
    is_verified: bool = True
    """Whether its plug-ins and files could be compared with the study's."""

    @property
    def status(self) -> str:
        """`collapsed` describes the evaluated weights, and `recovered` the epochs before them."""
        if self.is_stale:
            return "stale"
        if self.results is None:
            return "missing" if self.record is None else "unfinished"
        is_best = self.results["eval"]["checkpoint"] == "best"
        history = self.history[: self.results["best_epoch"] if is_best else None]
        if collapse.onset(history):
            return "collapsed"
        if "at_chance" in self.results.get("warnings", ()):
            return "at chance"
        return "recovered" if collapse.recovery_epoch(history) else "finished"

    @property
    def is_flagged(self) -> bool:
        """Whether a check of its evaluation fired."""
        reports = (self.results or {}).get("reports", {}).values()
        has_overlap = "training_images" in (self.results or {}).get("warnings", ())
        return has_overlap or any(each["warnings"].keys() - {"collapsed"} for each in reports)

    @property
    def pretraining(self) -> Mapping[str, Any] | None:
        return results.get_pretraining(self.record, self.results) if self.record else None

    @property
    def accuracies(self) -> dict[str, float]:
        found = self.results
        return {"clean": found["clean_accuracy"], **found["robust_accuracy"]} if found else {}

    @property
    def epoch_seconds(self) -> float:
        """The median, which leaves out the epochs that compiled."""
        return statistics.median_low(row["train_seconds"] for row in self.history)

    @property
    def conditions(self) -> dict[str, str] | None:
        """Runs are averaged only if these are equal. Each value is fit for a label."""
        if self.results is None or self.record is None:
            return None
        inputs, fields = self.record["inputs"], self.results["eval"]
        return {
            "eps": str(results.threat_of(self.results)),
            "training": f"training data {inputs['training_data'][:6]}",
            "extra": f"extra data {str(inputs.get('extra_data'))[:6]}",
            "initial": f"initial weights {str(inputs['initial_weights'])[:6]}",
            "checkpoint": f"{fields['checkpoint']} checkpoint",
            "split": f"{fields['split']} images",
            "images": f"{self.results['count']} images {self.results['images_digest'][:6]}",
            "seed": f"attack seed {fields['seed']}",
            "suites": " and ".join(sorted(self.accuracies)),
        }


@dataclasses.dataclass(frozen=True)
class Group:
    """The runs behind one line of a table."""

    row: Row
    outcomes: Sequence[Outcome]

    @property
    def finished(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.results]

    @property
    def published(self) -> Mapping[str, float]:
        return published_figures(self.row.published)

    @property
    def pflop(self) -> float | None:
        """The mean training compute of the runs that recorded it."""
        counts = [(each.results or {}).get("training_pflop") for each in self.outcomes]
        return statistics.fmean(filter(None, counts)) if any(counts) else None

    def percentages(self, name: str) -> list[float]:
        return [100 * each.accuracies[name] for each in self.finished if name in each.accuracies]


def read(workdir: epath.Path | None, wanted: ConfigDict | None = None) -> Outcome:
    """With `wanted`, only the evaluation that it asks for counts."""
    if workdir is None or not (workdir / record.NAME).exists():
        return Outcome()
    run, history = record.read(workdir), records.read(workdir)
    found = results.read(workdir, None if wanted is None else wanted.eval)
    needs_repair = bool(found and len(history) < found["epochs"])
    if needs_repair:
        folder = workdir / "checkpoints"
        with contextlib.suppress(RunError, IndexError):
            history = checkpoints.read_progress(folder, checkpoints.saved_steps(folder)[-1]).history
    if not found or found["epochs"] != len(history):
        return Outcome(run, history)
    if wanted is not None:
        suites = wanted.eval.suites
        is_short = found["epochs"] < wanted.train.epochs and not wanted.monitor.stop_on_collapse
        if is_short or set(suites) - found["reports"].keys():
            return Outcome(run, history)
        parts = ("robust_accuracy", "reports")
        found = {**found, **{part: {name: found[part][name] for name in suites} for part in parts}}
    return Outcome(run, history, found, needs_repair)


def of_study(study: Study, root: epath.Path) -> list[Group]:
    checker = input_check.InputChecker()

    def read_entry(entry: catalogue.Entry) -> Outcome:
        outcome = read(entry.workdir, entry.config)
        if not (outcome.record and outcome.results):
            return outcome
        comparison = checker.compare_inputs(outcome.record, outcome.results, entry.config)
        if comparison == "changed":
            return Outcome(outcome.record, is_stale=True)
        return dataclasses.replace(outcome, is_verified=entry.is_verified and comparison == "same")

    return [
        group
        for row, entries in zip(study.rows, catalogue.find(study, root), strict=True)
        for group in _comparable(row, list(map(read_entry, entries)))
    ]


def of_workdirs(workdirs: Sequence[epath.Path]) -> list[Group]:
    """Runs that differ only in their seed share a line, named after the first of them."""
    lines: dict[str, list[tuple[Row, list[Outcome]]]] = {}
    for workdir, name in _names(workdirs).items():
        if workdir.is_file():
            raise InputError(f"{workdir} is a file. Give one study file, or workdirs.")
        outcome = read(workdir)
        if outcome.record is None:
            lines[str(workdir)] = [(Row(name, presets.compose()), [outcome])]
            continue
        fields, hashes = record.fields(outcome.record), outcome.record["plugins"]
        key = files.digest(identity.of(fields | {"seed": 0}), [*hashes.values()][:1])
        alike = lines.setdefault(key, [])
        views = results.list_other_views(workdir, outcome.results) if outcome.results else []
        evaluations = [outcome, *(dataclasses.replace(outcome, results=view) for view in views)]
        # A copy or a repeat of a run is no second seed.
        free = (members for _, members in alike if fields["seed"] not in map(_seed, members))
        if (members := next(free, None)) is not None:
            members.extend(evaluations)
        else:
            label = f"{name} (repeats seed {fields['seed']})" if alike else name
            alike.append((Row(label, presets.from_flat(fields)), evaluations))
    return [group for alike in lines.values() for line in alike for group in _comparable(*line)]


def _seed(outcome: Outcome) -> int | None:
    return outcome.record["config"]["seed"] if outcome.record else None


def _names(workdirs: Sequence[epath.Path]) -> dict[epath.Path, str]:
    """Each folder's name, with its parents where names repeat."""
    names = [workdir.name for workdir in dict.fromkeys(workdirs)]
    common = os.path.commonpath([os.fspath(each.parent) for each in workdirs])
    return {
        each: each.name if names.count(each.name) == 1 else os.path.relpath(each, common)
        for each in workdirs
    }


def _comparable(row: Row, outcomes: list[Outcome]) -> list[Group]:
    """A group for each set of conditions, labelled with those that set it apart."""
    if parents := [outcome.pretraining for outcome in outcomes if outcome.pretraining]:
        is_counted = all(parent["is_complete"] for parent in parents)
        remark = "fine-tuned" if is_counted else "fine-tuned, pretraining not counted"
        row = row._replace(label=f"{row.label} ({remark})")
    kinds: list[dict[str, str]] = []
    for conditions in (outcome.conditions for outcome in outcomes):
        if conditions and conditions not in kinds:
            kinds.append(conditions)
    if len(kinds) <= 1:
        return [Group(row, outcomes)]
    differing = [name for name in kinds[0] if len({kind[name] for kind in kinds}) > 1]
    if "split" in differing and "images" in differing and len(kinds) == 2:
        differing.remove("images")

    def labelled(kind: dict[str, str]) -> Row:
        words = ", ".join(kind[name] for name in differing)
        return row._replace(label=f"{row.label} ({words})", series=f"{row.series} ({words})")

    return [
        Group(labelled(kind), [each for each in outcomes if (each.conditions or kinds[0]) == kind])
        for kind in kinds
    ]
