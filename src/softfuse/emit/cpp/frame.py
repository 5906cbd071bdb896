"""The names and the memory of a C++ kernel that is being printed."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from dataclasses import replace
from importlib import resources

import torch

from softfuse.emit.arguments import Arguments
from softfuse.emit.cpp.shelves import Shelf
from softfuse.emit.cpp.spelling import ELEMENT, STORED, VECTOR
from softfuse.emit.lines import Lines
from softfuse.ir.axes import Axis, Dim
from softfuse.ir.nodes import BOOL, Node
from softfuse.tile.statements import (
    Kernel,
    Let,
    Loop,
    Strip,
    Visit,
    every_statement,
    layout,
    reads,
    writes,
)

_HEADERS = ("vectors.h", "functions.h", "memory.h", "tables.h", "pairs.h", "amx.h", "amx_product.h", "product.h")
_WIDEST_VECTOR = 16
_KEYWORDS = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t
class compl concept const consteval constexpr constinit const_cast continue co_await co_return co_yield decltype
default delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline int long
mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
reinterpret_cast requires return short signed sizeof static static_assert static_cast struct switch template this
thread_local throw true try typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while
xor xor_eq linux unix given scratch thread task item rest tasks items line at tile results
strip_rows strip_columns flush unit kernel run Given"""


@functools.cache
def prelude() -> str:
    return "\n".join(resources.files(__package__).joinpath(name).read_text() for name in _HEADERS)


@functools.cache
def _reserved() -> frozenset[str]:
    code = re.sub(r"//.*", "", prelude())
    callable_names = re.findall(r"(\w+)\s*[(<{]", code) + re.findall(r"\b[A-Z_]{3,}\b", code)
    spelled = re.findall(r"\w+", " ".join([*ELEMENT.values(), *VECTOR.values(), *STORED.values()]))
    by_macro = re.findall(r"(?:BY_LANE|COMPARISON)\((\w+)", code)
    return frozenset(name for name in (*callable_names, *spelled, *by_macro, *_KEYWORDS.split()) if len(name) > 1)


class Frame:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.arguments = Arguments(kernel, _reserved())
        self.names = self.arguments.names
        self.out = Lines("  ", "//", depth=3)
        statements = [x for x in every_statement(kernel.body) if not isinstance(x, Loop)]
        statements = [replace(x, partial=(), full=()) if isinstance(x, Visit) else x for x in statements]
        statements = [replace(x, body=()) if isinstance(x, Strip) else x for x in statements]
        self.uses = Counter(x for statement in statements for x in {*reads(statement), *writes(statement)})
        self.declared: set[Node] = set()
        self.in_register: set[Node] = set()
        loads = (x for x in statements if isinstance(x, Let) and x.value.op == "load")
        self.bfloat16s = {x.target for x in loads if x.value.attr.dtype == torch.bfloat16}
        self.has_pairs = False
        self.holders: dict[Node, str] = {}
        self.narrowed: dict[Axis, int] = {}
        self.scratch_bytes = 0
        self.shelves: dict[tuple[Node, Dim], Shelf] = {}
        self.slots: dict[Node, tuple[int, int]] = {}
        self.free_slots: list[tuple[int, int]] = []

    def count(self, axis: Axis) -> str:
        """The name for how much of the current block lies inside the axis."""
        return self.names.of(("count", axis), f"count_{self.names.axis(axis)}")

    def positions(self, axis: Axis) -> str:
        size = self.arguments.size(axis)
        return f"blocks_of({size}, {self.kernel.blocks[axis]})" if axis in self.kernel.blocks else size

    def position(self, number: str, axes: Dim) -> None:
        for axis in reversed(axes):
            name, positions = self.names.axis(axis), self.positions(axis)
            if axis in self.kernel.blocks:  # from the end, where a triangle's rows are longest
                self.out.add(
                    f"const i64 {name} = ({positions} - 1 - {number} % {positions}) * {self.kernel.blocks[axis]};"
                )
                self.define_count(axis)
            else:
                self.out.add(f"const i64 {name} = {number} % {positions};")
            number = f"{number} / {positions}"

    def define_count(self, axis: Axis) -> None:
        rest = f"{self.arguments.size(axis)} - {self.names.axis(axis)}"
        self.out.add(f"const int {self.count(axis)} = least({self.kernel.blocks[axis]}, {rest});")
        if counter := self.kernel.counters.get(axis):
            self.out.add(
                f"const i64 {self.names.axis(counter)} = {self.names.axis(axis)} / {self.kernel.blocks[axis]};"
            )

    def pitch(self, axes: Dim) -> str:
        block = self.kernel.blocks[axes[-1]]
        return str(block) if block % _WIDEST_VECTOR == 0 else f"padded({block})"

    def widest_pitch(self, axes: Dim) -> int:
        return -(-self.kernel.blocks[axes[-1]] // _WIDEST_VECTOR) * _WIDEST_VECTOR

    def width(self, axes: Dim) -> str:
        """How many lanes of a line are worked on."""
        return str(self.narrowed.get(axes[-1]) or self.pitch(axes))

    def name(self, variable: Node) -> str:
        return self.names.of(variable, variable.attr.name)

    def space(self, variable: Node) -> str:
        """Scratch for a tile, where one of the same size lay before if possible: that is still in the cache."""
        lines = (self.kernel.blocks[axis] for axis in layout(variable)[:-1])
        width = 4 if variable.dtype == BOOL else variable.dtype.itemsize
        size = math.prod(lines) * self.widest_pitch(layout(variable)) * width
        slot = next((slot for slot in reversed(self.free_slots) if slot[1] == size), None)
        if slot:
            self.free_slots.remove(slot)
        else:
            slot, self.scratch_bytes = (self.scratch_bytes, size), self.scratch_bytes + size
        self.slots[variable] = slot
        return f"({ELEMENT[variable.dtype]}*)(scratch + {slot[0]})"

    def declare(self, variable: Node) -> None:
        if variable not in self.declared:
            self.declared.add(variable)
            name, axes = self.name(variable), layout(variable)
            if len(axes) == 2:
                self.out.add(f"{ELEMENT[variable.dtype]}* const {name} = {self.space(variable)};")
            elif axes:
                array = self.names.of((variable, "array"), f"{name}_array")  # an epilogue captures the pointer
                size = f"alignas(64)[{self.pitch(axes)}]"
                self.out.add(f"{ELEMENT[variable.dtype]} {array} {size}, *const {name} = {array};")
            else:
                self.out.add(f"{VECTOR[variable.dtype]} {name};")

    def piece(self, place: Node, axes: Dim) -> str:
        strides = {axis: self.arguments.stride(place, axis) for axis in axes}
        start = [*self.arguments.start(place), *(f"{self.names.axis(axis)} * {strides[axis]}" for axis in axes)]
        extents = ["1, 0"] * (2 - len(axes)) + [f"{self.count(axis)}, {strides[axis]}" for axis in axes]
        return f"Piece<{STORED[place.attr.dtype]}>{{{' + '.join(start)}, {', '.join(extents)}}}"

    def address(self, variable: Node) -> str:
        axes = layout(variable)
        return f"{self.name(variable)} + {f'line * {self.pitch(axes)} + ' if len(axes) == 2 else ''}at"
