"""The config fields that hold parts, and the fields that those parts' options become."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fgsm_jax import methods, parts
from fgsm_jax.parts import Field
from fgsm_jax.training import optimizers

BUILT_IN: dict[str, Mapping[str, Any]] = {
    "data.name": {},
    "data.extra": {},
    "data.augment": methods.AUGMENTATIONS,
    "model.name": {},
    "method.start": methods.STARTS,
    "method.attack": methods.ATTACKS,
    "method.weights": methods.WEIGHT_PERTURBATIONS,
    "method.losses": methods.LOSSES,
    "train.optimizer": optimizers.OPTIMIZERS,
}
"""Each field that can hold a part, with the built-in parts that it takes by name."""


class Use(NamedTuple):
    """One part of a config: its field, its place if that holds several, and the field's value."""

    slot: str
    position: int | None
    value: Any

    @property
    def label(self) -> str:
        return self.slot if self.position is None else f"{self.slot}[{self.position}]"

    @property
    def is_plugin(self) -> bool:
        return parts.is_plugin(self.value)

    @property
    def part(self) -> Any:
        is_built_in = isinstance(self.value, str) and self.value in BUILT_IN[self.slot]
        return BUILT_IN[self.slot][self.value] if is_built_in else parts.find(self.value)

    def field(self, name: str) -> str:
        return f"{self.slot.partition('.')[0]}.{name}"

    def options(self) -> dict[str, tuple[str, Field]]:
        """For each option, the name of its field and its description."""
        prefix = parts.short_name(self.value)
        return {
            name: (self.field(f"{prefix}_{name}"), option)
            for name, option in parts.options(self.part).items()
        }


def uses(values: Mapping[str, Any]) -> Iterator[Use]:
    """The parts in a config's values, which are by dotted name."""
    for slot, built_in in BUILT_IN.items():
        held: Any = values.get(slot)
        if slot == "data.augment" and held in (True, None):
            held = ("crop_flip",)
        is_several = type(held) in (tuple, list)
        for position, value in enumerate(held if is_several else [held]):
            if parts.is_plugin(value) or value in built_in:
                yield Use(slot, position if is_several else None, value)


def built_in_options() -> dict[str, Field]:
    """The fields of every built-in part, whether or not a config uses it."""
    return {
        field: option
        for slot, built_in in BUILT_IN.items()
        for name in built_in
        for field, option in Use(slot, None, name).options().values()
    }
