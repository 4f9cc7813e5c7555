"""Refuses settings that would have no effect on a run."""

from collections.abc import Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict

from fgsm_jax import parts
from fgsm_jax.config import fields, identity, presets, slots
from fgsm_jax.config.fields import FIELDS
from fgsm_jax.errors import InputError

_SHARED_BY_PARTS = ("noise", "fixed", "step_size", "steps", "project", "clip", "attack_mode")
_RESNET_ONLY = ("stem_size", "stem_pool", "unstrided_stage", "padding", "shortcut", "last_norm")
_ARCHITECTURE_FIELDS = [
    name for name in FIELDS if name.startswith("model.") and name != "model.init_from"
]


def check_unused_fields(config: ConfigDict, stated: Iterable[str] = ()) -> None:
    """Refuses a changed option of a part that a resolved config does not use.

    Args:
        stated: The fields that were given as flags. Each of these must have an effect too.
    """
    values = presets.to_flat(config)
    reasons = dict.fromkeys(fields.find_unused_options(values), "no part of this config uses it")
    if not values["data.extra"]:
        reasons["data.extra_share"] = "data.extra is not set"
    reasons |= {name: why for name, why in _explain_unused(values).items() if name in stated}
    for name, reason in sorted(reasons.items()):
        if values[name] != FIELDS[name].default:
            raise InputError(
                f"{name}={identity.show(name, values[name])} would have no effect, since {reason}."
            )


def check_architecture(
    config: ConfigDict, architecture: Mapping[str, Any], stated: Iterable[str] = ()
) -> None:
    """Refuses `model` fields of a resolved config that contradict `model.init_from`."""
    values = presets.to_flat(config)
    for name in _ARCHITECTURE_FIELDS:
        key, field, value = name.removeprefix("model."), FIELDS[name], values[name]
        default = field.derive(config) if field.derive else field.default
        is_set = name in stated or value != default
        if is_set and value != architecture.get(key, value):
            raise InputError(
                f"{name}={identity.show(name, value)} would have no effect, since the network in "
                f"model.init_from has {identity.show(name, architecture[key])}. Leave it out."
            )


def _explain_unused(values: Mapping[str, Any]) -> dict[str, str]:
    read = {use.field(name) for use in slots.uses(values) for name in parts.shared(use.part)}
    reasons = {
        f"method.{name}": "no part of this method reads it"
        for name in _SHARED_BY_PARTS
        if f"method.{name}" not in read
    }
    if values["method.step_size"] is not None or "method.step_size" in reasons:
        reasons["method.step_ratio"] = reasons.get("method.step_size", "method.step_size is set")
    if values["method.start"] != "mask":
        reasons["method.train_on_masked"] = "method.start is not mask"
    if not values["method.label_smoothing"]:
        reasons["method.smoothing_form"] = "method.label_smoothing is 0"
    if values["train.schedule"] != "step":
        reasons["train.milestones"] = "train.schedule is not step"
    if values["train.schedule"] in ("step", "constant") and not values["train.momentum_dip"]:
        reasons["train.peak"] = f"the {values['train.schedule']} schedule has no peak"
    if values["model.activation"] != "softplus" and not values["model.init_from"]:
        reasons["model.softplus_alpha"] = "model.activation is not softplus"
    if values["model.name"] == "cvt":
        reasons |= {f"model.{name}": "a cvt has no such choice" for name in _RESNET_ONLY}
    if parts.is_plugin(values["model.name"]):
        ignored = set(_ARCHITECTURE_FIELDS) - {"model.name"}
        reasons |= dict.fromkeys(ignored, "the model plug-in does not read it")
    return {name: reason for name, reason in reasons.items() if name not in read}
