"""The result of an evaluation, with all that a paper should state about it."""

import dataclasses
import html
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fgsm_jax import files, threat

_Z_95 = 1.959964


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    """The 95% interval of an accuracy measured on `count` examples."""
    prior = _Z_95**2 / count
    centre = (share + prior / 2) / (1 + prior)
    radius = math.sqrt(prior * share * (1 - share) + prior**2 / 4) / (1 + prior)
    return max(centre - radius, 0.0), min(centre + radius, 1.0)


def describe_accuracy(share: float, count: int) -> str:
    low, high = wilson_interval(share, count)
    return f"{share:.2%} (95% interval {low:.1%} to {high:.1%})"


def suite_rows(report: Mapping[str, Any]) -> list[tuple[str, str]]:
    """What a reader must know about a suite's figure, from its report as a dictionary."""
    if report.get("mean_accuracy") is not None:
        return [
            ("mean of 20 draws", f"{report['mean_accuracy']:.2%} at the same points (non-standard)")
        ]
    if report["settings"].get("suite") == "race":
        return [
            ("note", f"race spent {report['passes']:,} passes. It is not the standard AutoAttack.")
        ]
    return []


def class_rows(report: Mapping[str, Any]) -> list[tuple[str, str]]:
    if len(classes := report.get("by_class", {})) < 2:
        return []
    label, weakest = min(
        classes.items(), key=lambda item: (item[1]["robust_accuracy"], int(item[0]))
    )
    return [
        (
            "weakest class",
            f"{label}, with {weakest['robust_accuracy']:.2%} of {weakest['count']} images robust",
        )
    ]


def text_table(rows: Iterable[tuple[str, str]]) -> str:
    rows = list(rows)
    width = max(len(name) for name, _ in rows)
    return "\n".join(f"{name:<{width}}  {value}" for name, value in rows)


def html_table(rows: Iterable[tuple[str, str]]) -> str:
    cells = (
        f"<tr><th>{html.escape(name)}</th><td>{html.escape(value)}</td></tr>"
        for name, value in rows
    )
    return f"<table>{''.join(cells)}</table>"


def markdown_text(text: str) -> str:
    """`text` on one line, with nothing in it that Markdown would act on."""
    return re.sub(r"[\\`*_\[\]<>|&~$!#]", r"\\\g<0>", " ".join(text.split()))


def markdown_table(header: Sequence[str], *rows: Sequence[str]) -> str:
    lines = header, ["---"] * len(header), *rows
    return "".join(f"| {' | '.join(map(markdown_text, line))} |\n" for line in lines)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """Accuracies are fractions of all the images.

    Attributes:
        clean: Which images the model gets right.
        robust: Which it gets right under every attack.
        adversarial: The strongest point that was tried for each attacked example: the first
            misclassified one, or for a robust example the one with the lowest margin. An image
            that the model already gets wrong is not attacked, and is unchanged.
        predictions: The model's class for each clean image.
        adversarial_predictions: Its class for each of `adversarial`.
        accuracy_after: The robust accuracy after each attack in turn.
        passes: How many images went through the model, forward or backward, padding included.
        passes_after: The passes that the attacks had spent after each in turn.
        mean_accuracy: Under `rand`, the mean accuracy of 20 fresh draws at `adversarial`.
        channels_first: Whether `images` and `adversarial` are NCHW, as they were given.
        rounded_accuracy: The accuracy on `adversarial` rounded to 8 bits, as in a PNG.
        non_finite: How many clean images have non-finite logits.
        warnings: The checks that fired, by name.
        settings: The suite, its attacks' budgets, the seed and the precision.
    """

    images: np.ndarray
    labels: np.ndarray
    clean: np.ndarray
    robust: np.ndarray
    adversarial: np.ndarray
    predictions: np.ndarray
    adversarial_predictions: np.ndarray
    eps: float
    norm: str
    accuracy_after: dict[str, float]
    passes: int
    passes_after: dict[str, int]
    rounded_accuracy: float
    mean_accuracy: float | None
    non_finite: int
    warnings: dict[str, str]
    settings: dict[str, Any]
    channels_first: bool = False

    @property
    def count(self) -> int:
        return len(self.labels)

    @property
    def clean_accuracy(self) -> float:
        return float(self.clean.mean())

    @property
    def robust_accuracy(self) -> float:
        return float(self.robust.mean())

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson interval of the robust accuracy."""
        return wilson_interval(self.robust_accuracy, self.count)

    @property
    def by_class(self) -> dict[int, dict[str, float]]:
        """The `count`, `clean_accuracy` and `robust_accuracy` of each class that has images."""
        counts, clean, robust = (
            np.bincount(self.labels, weights) for weights in (None, self.clean, self.robust)
        )
        return {
            int(label): {
                "count": int(counts[label]),
                "clean_accuracy": float(clean[label] / counts[label]),
                "robust_accuracy": float(robust[label] / counts[label]),
            }
            for label in np.flatnonzero(counts)
        }

    def to_dict(self) -> dict[str, Any]:
        """Everything but the images, as JSON. `robust` has a 1 for each robust example."""
        names = (
            "clean_accuracy robust_accuracy interval count eps norm accuracy_after "
            "by_class passes passes_after rounded_accuracy mean_accuracy non_finite warnings "
            "settings"
        )
        verdicts = "".join(map(str, self.robust.astype(int)))
        return {**{name: getattr(self, name) for name in names.split()}, "robust": verdicts}

    def figure(self, count: int = 8) -> Any:
        """A few adversarial images beside their originals, as a Matplotlib figure."""
        from fgsm_jax.evaluation import pictures  # Matplotlib is slow to import.

        # Broken examples first, then robust ones, and last those that were never attacked.
        shown = np.argsort(self.robust + 2 * ~self.clean, kind="stable")[:count]
        channels = 1 if self.channels_first else 3
        return pictures.examples(
            (np.moveaxis(self.images[shown], channels, 3), self.predictions[shown]),
            (
                np.moveaxis(self.adversarial[shown], channels, 3),
                self.adversarial_predictions[shown],
            ),
            self.labels[shown],
        )

    def save(self, folder: files.PathLike) -> None:
        """Writes report.json, adversarial.npz (float32) and examples.png."""
        self.save_images(folder)
        files.write_json(files.absolute(folder) / "report.json", self.to_dict())

    def save_images(self, folder: files.PathLike) -> None:
        path = files.absolute(folder)
        arrays = {name: getattr(self, name) for name in ("adversarial", "labels", "robust")}
        files.write_arrays(path / "adversarial.npz", **arrays)
        self.figure().write(path / "examples.png")

    def _rows(self) -> list[tuple[str, str]]:
        ball = threat.Threat(self.norm, self.eps)
        steps = self.accuracy_after.items() if len(self.accuracy_after) > 1 else ()
        return [
            *([("reading", self.settings["reading"])] if "reading" in self.settings else []),
            ("images", f"{self.count} at {ball}"),
            ("clean", describe_accuracy(self.clean_accuracy, self.count)),
            *((f"after {name}", f"{share:.2%}") for name, share in steps),
            (self.settings["suite"], describe_accuracy(self.robust_accuracy, self.count)),
            *suite_rows(self.to_dict()),
            *class_rows(self.to_dict()),
            *(("warning", message) for message in self.warnings.values()),
        ]

    def __repr__(self) -> str:
        return text_table(self._rows())

    def _repr_html_(self) -> str:
        return html_table(self._rows())
