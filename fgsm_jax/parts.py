"""Parts: plain functions whose keyword-only arguments are their options.

An argument with a default is the part's own option, and becomes the config field
`SECTION.PART_OPTION`. Its annotation gives its type and the docstring its help. An argument
without a default reads the field of that name in the part's section, which several parts share.
"""

import functools
import importlib
import inspect
import numbers
import re
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import flax.linen as nn
from flax import nnx

from fgsm_jax import kinds
from fgsm_jax.errors import InputError, blaming

Weight = Annotated[float, kinds.number()]
Share = Annotated[float, kinds.number(0, 1)]
LinfOnly = Literal["linf"]
"""The annotation of a `norm` argument, for a part that has no meaning under another norm."""


class Stateful(NamedTuple):
    """A part that remembers. Its state is sharded, saved and restored for it.

    Attributes:
        init: Takes the image shape and the number of classes, and returns a pytree of arrays.
        apply: Takes the step, the state and any options, and returns the part's value and the
            next state.
        per_example: If set, `init` describes one training example, and `apply` receives and
            returns a row for each example of the batch. Otherwise all devices share the
            state, and `apply` must return the same on each (see `Step.batch_mean`).
    """

    init: Callable[[tuple[int, ...], int], Any]
    apply: Callable[..., tuple[Any, Any]]
    per_example: bool = False


class Field(NamedTuple):
    """A config field. If its value is None, `derive` works one out from the rest of the config."""

    default: Any
    kind: kinds.Kind
    meaning: str
    derive: Callable[[Any], Any] | None = None


class _Derived(NamedTuple):
    function: Callable[[Any], Any]


def derived(function: Callable[[Any], Any]) -> Any:
    """The default of an option that follows other fields. `function` takes the config."""
    return _Derived(function)


def options(part: Any) -> dict[str, Field]:
    """A part's own options, by argument name."""
    found = {}
    for name, parameter in _keywords(part).items():
        derive = parameter.default.function if isinstance(parameter.default, _Derived) else None
        default = None if derive else parameter.default
        if _is_plain(default):
            kind = _kind(parameter.annotation, default)
            kind = kinds.optional(kind) if default is None else kind
            default = tuple(default) if isinstance(default, list) else default
            found[name] = Field(default, _keeping(default, kind), _help(part, name), derive)
    return found


def shared(part: Any) -> dict[str, tuple[Any, ...]]:
    """The shared fields that a part reads, each with the only values it accepts, if it says."""
    return {
        name: typing.get_args(each.annotation) * (typing.get_origin(each.annotation) is Literal)
        for name, each in _keywords(part).items()
        if each.default is inspect.Parameter.empty
    }


def bind(part: Any, values: Mapping[str, Any]) -> Any:
    """The part with its keyword arguments given."""
    if isinstance(part, Stateful):
        return part._replace(apply=bind(part.apply, values))
    return functools.partial(part, **values) if values else part


def is_plugin(value: Any) -> bool:
    """Whether a field's value is a user's object or its `module:name`, and no built-in name."""
    if not isinstance(value, str):
        return not isinstance(value, bool | None)
    module, _, function = value.partition(":")
    names = [*module.split("."), *function.split(".")]
    is_file = value.lower().endswith(".npz")
    return module != "tfds" and not is_file and all(name.isidentifier() for name in names)


def find(plugin: Any) -> Any:
    """The object that `module:name` names. An object is returned as it is."""
    if not isinstance(plugin, str):
        return plugin
    module, _, name = plugin.partition(":")
    with blaming(f"Importing the plug-in {plugin}"):
        found = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    if not kinds.is_part(found):
        raise InputError(f"The plug-in {plugin} is not a function.")
    return found


def name_of(plugin: Any) -> str:
    """A plug-in as `module:name`. A built-in name is returned as it is."""
    if isinstance(plugin, str):
        return plugin
    if isinstance(plugin, Stateful | functools.partial):
        return name_of(plugin.apply if isinstance(plugin, Stateful) else plugin.func)
    named = plugin if hasattr(plugin, "__qualname__") else type(plugin)
    return f"{named.__module__}:{named.__qualname__}"


def short_name(plugin: Any) -> str:
    """The word with which the fields of a part's options begin."""
    return re.sub(r"\W", "", re.split(r"[:.]", name_of(plugin))[-1]).lower().strip("_")


def _function(part: Any) -> Any:
    while isinstance(part, Stateful | functools.partial):
        part = part.apply if isinstance(part, Stateful) else part.func
    return part


def parameters(part: Any) -> Mapping[str, inspect.Parameter]:
    """The arguments of a part's function or class. A module that is already built has none."""
    function = _function(part)
    if inspect.isclass(function):
        function = function.__init__  # NNX's metaclass hides the signature of the class itself.
    elif isinstance(function, nn.Module | nnx.Module):
        return {}
    try:
        return inspect.signature(function, eval_str=True).parameters
    except NameError:  # An annotation that only type checkers can resolve.
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}


def _keywords(part: Any) -> dict[str, inspect.Parameter]:
    # What a partial has set is no option, and nor is what Flax gives every module.
    taken = {*getattr(part.apply if isinstance(part, Stateful) else part, "keywords", ())}
    if inspect.isclass(_function(part)):
        taken |= {"name", "parent"}
    return {
        name: each
        for name, each in parameters(part).items()
        if each.kind is each.KEYWORD_ONLY and name not in {*taken, "rngs"}
    }


def _keeping(default: Any, kind: kinds.Kind) -> kinds.Kind:
    """A function always gets its own default as it wrote it, whatever the annotation says."""

    def check(value: Any, name: str) -> Any:
        as_given = tuple(value) if isinstance(value, list) else value
        return default if _is_plain(value) and as_given == default else kind(value, name)

    return check


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_plain, value))
    return type(value) in (bool, int, float, str, type(None)) and value == value  # Not NaN.


def _kind(annotation: Any, default: Any) -> kinds.Kind:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated and callable(arguments[1]):
        return arguments[1]
    if origin is Literal:
        return kinds.one_of(*arguments)
    if origin in (typing.Union, types.UnionType):
        rest = [each for each in arguments if each is not type(None)]
        inner = _kind(rest[0], default) if len(rest) == 1 else kinds.literal
        return kinds.optional(inner) if len(rest) < len(arguments) else inner
    if isinstance(default, tuple | list) or tuple in (origin, annotation):
        length = len(arguments) if origin is tuple and ... not in arguments else None
        is_uniform = len(set(arguments) - {...}) == 1
        return kinds.several(_kind(arguments[0], None) if is_uniform else kinds.literal, length)
    by_type = {
        bool: kinds.switch,
        int: kinds.whole(-(2**31)),
        float: kinds.number(-float("inf")),
        str: lambda value, name: str(value),
    }
    if annotation in by_type:
        return by_type[annotation]
    # Without an annotation, `weight=1` may well be meant as any number.
    is_whole = isinstance(default, numbers.Integral) and not isinstance(default, bool)
    return kinds.any_number if is_whole else by_type.get(type(default), kinds.literal)


def _help(part: Any, option: str) -> str:
    """The option's entry under the docstring's `Args:`."""
    text = inspect.getdoc(_function(part)) or ""
    entry = re.search(rf"^( +){option}(?: \(.*\))?: *(.*(?:\n\1 +.*)*)", text, re.MULTILINE)
    return " ".join(entry[2].split()) if entry else ""
