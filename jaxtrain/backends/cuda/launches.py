"""The launches of a program that XLA compiled for a GPU, and the bytes that each one moves.

A launch is taken to read its operands once and to write its results once. Caches are ignored.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

_COLLECTIVES = "all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute"
_BOOKKEEPING = {
    *("parameter", "constant", "tuple", "get-tuple-element", "bitcast"),
    *("after-all", "add-dependency", "opt-barrier", "partition-id", "replica-id"),
}
_CONTROL = {"call", "while", "conditional", "async-start"}

_HEADER = re.compile(r"(ENTRY )?(%\S+) \(")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?(%\S+) = (.+?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


class Launch(NamedTuple):
    operation: str
    """XLA's opcode, or the target of a call to a library."""
    name: str
    """That of a Pallas kernel, or else of the instruction."""
    result: str
    """The types and shapes that it writes."""
    bytes_moved: int
    repeats: int
    """The passes of the loops around it. A loop of unknown length counts as one."""

    @property
    def collective(self) -> str | None:
        return next((kind for kind in _COLLECTIVES if self.operation.startswith(kind)), None)


@dataclass
class _Instruction:
    name: str
    result: str
    opcode: str
    arguments: str
    attributes: str

    @cached_property
    def operands(self) -> set[str]:
        return set(re.findall(r"%[\w.-]+", self.arguments))

    @property
    def callees(self) -> list[str]:
        lists = re.findall(
            r"(?:calls|body|to_apply|\w+_computations?)=(\{.*?\}|\S+)", self.attributes
        )
        return re.findall(r"%[\w.-]+", " ".join(lists))

    def attribute(self, pattern: str) -> str | None:
        return found[1] if (found := re.search(pattern, self.attributes)) else None


_Computation = dict[str, _Instruction]


def list_launches(hlo: str) -> list[Launch]:
    """In the order of the schedule. Every branch of a conditional counts."""
    computations: dict[str, _Computation] = {}
    entry = current = ""
    for line in hlo.splitlines():
        if header := _HEADER.match(line):
            current, entry = header[2], header[2] if header[1] else entry
            computations[current] = {}
        elif current and (parts := _INSTRUCTION.match(line)):
            computations[current][parts[1]] = _Instruction(*parts.groups(""))
    return list(_launches(computations, entry, repeats=1))


def _launches(computations: dict[str, _Computation], name: str, repeats: int) -> Iterator[Launch]:
    own = computations[name]
    for step in own.values():
        if step.opcode in _CONTROL:
            passes = int(step.attribute(r'"known_trip_count":\{"n":"(\d+)"') or 1)
            for callee in step.callees:
                yield from _launches(computations, callee, repeats * passes)
        elif step.opcode not in _BOOKKEEPING and not step.opcode.endswith("-done"):
            if step.opcode == "fusion":
                inner = computations[step.callees[0]]
                parameters = (i for i in inner.values() if i.opcode == "parameter")
                moved = count_bytes(step.result) + sum(_bytes_read(p, inner) for p in parameters)
            else:
                # Libraries get their workspace as a further result, which is a vector of bytes.
                moved = count_bytes(re.sub(r"\b[us]8\[\d+\]", "", step.result))
                moved += sum(count_bytes(own[operand].result) for operand in step.operands)
            operation = step.attribute(r'custom_call_target="(.*?)"') or step.opcode
            label = step.attribute(r'\bname = "(\w+)"') or step.name.lstrip("%")
            yield Launch(operation, label, step.result, moved, repeats)


def _bytes_read(array: _Instruction, fusion: _Computation) -> int:
    """Less than the whole, if the fusion takes nothing but slices of it."""
    whole, sliced = count_bytes(array.result), 0
    for user in (i for i in fusion.values() if array.name in i.operands):
        if user.opcode == "bitcast":
            sliced += _bytes_read(user, fusion)
        else:
            sliced += (
                count_bytes(user.result) if user.opcode in ("slice", "dynamic-slice") else whole
            )
    return min(sliced, whole) or whole


def count_bytes(shapes: str) -> int:
    return sum(
        math.prod(map(int, re.findall(r"\d+", sides))) * max(int(bits or 8) // 8, 1)
        for _, bits, sides in _ARRAY.findall(shapes)
    )
