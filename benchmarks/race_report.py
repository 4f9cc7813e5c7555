"""The table and the plot of what `benchmarks.race` has measured."""

import json
import pathlib
from typing import Any

from etils import epath

from benchmarks.race_cases import CASES
from fgsm_jax.plots import Plot

_PLOTTED = ("resnet18", "nuat", "cifar100", "mnist-0.315")


def table(rows: dict[str, Any]) -> str:
    lines = [
        "| case | images | clean | survivors, official | survivors, `race` "
        "| passes a survivor, official | passes a survivor, `race` | saving |",
        "| --- " * 8 + "|",
    ]
    for name, sides in rows.items():
        official = [row["curve"][-1] for side, row in sides.items() if side.startswith("official")]
        (_, clean), *_, (passes, survivors) = sides["race-torch"]["curve"]
        theirs, ours = (
            cost / max(left, clean / 2) for cost, left in (official[0], (passes, survivors))
        )
        seeds = ", ".join(str(left) for _, left in official)
        cells = name, CASES[name].count, clean, seeds, survivors, f"{theirs:,.0f}", f"{ours:,.0f}"
        lines.append(f"| {' | '.join(map(str, cells))} | {official[0][0] / passes:.1f}x |")
    return "\n".join(lines) + "\n"


def plot(rows: dict[str, Any]) -> Plot:
    names = [name for name in _PLOTTED if name in rows]
    figure = Plot(2.9 * len(names), 2.9)
    panels = figure.subplots(1, len(names), squeeze=False)[0]
    for axes, name in zip(panels, names, strict=True):
        for side, label in (("official-0", "official AutoAttack"), ("race-torch", "race")):
            axes.plot(
                *zip(*rows[name][side]["curve"][1:], strict=True), "o-", markersize=4, label=label
            )
        axes.set(xscale="log", xlabel="passes", title=f"{name}, {CASES[name].count} images")
        axes.locator_params(axis="y", integer=True)
        axes.tick_params(axis="x", which="minor", labelbottom=False)
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("images not yet broken")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def write(folder: pathlib.Path) -> None:
    found = {
        name: json.loads(path.read_text())
        for name in CASES
        if (path := folder / f"{name}.json").exists()
    }
    rows = {
        name: sides for name, sides in found.items() if {"official-0", "race-torch"} <= sides.keys()
    }
    if rows:
        (folder / "table.md").write_text(table(rows))
        plot(rows).write(epath.Path(folder / "survivors.png"))
