"""What a JAX function's trace shows: a hash of what it computes, and a count of its arithmetic."""

import hashlib
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from fgsm_jax import files

# These name or schedule an operation, and do not change its value.
_COSMETIC = re.compile(r"name|unroll|inline|donated_invars|.*sharding.*|.*layouts|.*mesh|.*_thunk")
_OPAQUE_PRIMITIVES = {"pure_callback", "io_callback", "buffer_callback", "ffi_call"}


def digest(function: Callable[..., Any], *arguments: Any) -> str | None:
    """Equal for functions that trace alike, whatever their names, comments and side effects.

    Returns:
        None if the result depends on host code, such as a `jax.pure_callback`.
    """
    hasher = hashlib.sha256()
    # A new lambda each time, since JAX would otherwise reuse an earlier trace.
    for word in _words(jax.make_jaxpr(lambda *given: function(*given))(*arguments)):
        if word in _OPAQUE_PRIMITIVES:
            return None
        hasher.update(f"{word}\n".encode())
    return hasher.hexdigest()[:16]


def count_constant_bytes(value: Any) -> int:
    """Returns the size of the arrays that a traced function closes over, at any depth."""
    if isinstance(value, tuple | list):
        return sum(map(count_constant_bytes, value))
    if not isinstance(value, core.ClosedJaxpr | core.Jaxpr):
        return 0
    constants = getattr(value, "consts", ())
    return sum(getattr(constant, "nbytes", 0) for constant in constants) + sum(
        count_constant_bytes([*equation.params.values()]) for equation in value.eqns
    )


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, core.ClosedJaxpr):
        yield from _program(value.jaxpr, value.consts)
    elif isinstance(value, core.Jaxpr):
        yield from _program(value, [])
    elif isinstance(value, Mapping):
        for name in sorted(value, key=str):
            if not _COSMETIC.fullmatch(str(name)):
                yield str(name)
                yield from _words(value[name])
    elif isinstance(value, tuple | list | set | frozenset):
        yield f"{len(value)} items"
        for item in sorted(value, key=repr) if isinstance(value, set | frozenset) else value:
            yield from _words(item)
    elif hasattr(value, "dtype") and hasattr(value, "__array__") and not isinstance(value, type):
        yield files.digest(value)
    else:
        # A derivative rule is a Python function. It shows where the trace differentiates.
        yield "function" if callable(value) else re.sub(r" at 0x\w+", "", repr(value))


def _program(jaxpr: core.Jaxpr, constants: Any) -> Iterator[str]:
    held = dict(zip(jaxpr.constvars, constants, strict=False))
    numbers = {variable: at for at, variable in enumerate(jaxpr.invars)}

    def operands(atoms: Any) -> Iterator[str]:
        for atom in atoms:
            if isinstance(atom, core.Literal):
                yield files.digest(np.asarray(atom.val), atom.aval.str_short())
            elif atom in held:
                yield files.digest(held[atom])
            else:
                yield f"{numbers.setdefault(atom, len(numbers))}: {atom.aval.str_short()}"

    for equation in _live(jaxpr):
        yield equation.primitive.name
        yield from operands([*equation.invars, *equation.outvars])
        yield from _words(equation.params)
    yield from operands(jaxpr.outvars)


def _live(jaxpr: core.Jaxpr) -> list[Any]:
    """The operations that the outputs depend on, which leaves out a `jax.debug.print`."""
    needed, kept = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        writes = equation.effects and not equation.primitive.name.startswith("debug")
        if writes or needed.intersection(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
            kept.append(equation)
    return kept[::-1]


def operations(traced: core.ClosedJaxpr, turns: float = 1) -> float:
    """The floating-point operations of the convolutions and matrix products that are needed.

    A condition is counted at its dearest branch, and a loop of unknown length `turns` times.
    """
    needed, _ = partial_eval.dce_jaxpr(traced.jaxpr, True, instantiate=True)
    return _operations(needed, turns)


def _operations(jaxpr: core.Jaxpr, turns: float) -> float:
    total = 0.0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        inputs = [getattr(atom.aval, "shape", ()) for atom in equation.invars]
        if name == "dot_general":
            summed = math.prod(inputs[0][axis] for axis in params["dimension_numbers"][0][0])
            total += 2 * summed * math.prod(getattr(equation.outvars[0].aval, "shape", ()))
        elif name == "conv_general_dilated":
            outputs = inputs[1][params["dimension_numbers"].rhs_spec[0]]
            # The gradient of a strided convolution spaces its input with zeros, which cost nothing.
            summed = math.prod(inputs[1]) / outputs / math.prod(params["lhs_dilation"])
            total += 2 * summed * math.prod(getattr(equation.outvars[0].aval, "shape", ()))
        elif any(inner := [_operations(each, turns) for each in core.jaxprs_in_params(params)]):
            repeats = turns if name == "while" else params.get("length", 1)
            total += max(inner) if name == "cond" else sum(inner) * repeats
    return total
