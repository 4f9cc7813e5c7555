"""Checks a whole config, and fills in the fields whose defaults follow from others."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from fgsm_jax import parts
from fgsm_jax.config import fields, presets, slots
from fgsm_jax.config.fields import FIELDS
from fgsm_jax.errors import InputError
from fgsm_jax.models.architecture import CVT_HEADS
from fgsm_jax.threat import DEFAULT_EPS, Threat, parse_radius, parse_with_default

_MOST_STAGES = 6
COMPUTED = ("train.momentum_schedule", "train.rate_factor", "train.is_pretrained")
"""Values that a part can ask for as if they were shared fields."""


def resolve(
    config: ConfigDict | Mapping[str, Any], architecture: Mapping[str, Any] | None = None
) -> ConfigDict:
    """A checked copy of `config` in standard form. Fields that it lacks take their defaults.

    Args:
        architecture: The fields of the network in `model.init_from`, which derived defaults
            follow. Until it is given, a fine-tuning config leaves those defaults None.
    """
    if not isinstance(config, ConfigDict | Mapping):
        raise InputError(f"A config comes from fgsm_jax.compose(...), and this is {config!r}.")
    given = presets.to_flat(config)
    values = {name: presets.checked(name, given.get(name, FIELDS[name].default)) for name in FIELDS}
    # Identity tells the untouched default from a radius of 8/255 that the user chose.
    if given.get("eps", DEFAULT_EPS) is DEFAULT_EPS:
        parse_with_default(values["norm"], None)
    values["method.losses"] = tuple(dict.fromkeys(values["method.losses"]))
    own = fields.of_plugins(values)
    values |= {name: option.default for name, option in own.items()}
    values |= {
        name: presets.checked(name, given[name], own) for name in given.keys() - FIELDS.keys()
    }

    resolved, unused = presets.from_flat(values), fields.find_unused_options(values)
    loaded = {f"model.{name}": value for name, value in (architecture or {}).items()}
    is_deferred = bool(values["model.init_from"]) and architecture is None
    for name, field in (FIELDS | own).items():
        section, _, key = name.partition(".")
        is_ready = section == "model" or not is_deferred
        if field.derive and values[name] is None and name not in unused and is_ready:
            basis = resolved
            if loaded and section != "model":
                basis = presets.from_flat(presets.to_flat(resolved) | loaded)
            resolved[section][key] = field.derive(basis)
    _check(resolved)
    for use in slots.uses(values):
        _check_part(use, values, unused)
    return resolved


def threat(config: ConfigDict) -> Threat:
    return Threat.parse(config.norm, config.eps)


def step_size(config: ConfigDict) -> float:
    """The training attack's step on the pixel scale."""
    given = config.method.step_size
    return config.method.step_ratio * config.eps if given is None else given


def _check_part(use: slots.Use, values: Mapping[str, Any], unused: set[str]) -> None:
    subject = f"{parts.name_of(use.value)} in {use.slot}"
    for name, allowed in parts.shared(use.part).items():
        field = name if name in values else use.field(name)
        if field not in values and field not in COMPUTED:
            raise InputError(f"The option {name} of {subject} needs a default: no {field} exists.")
        if allowed and values[field] not in allowed:
            raise InputError(
                f"{subject} has no meaning with {field}={values[field]}. It needs "
                f"{' or '.join(map(str, allowed))}."
            )
    for name, (field, _) in use.options().items() if use.is_plugin else ():
        if field in unused and values[field] != FIELDS[field].default:
            raise InputError(
                f"{field} belongs to a built-in part, and not to the option {name} of {subject}. "
                "Give your function another name."
            )


def _check(config: ConfigDict) -> None:
    model, method, train = config.model, config.method, config.train
    is_cvt = model.name == "cvt"
    threat(config)
    if method.step_size is not None:
        parse_radius(method.step_size, "method.step_size", config.norm)
    faults = {
        "A cvt cannot have model.head=flat.": model.head == "flat" and model.name == "cvt",
        "Only a resnet can have model.bottleneck.": model.bottleneck and model.name != "resnet",
        f"model.blocks must hold 1 to {_MOST_STAGES} stages.": not 1
        <= len(model.blocks)
        <= _MOST_STAGES,
        "In a cvt, model.blocks is one number: the depth.": is_cvt and len(model.blocks) != 1,
        f"In a cvt, model.width must be a multiple of {CVT_HEADS}.": is_cvt
        and model.width % CVT_HEADS,
        f"model.unstrided_stage is past the last of the {len(model.blocks)} stages.": (
            (model.unstrided_stage or 2) > max(len(model.blocks), 2)
        ),
        "With method.cross_entropy_at=nowhere, method.losses cannot be empty.": (
            method.cross_entropy_at == "nowhere" and not method.losses
        ),
        "The elle and elle_adaptive losses contradict each other; keep one.": (
            "elle" in method.losses and "elle_adaptive" in method.losses
        ),
        "train.momentum_dip cannot exceed train.momentum.": train.momentum_dip > train.momentum,
        "data.crop_fraction and data.interpolation need a data.image_size.": (
            not config.data.image_size
            and (config.data.crop_fraction or config.data.interpolation != "bicubic")
        ),
        "eval.split=validation needs a data.validation_size.": (
            config.eval.split == "validation" and not config.data.validation_size
        ),
        "eval.checkpoint=best and monitor.stop_on_collapse need a monitor.size above 0.": (
            not config.monitor.size
            and (config.eval.checkpoint == "best" or config.monitor.stop_on_collapse)
        ),
    }
    for message, is_at_fault in faults.items():
        if is_at_fault:
            raise InputError(message)
