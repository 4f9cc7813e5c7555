"""Pictures of an evaluation."""

from collections.abc import Mapping

import numpy as np

from fgsm_jax.plots import Plot

Scored = tuple[np.ndarray, np.ndarray]
"""Images, and the model's class for each."""


def examples(clean: Scored, attacked: Scored, labels: np.ndarray) -> Plot:
    change = attacked[0] - clean[0]
    change = 0.5 + change / (2 * np.abs(change).max() or 1)
    rows = {"original": clean[0], "attacked": attacked[0], "change,\nmagnified": change}
    figure = Plot(1.15 * len(labels) + 0.5, 4.3)
    grid = figure.subplots(3, len(labels), squeeze=False)
    for row, (name, pictures) in zip(grid, rows.items(), strict=True):
        row[0].set_ylabel(name)
        for axes, picture in zip(row, pictures, strict=True):
            shown = picture[..., :3] if picture.shape[-1] >= 3 else picture[..., 0]
            axes.imshow(shown, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
            axes.set(xticks=[], yticks=[])
    for column, label in enumerate(labels):
        grid[0, column].set_title(f"class {label}", fontsize="medium")
        for axes, (_, predictions) in zip(grid[:, column], (clean, attacked), strict=False):
            colour = "black" if predictions[column] == label else "tab:red"
            axes.set_xlabel(f"predicted {predictions[column]}", color=colour, fontsize="small")
    return figure


def accuracy_against_eps(
    curves: Mapping[str, Mapping[float, float]], count: int, norm: str
) -> Plot:
    scale, label = (255, "eps × 255") if norm == "linf" else (1, "L2 eps")
    figure = Plot(4.5, 3.2)
    axes = figure.subplots()
    for suite, accuracies in curves.items():
        radii = sorted(accuracies)
        axes.plot(
            [scale * eps for eps in radii],
            [100 * accuracies[eps] for eps in radii],
            "o-",
            label=suite,
        )
    axes.set(xlabel=label, ylabel=f"accuracy on {count} images (%)", ylim=(0, 100))
    axes.grid(alpha=0.3)
    axes.legend()
    return figure


def surfaces(steps: np.ndarray, loss: np.ndarray, margin: np.ndarray, labels: np.ndarray) -> Plot:
    figure = Plot(3 * len(labels) + 0.3, 2.9)
    panels = figure.subplots(1, len(labels), squeeze=False, sharey=True)[0]
    for axes, heights, margins, label in zip(panels, loss, margin, labels, strict=True):
        figure.colorbar(axes.contourf(steps, steps, heights, 14), ax=axes)
        if margins.min() < 0 < margins.max():
            axes.contour(steps, steps, margins, [0], colors="red")
        axes.plot(0, 0, "w+")
        axes.set(title=f"class {label}", xlabel="FGSM's direction (eps)", xticks=[-1, 0, 1])
    panels[0].set(ylabel="a random direction (eps)", yticks=[-1, 0, 1])
    figure.suptitle(
        "Cross-entropy around each image. A red line is the decision boundary.",
        fontsize="medium",
        wrap=True,
    )
    return figure
