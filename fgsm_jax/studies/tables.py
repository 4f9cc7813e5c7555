"""A table of outcomes, as Markdown, LaTeX and CSV. Labels stay text in each."""

import collections
import csv
import io
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from fgsm_jax import threat
from fgsm_jax.evaluation import report
from fgsm_jax.experiment import results
from fgsm_jax.studies.outcomes import Group

_LATEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


class Spread(NamedTuple):
    """A mean over seeds, and the sample standard deviation if there are several."""

    mean: float
    std: float | None

    def __str__(self) -> str:
        return f"{self.mean:.1f}" + ("" if self.std is None else f" ± {self.std:.1f}")


Cell = str | Spread | None
Table = dict[str, list[Cell]]
"""Columns by their headings."""


def spread(values: Sequence[float]) -> Spread | None:
    if not values:
        return None
    return Spread(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)


def measures(groups: Sequence[Group]) -> list[str]:
    """`clean`, then every suite that some run has."""
    names = (name for group in groups for each in group.finished for name in each.accuracies)
    return list(dict.fromkeys(["clean", *names]))


def build(groups: Sequence[Group]) -> Table:
    def column(cell: Callable[[Group], Cell]) -> list[Cell]:
        return [cell(group) for group in groups]

    def counts(group: Group) -> str | None:
        return next((str(each.results["count"]) for each in group.outcomes if each.results), None)

    table = {
        "run": column(lambda group: group.row.label),
        "seeds": column(_statuses),
        "eps": column(lambda group: threat.format_radius(_threat(group).eps)),
        "images": column(counts),
    }
    if any(_threat(group).norm != "linf" for group in groups):
        table["norm"] = column(lambda group: _threat(group).norm)
    # Papers report the last checkpoint on test images, so only anything else needs saying.
    if any(_evaluated(group) not in (None, "last, test") for group in groups):
        table["checkpoint, split"] = column(_evaluated)
    for name in measures(groups):
        table[f"{name} %"] = [spread(group.percentages(name)) for group in groups]
    table["s/epoch"] = [spread([each.epoch_seconds for each in group.finished]) for group in groups]
    if any(group.pflop for group in groups):
        table["PFLOP"] = column(lambda group: f"{group.pflop:.3g}" if group.pflop else None)
    for name in dict.fromkeys(name for group in groups for name in group.published):
        heading = f"published {'s/epoch' if name == 'seconds' else name + ' %'}"
        table[heading] = [
            f"{group.published[name]:.1f}" if name in group.published else None for group in groups
        ]
    return table


def markdown(table: Table) -> str:
    return report.markdown_table(*_lines(table))


def latex(table: Table, maths: bool = False) -> str:
    """A tabular for the booktabs package. With `maths`, `$...$` in a cell is left as it is."""

    def escape(text: str) -> str:
        parts = re.split(r"(\$[^$]+\$)", text) if maths else [text]
        parts[::2] = (part.translate(str.maketrans(_LATEX)) for part in parts[::2])
        return "".join(parts)

    header, *rows = (" & ".join(map(escape, line)) + " \\\\\n" for line in _lines(table))
    return (
        f"\\begin{{tabular}}{{ll{'r' * (len(table) - 2)}}}\n\\toprule\n{header}\\midrule\n"
        f"{''.join(rows)}\\bottomrule\n\\end{{tabular}}\n"
    )


def comma_separated(table: Table) -> str:
    """Means and standard deviations get a column each."""
    columns: list[list[object]] = []
    for heading, cells in table.items():
        if any(isinstance(cell, Spread) for cell in cells):
            for part, name in enumerate((heading, f"{heading} std")):
                values = (cell[part] if isinstance(cell, Spread) else None for cell in cells)
                columns.append([name, *(value and round(value, 4) for value in values)])
        elif heading == "eps":
            # A spreadsheet would take 8/255 for a date.
            columns.append(
                [heading, *(round(threat.parse_radius(cell, norm=None), 6) for cell in cells)]
            )
        else:
            # And these first characters for a formula.
            texts = (re.sub(r"^\s*[=+\-@]", r"'\g<0>", str(cell or "")) for cell in cells)
            columns.append([heading, *texts])
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(zip(*columns, strict=True))
    return buffer.getvalue()


def _threat(group: Group) -> threat.Threat:
    if group.finished:
        return results.threat_of(group.finished[0].results or {})
    return threat.Threat.parse(group.row.config.get("norm", "linf"), group.row.config.eps)


def _evaluated(group: Group) -> str | None:
    fields = next((each.results["eval"] for each in group.outcomes if each.results), None)
    return fields and f"{fields['checkpoint']}, {fields['split']}"


def _statuses(group: Group) -> str:
    counts = collections.Counter(outcome.status for outcome in group.outcomes)
    counts.update("flagged" for outcome in group.outcomes if outcome.is_flagged)
    counts.update("unverified" for outcome in group.outcomes if not outcome.is_verified)
    faults = ", ".join(
        f"{count} {status}" for status, count in counts.items() if status != "finished"
    )
    return f"{len(group.outcomes)} ({faults})" if faults else str(len(group.outcomes))


def _lines(table: Table) -> Iterable[list[str]]:
    yield list(table)
    for cells in zip(*table.values(), strict=True):
        yield ["-" if cell is None else " ".join(str(cell).split()) for cell in cells]
