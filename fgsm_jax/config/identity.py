"""A run's identity: the fields that change its weights."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from ml_collections import ConfigDict

from fgsm_jax import files, kinds, parts, threat
from fgsm_jax.config import fields, presets, slots
from fgsm_jax.config.fields import FIELDS

_FREE = ("eval.", "data.dir", "data.stream", "train.checkpoint_seconds", "monitor.stop_on_collapse")
_LONGEST_SUFFIX = 60
_DEFAULTS = files.as_read({name: field.default for name, field in FIELDS.items()})


def as_json(config: ConfigDict) -> dict[str, Any]:
    """Every field of a resolved config by its dotted name, with plug-ins by theirs."""
    return files.as_read(_renamed(presets.to_flat(config), parts.name_of))


def plugin_defaults(config: ConfigDict) -> dict[str, Any]:
    own = fields.of_plugins(presets.to_flat(config))
    return files.as_read({name: option.default for name, option in own.items()})


def of(values: Mapping[str, Any]) -> dict[str, Any]:
    """The identifying fields of `as_json`'s result. Fields newer than it take their defaults."""
    values = _DEFAULTS | dict(values)
    # A field counts only where it is used, so a new default elsewhere changes no run.
    idle = fields.find_unused_options(values)
    if not values["data.extra"]:
        idle.add("data.extra_share")
    if values["method.start"] != "mask":
        idle.add("method.train_on_masked")
    return {name: x for name, x in values.items() if not (name in idle or name.startswith(_FREE))}


def without_plugin_names(values: Mapping[str, Any]) -> dict[str, Any]:
    """For when plug-ins are compared by what they compute, so that they may be renamed."""
    return _renamed(values, lambda name: "a plug-in" if ":" in name else name)


def drop_plugin_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """For when plug-ins are known to compute the same, which covers their options."""
    return {name: value for name, value in values.items() if name in FIELDS}


def _renamed(values: Mapping[str, Any], rename: Callable[[Any], str]) -> dict[str, Any]:
    def named(value: Any) -> Any:
        if type(value) in (tuple, list):
            return list(map(named, value))
        return value if isinstance(value, bool | None) else rename(value)

    return {**values, **{slot: named(values[slot]) for slot in slots.BUILT_IN}}


def differences(mine: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, Any]:
    return {name: mine.get(name) for name in {**mine, **other} if mine.get(name) != other.get(name)}


def show(name: str, value: Any) -> str:
    if name in ("eps", "method.step_size") and value is not None:
        short = threat.format_radius(value)
        return short if threat.parse_radius(short, norm=None) == value else repr(value)
    if kinds.is_part(value):
        return parts.short_name(value)
    is_several = isinstance(value, list | tuple)
    return ",".join(show(name, each) for each in value) if is_several else str(value)


def suffix(config: ConfigDict, base: ConfigDict) -> str:
    """A folder name's ending for how `config` differs from `base`: readable, then a hash."""
    # A run keeps its folder whether its data chose crop and flip or the user did.
    mine, theirs = (of(as_json(each)) for each in (config, base))
    for values in (mine, theirs):
        values["data.augment"] = values["data.augment"] is None or values["data.augment"]
        values["data.interleave"] = bool(values["data.interleave"])
        # Turning the crop off is one change, and does not name the crop's option too.
        values.setdefault("data.crop_flip_shift", _DEFAULTS["data.crop_flip_shift"])
    changes = differences(mine, plugin_defaults(config) | theirs)
    if not changes:
        return ""
    words = "-".join(
        f"{name.rpartition('.')[2]}={show(name, value)}" for name, value in changes.items()
    )
    return f"-{folder_name(words)}-{files.digest(changes)[:8]}"


def folder_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9=.,_-]", "_", text)[:_LONGEST_SUFFIX]
