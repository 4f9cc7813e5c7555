"""Writes a study's tables and figures."""

from collections.abc import Sequence

from etils import epath

from fgsm_jax import files
from fgsm_jax.errors import unknown
from fgsm_jax.experiment import results
from fgsm_jax.studies import figures, tables
from fgsm_jax.studies.outcomes import Group
from fgsm_jax.studies.study import Study


def write(study: Study, groups: Sequence[Group], folder: epath.Path) -> str:
    """Writes table.md, .tex and .csv, and figures as PNG and PDF. Returns the Markdown."""
    lines = (each.history[-1] for group in groups for each in group.outcomes if each.history)
    logged = {name for line in lines for name in line}
    if study.curve and logged and study.curve not in logged:
        raise unknown("curve", study.curve, sorted(logged))
    table = tables.build(groups)
    records = (outcome.record for group in groups for outcome in group.outcomes if outcome.record)
    notes = ["Mean ± standard deviation over seeds, collapsed runs included."]
    if any(outcome.is_flagged for group in groups for outcome in group.outcomes):
        notes.append("A flagged run has an evaluation warning in its results.json.")
    if any(outcome.is_stale for group in groups for outcome in group.outcomes):
        notes.append("A stale run used other data or initial weights, and is left out.")
    if not all(outcome.is_verified for group in groups for outcome in group.outcomes):
        notes.append("The plug-ins or files of an unverified run cannot be compared with today's.")
    if not all(results.is_current(each.results or {}) for g in groups for each in g.finished):
        notes.append(
            "An earlier version of the attacks' code made some figures; sweep renews them."
        )
    if hardware := sorted({record["devices"] for record in records}):
        notes.append(f"Measured on: {'; '.join(hardware)}.")
    if any(group.published for group in groups):
        notes.append("Published columns are their authors' figures, at their full scale.")
    markdown = f"{tables.markdown(table)}\n{' '.join(notes)}\n"
    files.write(folder / "table.md", markdown)
    files.write(folder / "table.tex", tables.latex(table, study.maths))
    files.write(folder / "table.csv", tables.comma_separated(table))

    plots = {
        "curves": figures.curves(groups, study.curve, study.maths),
        "time": figures.against_time(groups, study.maths),
        "sweep": figures.against_field(groups, study.against, study.maths)
        if study.against
        else None,
        "compute": figures.against_compute(groups, study.maths) if study.landmarks else None,
    }
    for name, plot in plots.items():
        for path in (folder / f"{name}.png", folder / f"{name}.pdf"):
            if plot is None:
                path.unlink(missing_ok=True)
            else:
                plot.write(path)
    return f"{study.title}\n\n{markdown}"
