"""The picture of a run."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from fgsm_jax.plots import Plot
from fgsm_jax.training import collapse, monitor

_PANELS: dict[str, dict[str, str | None]] = {
    "Training loss": {"loss": None},
    "Monitor accuracy (%)": {
        "clean_accuracy": "clean",
        "fgsm_accuracy": "FGSM",
        "pgd_accuracy": "PGD-10",
    },
    "Input-gradient norm": {"gradient_norm": None},
    "Gradient alignment": {"gradient_alignment": None},
    "Learning rate": {"learning_rate": None},
}


_MOST_ACROSS = 4


def draw(history: Sequence[Mapping[str, Any]]) -> Plot:
    """The standard panels, and then one for each scalar that a part has logged."""
    logged = history[-1].keys()
    panels = {title: dict(lines) for title, lines in _PANELS.items() if lines.keys() <= logged}
    terms = {name: name.removesuffix("_loss") for name in logged if name.endswith("_loss")}
    if len(terms) > 1:
        panels["Training loss"] = {"loss": "total", **terms}
    shown = {"epoch", "train_seconds", "collapsed", *terms, *monitor.METRICS}
    shown.update(*panels.values())
    panels |= {name: {name: None} for name in logged if name not in shown}
    down = math.ceil(len(panels) / _MOST_ACROSS)
    across = math.ceil(len(panels) / down)
    figure = Plot(3.2 * across, 2.7 * down)
    epochs = [row["epoch"] for row in history]
    events = {
        "collapse": (collapse.first_epoch(history), "tab:red"),
        "recovery": (collapse.recovery_epoch(history), "tab:gray"),
    }
    for place, (title, lines) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(down, across, place)
        for name, label in lines.items():
            scale = 100 if name in monitor.METRICS and name.endswith("accuracy") else 1
            values = np.array([row.get(name) for row in history], float)
            axes.plot(epochs, scale * values, marker=".", label=label)
        for name, (epoch, colour) in events.items():
            if epoch is not None:
                axes.axvline(epoch, color=colour, linestyle="--", label=name)
        if len(lines) > 1:
            axes.legend(fontsize="small")
        axes.set_title(title, parse_math=False)
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
    return figure
