"""A user's model, in Flax Linen or NNX, behind the one interface that `Network` calls."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
from flax import nnx

from fgsm_jax import parts
from fgsm_jax.devices import BATCH_AXIS
from fgsm_jax.errors import InputError, blaming

_TRAIN_FLAGS = ("train", "training", "is_training")
_EVAL_FLAGS = ("deterministic", "use_running_average", "inference")


def module(plugin: Any, num_classes: int) -> Any:
    """Takes a module, or a function to one from the number of classes (and NNX's `rngs`)."""
    subject = f"The model plug-in {parts.name_of(plugin)}"
    with blaming(subject, "It takes the number of classes."):
        if isinstance(plugin, nn.Module | nnx.Module):
            made = plugin
        elif "rngs" in parts.parameters(plugin):
            return NNX(lambda key: plugin(num_classes, rngs=nnx.Rngs(key)))
        else:
            made = plugin(num_classes)
    if isinstance(made, nnx.Module):
        definition, state = nnx.split(made)
        return NNX(lambda _: nnx.merge(definition, jax.tree.map(lambda leaf: leaf, state)))
    if not isinstance(made, nn.Module):
        raise InputError(f"{subject} must return a Flax Linen or NNX module, not {made!r}.")
    return made


@dataclasses.dataclass(frozen=True, eq=False)
class NNX:
    """Gives an NNX module Linen's `init` and `apply`. State other than parameters is statistics."""

    build: Callable[[jax.Array], nnx.Module]

    @functools.cached_property
    def _layout(self) -> tuple[Any, Any]:
        # Built for real, since older versions of NNX take a plain array for part of the structure.
        with jax.ensure_compile_time_eval():
            return nnx.split(self.build(jax.random.key(0)))

    def __getattr__(self, name: str) -> Any:
        if name == "first_layer":  # `Network` asks whether there is one.
            return nnx.merge(*self._layout).first_layer
        raise AttributeError(name)

    def init(self, key: jax.Array, images: jax.Array, train: bool) -> dict[str, Any]:
        return _collections(self.build(key))

    def apply(
        self,
        variables: Mapping[str, Any],
        images: jax.Array,
        train: bool = False,
        mutable: Any = False,
        rngs: Mapping[str, jax.Array] | None = None,
        method: str = "__call__",
    ) -> Any:
        model = self._with(variables, (rngs or {}).get("dropout", jax.random.key(0)))
        model.train() if train else model.eval()
        if train:  # Then any number of devices computes the same.
            model.set_attributes(nnx.BatchNorm, axis_name=BATCH_AXIS, raise_if_not_found=False)
        function = getattr(model, method)
        flags = dict.fromkeys(_TRAIN_FLAGS, train) | dict.fromkeys(_EVAL_FLAGS, not train)
        mode = {
            name: flags[name] for name in inspect.signature(function).parameters if name in flags
        }
        output = function(images, **mode)
        return (output, _collections(model)) if mutable else output

    def _with(self, variables: Mapping[str, Any], key: jax.Array) -> Any:
        definition, shapes = self._layout
        values, filled = {**variables["params"], **variables["batch_stats"]}, []
        for number, (path, variable) in enumerate(nnx.to_flat_state(shapes)):
            if isinstance(variable, nnx.RngKey):
                value = jax.random.fold_in(key, number)
            elif isinstance(variable, nnx.RngCount):
                value = jax.numpy.uint32(0)
            elif isinstance(variable, nnx.Variable):
                value = values[_name(path)]
            else:  # A plain array is a constant. The copy forgets the mesh that it was built under.
                value = jax.numpy.asarray(jax.device_get(variable))
            filled.append(
                (path, variable.replace(value) if hasattr(variable, "replace") else value)
            )
        return nnx.merge(definition, nnx.from_flat_state(filled))


def _collections(model: nnx.Module) -> dict[str, Any]:
    found: dict[str, Any] = {"params": {}, "batch_stats": {}}
    for path, variable in nnx.to_flat_state(nnx.state(model)):
        if isinstance(variable, nnx.Variable) and not isinstance(variable, nnx.RngState):
            collection = "params" if isinstance(variable, nnx.Param) else "batch_stats"
            found[collection][_name(path)] = variable[...]
    return found


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))
