"""Named changes to the default config."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from fgsm_jax import methods, threat
from fgsm_jax.config import fields, slots
from fgsm_jax.config.fields import FIELDS
from fgsm_jax.errors import InputError, unknown
from fgsm_jax.training import optimizers

_IMAGENET_RESNET: dict[str, Any] = {
    "model.name": "resnet",
    "model.stem_size": 7,
    "model.first_stride": 2,
    "model.stem_pool": 3,
    "model.unstrided_stage": None,
}


def _train(**fields: Any) -> dict[str, Any]:
    return {f"train.{name}": value for name, value in fields.items()}


PRESETS: dict[str, dict[str, Any]] = {
    "wrn": {"model.name": "wide_resnet", "model.width": 160, "model.blocks": (5, 5, 5)},
    "resnet18": {"model.name": "resnet"},
    "imagenet_resnet18": _IMAGENET_RESNET,
    "imagenet_resnet34": _IMAGENET_RESNET | {"model.blocks": (3, 4, 6, 3)},
    "imagenet_resnet50": _IMAGENET_RESNET
    | {"model.blocks": (3, 4, 6, 3), "model.bottleneck": True},
    "cvt": {
        "model.name": "cvt",
        "model.width": 256,
        "model.blocks": (7,),
        "model.first_stride": 4,
        **_train(optimizer="adamw", learning_rate=5e-4, weight_decay=0.03),
        **_train(schedule="cosine", peak=0.05),
    },
    "speedrun_net": {
        "model.width": 88,
        "model.blocks": (2, 2, 2),
        "model.first_stride": 2,
        "model.unstrided_stage": None,
        "model.activation": "silu",
        "model.head": "flat",
    },
    "cifar100": {"data.name": "cifar100"},
    "digits": {"data.name": "digits", "data.augment": False},
    "l2": {"norm": "l2", "eps": 0.5},
    "str2": {"model.first_stride": 2},
    "smooth": {"model.activation": "softplus"},
    **methods.PRESETS,
    **optimizers.PRESETS,
    "ema": _train(average_window=0.05),
    "label_smoothing": {"method.label_smoothing": 0.4},
    "short": _train(epochs=30, schedule="cyclic", learning_rate=0.2, peak=0.5, momentum_dip=0.1),
    "one_cycle": _train(
        epochs=100, schedule="one_cycle", peak=0.3, momentum=0.95, momentum_dip=0.1
    ),
}


def compose(*names: str) -> ConfigDict:
    """The default config with presets applied. Their order does not matter.

    The default is PreActResNet-18 on CIFAR-10 with plain FGSM and the paper's recipe. Fields
    can be set afterwards, and are checked when the config is used.

    Example:
        >>> config = compose("wrn", "str2", "smooth")
        >>> config.eps = "16/255"
    """
    changes: dict[str, Any] = {}
    setters: dict[str, str] = {}
    losses: set[str] = set()
    for name in names:
        if name not in PRESETS:
            raise unknown("preset", name, PRESETS)
        for field, value in PRESETS[name].items():
            if field == "method.losses":
                losses.update(value)
            elif changes.setdefault(field, value) != value:
                raise InputError(
                    f"The presets {setters[field]} and {name} contradict each other: they set "
                    f"{field} to {changes[field]!r} and {value!r}."
                )
            setters.setdefault(field, name)
    values = {name: field.default for name, field in FIELDS.items()}
    return from_flat(values | changes | {"method.losses": tuple(sorted(losses))})


class _Section(ConfigDict):
    """A locked section of a config, which takes the options of the plug-ins that it holds."""

    def __setitem__(self, key: str, value: Any) -> None:
        if self.is_locked and key not in self and self._has_option(key):
            with self.unlocked():
                return super().__setitem__(key, value)
        return super().__setitem__(key, value)

    def _has_option(self, key: str) -> bool:
        # A copy of a section keeps only its fields, so they tell which section it is.
        sections = {name.partition(".")[0] for name in slots.BUILT_IN}
        section = max(sections, key=lambda each: sum(f"{each}.{name}" in FIELDS for name in self))
        held = {f"{section}.{name}": value for name, value in self.items()}
        return f"{section}.{key}" in fields.of_plugins(held)


def from_flat(values: Mapping[str, Any]) -> ConfigDict:
    # Not type safe, so that a float field takes "8/255" and a name takes a function.
    config = ConfigDict(type_safe=False)
    for name, value in values.items():
        section, _, field = name.rpartition(".")
        if section and section not in config:
            config[section] = _Section(type_safe=False)
        (config[section] if section else config)[field] = value
    return config.lock()


def to_flat(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            values |= {f"{name}.{field}": inner for field, inner in value.items()}
        else:
            values[name] = value
    return values


def override(config: ConfigDict, changes: Mapping[str, Any]) -> ConfigDict:
    """A copy of `config` with changes by dotted name, such as `{"train.epochs": 2}`."""
    before = to_flat(config)
    values = before | {name: checked(name, changes[name]) for name in changes if name in FIELDS}
    if changes.keys() - FIELDS.keys() or changes.keys() & slots.BUILT_IN.keys():
        own = fields.of_plugins(values)
        # A plug-in that has been replaced takes its options with it.
        if before.keys() - FIELDS.keys():
            for name in fields.of_plugins(before).keys() - own.keys():
                values.pop(name, None)
        # So does a built-in part.
        replaced = fields.find_unused_options(values) - fields.find_unused_options(before)
        values |= {name: FIELDS[name].default for name in replaced - changes.keys()}
        values |= {
            name: checked(name, changes[name], own) for name in changes if name not in FIELDS
        }
    has_new_norm = "norm" in changes and changes["norm"] != before.get("norm")
    if has_new_norm and "eps" not in changes and values["eps"] == threat.DEFAULT_EPS:
        values["eps"] = threat.DEFAULT_EPS  # `resolve` takes this very object for an unstated eps.
    for name in changes.keys() & {"eps", "method.step_size"}:
        if values[name] is not None:
            threat.parse_radius(values[name], name, threat.parse_norm(values["norm"]))
    return from_flat(values)


def has_field(config: ConfigDict, name: str) -> bool:
    return name in FIELDS or name in fields.of_plugins(to_flat(config))


def checked(name: str, value: Any, others: Mapping[str, Any] | None = None) -> Any:
    """A value in its standard form. `others` are the fields of the config's plug-ins."""
    known = FIELDS | dict(others or {})
    if name not in known:
        raise unknown("config field", name, known)
    return known[name].kind(value, name)
