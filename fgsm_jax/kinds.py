"""Kinds of config value. Each takes a Python value or a flag's text, and checks it."""

import ast
import math
import numbers
import os
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from fgsm_jax import threat
from fgsm_jax.errors import InputError, unknown

Kind = Callable[[Any, str], Any]
"""Takes a value and its field's name, and returns the value in its standard form."""

norm: Kind = threat.parse_norm


def radius(value: Any, name: str) -> float:
    """A distance in any norm. The config as a whole is checked against its own."""
    return threat.parse_radius(value, name, norm=None)


def whole(least: int, most: int = 2**31 - 1) -> Kind:
    def check(value: Any, name: str) -> int:
        parsed = _literal(value)
        is_whole = isinstance(parsed, numbers.Integral) and not isinstance(parsed, bool)
        if not (is_whole and least <= parsed <= most):
            raise InputError(
                f"{name} must be a whole number from {least} to {most}, not {value!r}."
            )
        return int(parsed)

    return check


def number(least: float = 0, most: float = math.inf) -> Kind:
    def check(value: Any, name: str) -> float:
        try:
            parsed = float(Fraction(str(value)))
        except (ValueError, ZeroDivisionError, OverflowError):
            parsed = math.inf if str(value) == "inf" and least == -math.inf else math.nan
        if not least <= parsed <= most:
            bounds = (
                f" from {least:g} to {most:g}" if most < math.inf else f" of at least {least:g}"
            )
            raise InputError(
                f"{name} must be a number{bounds * (least > -math.inf)}, not {value!r}."
            )
        return parsed

    return check


def any_number(value: Any, name: str) -> float:
    parsed = _literal(value)
    return parsed if type(parsed) is int else number(-math.inf)(value, name)


def literal(value: Any, name: str) -> Any:
    """Whatever a flag's text spells in Python, or else that text."""
    return _literal(value)


def switch(value: Any, name: str) -> bool:
    word = str(value).lower()
    if word not in ("true", "false", "1", "0"):
        raise InputError(f"{name} must be true or false, not {value!r}.")
    return word in ("true", "1")


def text(value: Any, name: str) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise InputError(f"{name} must be a name or a path, not {value!r}.")
    return os.fspath(value)


def choice(*names: str) -> Kind:
    def check(value: Any, name: str) -> str:
        if not isinstance(value, str) or value not in names:
            raise unknown(name, value, names)
        return value

    return check


def one_of(*values: Any) -> Kind:
    by_text = {str(value): value for value in values}
    return lambda value, name: by_text[choice(*by_text)(str(value), name)]


def is_part(value: Any) -> bool:
    """A function, or a pair of them such as a `Stateful` or an Optax transformation."""
    return callable(value) or callable(getattr(value, "init", None))


def or_plugin(kind: Kind) -> Kind:
    """Also accepts a user's function, or its `module:function` name."""

    def check(value: Any, name: str) -> Any:
        is_named = isinstance(value, str) and ":" in value
        return value if is_named or is_part(value) else kind(value, name)

    return check


def optional(kind: Kind) -> Kind:
    return lambda value, name: None if str(value).lower() == "none" else kind(value, name)


optional_switch = optional(switch)


def several(kind: Kind, length: int | None = None) -> Kind:
    """A tuple, which a flag writes as `a,b`, or as in Python."""

    def check(value: Any, name: str) -> tuple[Any, ...]:
        items = _literal(value)
        if isinstance(items, str):
            items = [item.strip() for item in items.strip("()[]").split(",") if item.strip()]
        elif is_part(items) or not isinstance(items, Sequence | np.ndarray):
            items = [items]
        if length is not None and len(items) != length:
            raise InputError(f"{name} must hold {length} values, not {value!r}.")
        return tuple(kind(item, name) for item in items)

    return check


def _literal(value: Any) -> Any:
    try:
        return ast.literal_eval(value) if isinstance(value, str) else value
    except (ValueError, SyntaxError):
        return value
