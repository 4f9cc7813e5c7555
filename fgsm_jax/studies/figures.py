"""Figures of a study: curves by epoch, and accuracy against a field, time or compute."""

import itertools
import math
import re
import statistics
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from fgsm_jax.plots import Plot
from fgsm_jax.studies import tables
from fgsm_jax.studies.outcomes import Group
from fgsm_jax.studies.study import published_table
from fgsm_jax.training import collapse, monitor

_AXIS_NAMES = {
    "pgd_accuracy": "monitor PGD-10 accuracy (%)",
    "gradient_norm": "input-gradient norm",
}
_TITLE_WIDTH, _LEGEND_WIDTH = 24, 36
_MARKERS = "os^Dv"


def curves(groups: Sequence[Group], metric: str | None, maths: bool) -> Plot:
    """A panel for each row and a line for each seed, since a mean would blur a collapse."""
    if metric is None:
        firsts = (each.history[0] for group in groups for each in group.outcomes if each.history)
        metric = "pgd_accuracy" if any("pgd_accuracy" in row for row in firsts) else "loss"
    titles = [_wrapped(group.row.label, _TITLE_WIDTH, maths) for group in groups]
    across = min(len(groups), 4)
    down = math.ceil(len(groups) / across)
    height = 1.7 + 0.16 * max(title.count("\n") for title in titles)
    figure = Plot(max(2.3 * across + 0.6, 4.2), max(height * down + 0.6, 2.8))
    panels = figure.subplots(down, across, sharey=True, squeeze=False).ravel()
    scale = 100 if metric in monitor.METRICS and metric.endswith("accuracy") else 1
    for axes, group, title in itertools.zip_longest(panels, groups, titles):
        if group is None:
            axes.set_axis_off()
            continue
        for outcome in group.outcomes:
            rows = [row for row in outcome.history if row.get(metric) is not None]
            colour = "tab:red" if collapse.onset(outcome.history) else "tab:blue"
            values = scale * np.array([row[metric] for row in rows])
            axes.plot(
                [row["epoch"] for row in rows],
                values,
                color=colour,
                linewidth=1.2,
                marker=".",
                markersize=3,
            )
        if not any(metric in row for outcome in group.outcomes for row in outcome.history):
            absence = "not logged" if any(each.history for each in group.outcomes) else "not run"
            axes.text(0.5, 0.5, absence, transform=axes.transAxes, ha="center")
        axes.set_title(title, fontsize="medium", parse_math=maths)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
    if all(line.get_ydata().min(initial=0) >= 0 for each in panels for line in each.lines):
        panels[0].set_ylim(bottom=0)
    figure.supxlabel("epoch (a line per seed; red ones end collapsed)", fontsize="medium")
    figure.supylabel(_AXIS_NAMES.get(metric, metric), fontsize="medium" if down > 1 else "small")
    return figure


def against_field(groups: Sequence[Group], field: str, maths: bool) -> Plot:
    in_levels = field == "eps" and all(group.row.config.norm == "linf" for group in groups)
    figure, axes, measure = _accuracy_axes(groups, "eps × 255" if in_levels else field)
    scale = 255 if in_levels else 1
    series: dict[Any, list[Any]] = {}
    for group in groups:
        if field in group.row.swept and (accuracy := tables.spread(group.percentages(measure))):
            point = group.row.swept[field] * scale, accuracy.mean, accuracy.std or 0
            series.setdefault(group.row.series, []).append(point)
    lines: list[Any] = [
        axes.errorbar(*zip(*sorted(points), strict=True), marker="o", capsize=3)
        for points in series.values()
    ]
    labels = list(series)
    # A row without the field is a baseline to compare with.
    for group in groups:
        if field not in group.row.swept and (accuracy := tables.spread(group.percentages(measure))):
            lines.append(axes.axhline(accuracy.mean, linestyle="--", color=f"C{len(lines)}"))
            labels.append(group.row.label)
    _finish(figure, axes, lines, labels, maths)
    return figure


def against_time(groups: Sequence[Group], maths: bool) -> Plot:
    figure, axes, measure = _accuracy_axes(groups, "training time (minutes)")
    lines: list[Any] = []
    labels = []
    for group in groups:
        if accuracy := tables.spread(group.percentages(measure)):
            seconds = statistics.fmean(
                each.epoch_seconds * len(each.history) for each in group.finished
            )
            marker = _MARKERS[len(lines) // 10 % len(_MARKERS)]
            lines.append(
                axes.errorbar(seconds / 60, accuracy.mean, accuracy.std or 0, fmt=marker, capsize=3)
            )
            labels.append(group.row.label)
    axes.set_xlim(0, 1.05 * axes.get_xlim()[1])
    _finish(figure, axes, lines, labels, maths)
    return figure


def against_compute(groups: Sequence[Group], maths: bool) -> Plot:
    """Measured accuracies beside published ones, which are marked as such."""
    figure, axes, measure = _accuracy_axes(groups, "training compute (PFLOP)")
    measured = [
        (group.row.label, group.pflop, accuracy.mean)
        for group in groups
        if group.pflop and (accuracy := tables.spread(group.percentages(measure)))
    ]
    published = [
        (label, row["pflop"], row["autoattack"])
        for label, row in published_table("landmarks").items()
    ]
    for points, name, style in (
        (measured, f"measured, under {measure}", {"color": "tab:blue"}),
        (published, "published, under AutoAttack", {"color": "dimgrey", "markerfacecolor": "none"}),
    ):
        axes.plot(
            [each[1] for each in points], [each[2] for each in points], "o", label=name, **style
        )
        for label, pflop, percent in points:
            text = f"{_wrapped(label, _TITLE_WIDTH, maths)}\n{percent:.1f}%"
            above = {"xytext": (0, 6), "textcoords": "offset points", "ha": "center"}
            axes.annotate(text, (pflop, percent), color=style["color"], parse_math=maths, **above)
    axes.set(xscale="log", ylabel="robust accuracy (%)")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(0.12, 0.25)
    axes.legend(loc="lower right")
    return figure


def _accuracy_axes(groups: Sequence[Group], across: str) -> tuple[Plot, Any, str]:
    figure, measure = Plot(7.5, 4.2), tables.measures(groups)[-1]
    axes = figure.subplots()
    axes.set(xlabel=across, ylabel=f"{measure} accuracy (%)")
    axes.grid(alpha=0.3)
    return figure, axes, measure


def _finish(figure: Plot, axes: Any, lines: list[Any], labels: list[str], maths: bool) -> None:
    # From zero, so that noise does not look like a ranking.
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    if lines:
        labels = [_wrapped(label, _LEGEND_WIDTH, maths) for label in labels]
        # The figure grows with its legend, which would otherwise be cut off.
        height = sum(0.2 + 0.14 * label.count("\n") for label in labels) + 0.3
        figure.set_figheight(max(figure.get_figheight(), height))
        legend = figure.legend(lines, labels, loc="outside right upper", fontsize="small")
        for text in legend.get_texts():
            text.set_parse_math(maths)


def _wrapped(label: str, width: int, maths: bool) -> str:
    if not maths:
        return textwrap.fill(label, width)
    # A formula must stay on one line, and its own spaces mean nothing.
    whole = re.sub(r"\$[^$]+\$", lambda formula: formula[0].replace(" ", "\0"), label)
    lines = textwrap.fill(whole, width, break_long_words=False, break_on_hyphens=False)
    return lines.replace("\0", " ")
