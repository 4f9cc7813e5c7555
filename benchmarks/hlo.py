"""Counts the work in a program that XLA has compiled for a GPU, from its text."""

import collections
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*)")
_ARRAY = re.compile(r"\b(pred|bf16|[fsuc]\d+)\w*\[([\d,]*)\]")
_NO_WORK = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
_CONTROL = {"call", "while", "conditional"}
COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")


class Launch(NamedTuple):
    """An instruction that does work. Its bytes are those of its operands and results."""

    name: str
    kind: str
    bytes: int
    source: str


def launches(text: str) -> Iterator[Launch]:
    """Those of the entry computation, and of its calls and loops as often as they run."""
    bodies = collections.defaultdict(list)
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%(\S+) \(", line):
            body = bodies["ENTRY" if header[1] else header[2]]
        elif instruction := _INSTRUCTION.match(line):
            body.append(instruction.groups())

    def walk(computation: str) -> Iterator[Launch]:
        shapes = {name: shape for name, shape, _, _ in bodies[computation]}
        for name, shape, operation, rest in bodies[computation]:
            operands, _, attributes = rest.partition(")")
            if operation in _CONTROL:
                trips = re.search(r"known_trip_count\W+n\W+(\d+)", attributes)
                inner = [each for each in re.findall(r"%([\w.-]+)", attributes) if each in bodies]
                for each in inner * (int(trips[1]) if trips else 1):
                    yield from walk(each)
            elif operation not in _NO_WORK and not operation.endswith("-done"):
                # A library call's last result is its workspace.
                results = shape.rpartition(", u8[")[0] or shape
                whole = [shapes[each] for each in re.findall(r"%([\w.-]+)", operands)]
                fused = re.search(r"calls=%([\w.-]+)", attributes)
                read = "".join(_parts_read(whole, bodies[fused[1]]) if fused else whole)
                source = re.search(r'op_name="([^"]*)"', attributes)
                yield Launch(
                    name,
                    _kind(name, operation, attributes),
                    _bytes(results + read),
                    source[1] if source else "",
                )

    return walk("ENTRY")


def _parts_read(operands: list[str], fusion: list[tuple[str, ...]]) -> Iterator[str]:
    """Of an operand that a fusion only slices, it reads just the slices."""
    for name, _, operation, rest in fusion:
        if operation == "parameter":
            mention = re.compile(rf"%{re.escape(name)}[,)]")
            uses = [(kind, shape) for _, shape, kind, text in fusion if mention.search(text)]
            is_sliced = uses and all(kind == "slice" for kind, _ in uses)
            yield (
                "".join(shape for _, shape in uses)
                if is_sliced
                else operands[int(rest.partition(")")[0])]
            )


def _kind(name: str, operation: str, attributes: str) -> str:
    if "__cudnn$conv" in attributes:
        return "convolution"
    if operation.startswith(COLLECTIVES):
        return "collective"
    return re.sub(r"[.\d]+$", "", name)


def _bytes(shapes: str) -> int:
    return sum(
        math.prod(map(int, filter(None, sides.split(",")))) * int(re.sub(r"\D", "", kind) or 8) // 8
        for kind, sides in _ARRAY.findall(shapes)
    )
