"""Gives each part of a resolved config its options."""

import functools
from collections.abc import Mapping
from typing import Any

import optax
from flax import nnx
from ml_collections import ConfigDict

from fgsm_jax import parts
from fgsm_jax.config import presets, resolve, slots
from fgsm_jax.config.fields import FIELDS
from fgsm_jax.errors import InputError, blaming
from fgsm_jax.methods import Method, losses
from fgsm_jax.training.schedules import Schedule


def bound(use: slots.Use, config: ConfigDict, computed: Mapping[str, Any] | None = None) -> Any:
    values = presets.to_flat(config) | {"method.step_size": resolve.step_size(config)}
    values |= computed or {}
    shared = {
        name: values[name if name in values else use.field(name)] for name in parts.shared(use.part)
    }
    own = {
        name: values[field]
        for name, (field, _) in use.options().items()
        # A plug-in that is named like a built-in part keeps its own defaults.
        if field in values and not (use.is_plugin and field in FIELDS)
    }
    return parts.bind(use.part, shared | own)


def held(config: ConfigDict, slot: str) -> list[slots.Use]:
    return [use for use in slots.uses(presets.to_flat(config)) if use.slot == slot]


def single(config: ConfigDict, slot: str) -> Any:
    return bound(held(config, slot)[0], config)


def method(config: ConfigDict) -> Method:
    def named(slot: str) -> dict[str, slots.Use]:
        # A plug-in's name may differ between a notebook and a file, but its position does not.
        uses = enumerate(held(config, slot), start=1)
        return {f"plug-in {at}" if use.is_plugin else use.value: use for at, use in uses}

    fields, added = config.method, named("method.losses")
    terms = {name: bound(use, config) for name, use in added.items()}
    if fields.cross_entropy_at != "nowhere":
        cross_entropy = functools.partial(losses.cross_entropy, at=fields.cross_entropy_at)
        terms = {"cross_entropy": cross_entropy, **terms}
    titles = {name: parts.short_name(use.value) for name, use in added.items() if use.is_plugin}
    taken = [*terms, *titles.values()]
    return Method(
        augmentations={name: bound(use, config) for name, use in named("data.augment").items()},
        start=single(config, "method.start"),
        attack=single(config, "method.attack"),
        weights=single(config, "method.weights"),
        losses=terms,
        titles={n: title + n[-1] * (taken.count(title) > 1) for n, title in titles.items()},
        label_smoothing=fields.label_smoothing,
        smoothing_form=fields.smoothing_form,
        all_passes_move_statistics=fields.all_passes_move_statistics,
    )


def optimizer(config: ConfigDict, num_examples: int) -> tuple[Any, optax.Schedule | None]:
    """The Optax transformation, and its learning rate unless it came with one of its own."""
    train, (use,) = config.train, held(config, "train.optimizer")
    settings = _settings_for(use, config)
    if not callable(use.part):
        return use.part, None
    steps = max(num_examples // train.batch_size, 1)
    course = Schedule(train.schedule, steps, train.epochs, train.milestones, train.peak)

    def learning_rate(count: Any) -> Any:
        return train.learning_rate * course.factor(count)

    def momentum(count: Any) -> Any:
        return train.momentum - train.momentum_dip * course.height(count)

    is_pretrained = bool(config.model.init_from) or isinstance(config.model.name, nnx.Module)
    computed = dict(zip(resolve.COMPUTED, (momentum, course.factor, is_pretrained), strict=True))
    subject = f"The optimiser {parts.name_of(use.value)}"
    with blaming(subject, "It takes the learning rate, which is a schedule."):
        made = bound(use, config, computed)(learning_rate, **settings)
    if not (hasattr(made, "init") and hasattr(made, "update")):
        raise InputError(f"{subject} must return an Optax transformation, not {made!r}.")
    return made, learning_rate


def _settings_for(use: slots.Use, config: ConfigDict) -> dict[str, float]:
    """Optax's own functions take these as ordinary arguments. None may be set to no effect."""
    arguments = parts.parameters(use.part) if callable(use.part) else {}
    given = {}
    for name in ("weight_decay", "momentum") if use.is_plugin else ():
        value, is_fixed = config.train[name], name in getattr(use.part, "keywords", ())
        if name in arguments and not is_fixed and name not in parts.options(use.part):
            given[name] = value
        elif (
            value not in (0, FIELDS[f"train.{name}"].default)
            and f"{name}_schedule" not in arguments
        ):
            raise InputError(
                f"train.{name}={value} would have no effect, since the optimiser "
                f"{parts.name_of(use.value)} does not take `{name}` from the config."
            )
    return given
