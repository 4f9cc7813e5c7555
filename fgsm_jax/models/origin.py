"""What is known about where a classifier's weights came from. It travels with them."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Reading:
    """How the forward pass of an imported checkpoint, which its keys do not show, was settled.

    Attributes:
        weights: Which set of weights in the file this is, in words.
        stated: The choices that the user or the file made. The others are assumptions.
        lacking: The choices with no usual answer that nobody has made yet.
        misfit: Its distance from the batch-norm statistics, once it has been measured.
        accepted: Whether the user accepted a misfit that would have been refused.
    """

    weights: str = "the only set"
    stated: tuple[str, ...] = ()
    lacking: tuple[str, ...] = ()
    misfit: float | None = None
    accepted: bool = False


@dataclasses.dataclass(frozen=True)
class Origin:
    """The history of a set of weights, as far as it bears on evaluating them.

    Attributes:
        collapse_epoch: When the catastrophic overfitting that these weights show began.
        data_set: Names the data set that they were trained on, by the hash of its test images.
        held_out: The hash of the validation images, if training never saw them.
        reading: Set for an imported checkpoint.
        earlier: Further pairs like `data_set` and `held_out`: this run's `Dataset.source_split`,
            and those of each run that these weights were fine-tuned from.
        class_names: What each logit stands for, if the training data named its classes.
    """

    collapse_epoch: int | None = None
    data_set: str | None = None
    held_out: str | None = None
    reading: Reading | None = None
    earlier: tuple[tuple[str | None, str | None], ...] = ()
    class_names: tuple[str, ...] = ()

    @property
    def trainings(self) -> tuple[tuple[str | None, str | None], ...]:
        return (*self.earlier, (self.data_set, self.held_out)) if self.data_set else self.earlier

    def has_seen(self, data_set: str, validation: str | None) -> bool:
        """Whether training on this data set is known not to have spared these images."""
        return any(used == data_set and held != validation for used, held in self.trainings)

    def warnings(self) -> dict[str, str]:
        found = {}
        if self.collapse_epoch is not None:
            found["collapsed"] = (
                f"These weights show catastrophic overfitting, from epoch {self.collapse_epoch}."
            )
        if self.reading and self.reading.accepted:
            found["misfit_accepted"] = (
                "The checkpoint's batch-norm statistics do not fit these images (misfit "
                f"{self.reading.misfit:.2f}), so it may not be the network that was trained."
            )
        return found

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Origin":
        def frozen(value: Any) -> Any:
            if isinstance(value, Mapping):
                return Reading(**{name: frozen(each) for name, each in value.items()})
            return tuple(map(frozen, value)) if isinstance(value, list) else value

        return cls(**{name: frozen(value) for name, value in fields.items()})
