"""results.json: a view of a run's evaluations. A later view never erases an earlier one."""

from collections.abc import Mapping
from typing import Any

from etils import epath

from fgsm_jax import files, threat
from fgsm_jax.evaluation import report, versions

Results = Mapping[str, Any]

NAME = "results.json"
EVALUATIONS = "evaluations"
FIELDS = ("size", "split", "checkpoint", "seed")
"""The `eval` fields that choose the weights, images and random starts. Each choice has a view."""


def read(workdir: epath.Path, fields: Mapping[str, Any] | None = None) -> Results | None:
    """The latest view, or the one for the given `eval` fields, with every suite on record."""
    view = files.read_if_whole(workdir / NAME)
    if fields is not None:
        asked = {name: fields[name] for name in FIELDS}
        if not (view and view["eval"] == asked):
            view = files.read_if_whole(_kept_at(workdir, asked))
    return view and add_recorded_suites(workdir, view)


def write(workdir: epath.Path, results: Results) -> None:
    if (earlier := read(workdir)) and earlier["eval"] != results["eval"]:
        files.write_json(_kept_at(workdir, earlier["eval"]), earlier)
    files.write_json(workdir / NAME, results)


def update(workdir: epath.Path, view: Results) -> None:
    """Adds the result of a later evaluation to results.json, if it has the same conditions."""
    latest = read(workdir)
    if latest and _get_conditions(latest) == _get_conditions(view):
        is_same_model = latest.get("weights_digest") == view["weights_digest"]
        # Without an exact key, the earlier figures may be of other code, so they are replaced.
        is_replaced = is_same_model and not view["has_exact_key"]
        write(workdir, {**latest, **view, "eval": latest["eval"]} if is_replaced else latest)


def _get_conditions(view: Results) -> tuple[Any, ...]:
    return view.get("images_digest"), view["eps"], view.get("norm"), view["eval"]["seed"]


def read_records(directory: epath.Path, suite: str = "*") -> list[dict[str, Any]]:
    """Returns the stored evaluations under `directory`, each with its relative `folder`."""
    return [
        {**content, "folder": f"{EVALUATIONS}/{path.parent.name}"}
        for path in sorted(directory.glob(f"{EVALUATIONS}/{suite}-*/report.json"))
        if (content := files.read_if_whole(path)) and "subject" in content
    ]


def summarize_reports(reports: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Returns the entries of a view that follow from its suites' records."""
    verdicts = list(zip(*(report["robust"] for report in reports.values()), strict=True))
    survivor_count = sum("0" not in example for example in verdicts)
    return {
        "robust_accuracy": {suite: report["robust_accuracy"] for suite, report in reports.items()},
        "worst_case_accuracy": survivor_count / len(verdicts) if reports else None,
        "reports": {
            suite: {name: value for name, value in report.items() if name != "robust"}
            for suite, report in reports.items()
        },
    }


def add_recorded_suites(workdir: epath.Path, view: Results) -> Results:
    """Returns `view` with the other current records of its weights, images, threat and seed."""
    recorded = _group_records(workdir, view).get(_get_conditions(view), {})
    if recorded.keys() <= view["reports"].keys():
        return view
    summary = summarize_reports(recorded)
    worst_cases = summary["worst_case_accuracy"], view["worst_case_accuracy"]
    return {
        **view,
        **{name: {**view[name], **summary[name]} for name in ("robust_accuracy", "reports")},
        "worst_case_accuracy": min(value for value in worst_cases if value is not None),
    }


def list_other_views(workdir: epath.Path, view: Results) -> list[Results]:
    """Returns views of the same weights on other images, or under another threat or seed."""
    views: list[Results] = []
    for conditions, reports in _group_records(workdir, view).items():
        if conditions != _get_conditions(view):
            first, (images, eps, norm, seed) = next(iter(reports.values())), conditions
            split = "validation" if "validation" in first["subject"]["images"] else "test"
            views.append(
                {**view, **summarize_reports(reports), "images_digest": images}
                | {name: first[name] for name in ("clean_accuracy", "count")}
                | {"eps": eps, "norm": norm, "eval": view["eval"] | {"split": split, "seed": seed}}
            )
    return views


def _group_records(workdir: epath.Path, view: Results) -> dict[tuple[Any, ...], dict[str, Any]]:
    """The lowest current record of a view's weights, by conditions and then by suite."""
    groups: dict[tuple[Any, ...], dict[str, Any]] = {}
    records = read_records(workdir) if view.get("has_exact_key", True) else []
    for record in sorted(records, key=lambda record: -record["robust_accuracy"]):
        key, suite = record["measured"], record["subject"]["suite"]
        is_relevant = key["weights"] == view.get("weights_digest") and suite != "clean"
        if is_relevant and versions.is_current(record):
            conditions = key["images"], key["eps"], key["norm"], key["seed"]
            groups.setdefault(conditions, {})[suite] = record
    return groups


def is_current(results: Results) -> bool:
    """Whether this release's attacks would give every figure."""
    return all(map(versions.is_current, results["reports"].values()))


def get_pretraining(run: Mapping[str, Any], results: Results | None) -> Mapping[str, Any] | None:
    """Returns the part of `training_pflop` that preceded a fine-tuned run, or None for another."""
    unknown = {"pflop": 0.0, "is_complete": False} if run["inputs"]["initial_weights"] else None
    return (results or {}).get("pretraining", unknown)


def threat_of(results: Results) -> threat.Threat:
    return threat.Threat(results.get("norm", "linf"), results["eps"])


def rows(results: Results) -> list[tuple[str, str]]:
    """The lines of a table for people."""
    accuracies = {"clean": results["clean_accuracy"], **results["robust_accuracy"]}
    if len(accuracies) > 2:
        accuracies["worst case"] = results["worst_case_accuracy"]
    reports = results["reports"].values()
    warnings = [*results["warnings"].values()]
    warnings += (message for each in reports for message in each["warnings"].values())
    return [
        ("model", results["checkpoint"]),
        *([("reading", results["reading"])] if "reading" in results else []),
        ("data", results["data"]),
        ("images", f"{results['images']}, at {threat_of(results)}"),
        *(
            (name, report.describe_accuracy(share, results["count"]))
            for name, share in accuracies.items()
        ),
        *(row for each in reports for row in report.suite_rows(each)),
        *(
            report.class_rows(min(reports, key=lambda each: each["robust_accuracy"]))
            if reports
            else ()
        ),
        *(("warning", message) for message in dict.fromkeys(warnings)),
    ]


def _kept_at(workdir: epath.Path, fields: Mapping[str, Any]) -> epath.Path:
    return workdir / EVALUATIONS / f"results-{files.digest(fields)[:10]}.json"
