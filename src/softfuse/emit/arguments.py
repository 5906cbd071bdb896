"""The run-time arguments of a printed kernel. Printers ask for what they need, and launchers compute it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

import torch

from softfuse.algebra.exponents import LOG2E
from softfuse.ir.affine import affine
from softfuse.ir.axes import Axis, Dim, Size, Symbols, evaluate, ordered
from softfuse.ir.nodes import DOUBLE, INT, Buffer, Label, Node
from softfuse.ir.text import Names
from softfuse.tile.statements import Kernel


class Binding(NamedTuple):
    """Everything about one call but the addresses."""

    symbols: Symbols
    strides: Mapping[Buffer, tuple[int, ...]]


class Parameter(NamedTuple):
    name: str
    dtype: torch.dtype
    value: Callable[[Binding], int | float]


class View:
    """A load's affine subscripts as one offset and a stride per axis. The other subscripts are `gathered`."""

    def __init__(self, place: Node) -> None:
        self.buffer: Buffer = place.attr
        forms = {dim: form for dim, arg in enumerate(place.args) if (form := affine(arg))}
        self.forms = forms
        self.gathered = {dim: arg for dim, arg in enumerate(place.args) if dim not in forms}
        self.axes = frozenset(axis for form in forms.values() for axis in form.steps)
        self._offsets = [(dim, form.offset) for dim, form in forms.items() if form.offset != 0]
        self._steps = {x: [(dim, form.steps[x]) for dim, form in forms.items() if x in form.steps] for x in self.axes}
        self.has_offset = bool(self._offsets)

    def offset(self, binding: Binding) -> int:
        return self._elements(self._offsets, binding)

    def stride(self, axis: Axis, binding: Binding) -> int:
        return self._elements(self._steps.get(axis, ()), binding)

    def _elements(self, steps: Iterable[tuple[int, Size]], binding: Binding) -> int:
        total = 0
        for dim, step in steps:
            total += evaluate(step, binding.symbols) * binding.strides[self.buffer][dim]
        return total


_views: weakref.WeakKeyDictionary[Node, View] = weakref.WeakKeyDictionary()


def view_of(place: Node) -> View:
    return _views.get(place) or _views.setdefault(place, View(place))


class Arguments:
    def __init__(self, kernel: Kernel, reserved: Iterable[str]) -> None:
        self.kernel = kernel
        self.names = Names(reserved)
        self.pointers: dict[Buffer, str] = {}
        self.parameters: dict[Hashable, Parameter] = {}
        self.batch = kernel.batch
        self.names.of(kernel.part, "part")
        for axis in (*kernel.owned, *kernel.grid):
            self.names.axis(axis)

    def number(
        self, key: Hashable, wish: str, value: Callable[[Binding], int | float], dtype: torch.dtype = INT
    ) -> str:
        return self.parameters.setdefault(key, Parameter(self.names.of(key, wish), dtype, value)).name

    def pointer(self, buffer: Buffer) -> str:
        return self.pointers.setdefault(buffer, self.names.of(buffer, f"{buffer.name}_data"))

    def size(self, axis: Axis) -> str:
        if axis in self.kernel.sizes:
            return str(self.kernel.sizes[axis])
        return self.number(("size", axis), f"size_{self.names.axis(axis)}", lambda b: evaluate(axis.size, b.symbols))

    def stride(self, place: Node, axis: Axis) -> str:
        view = view_of(place)
        key = ("stride", view.buffer, repr(view.forms), axis)
        return self.number(key, f"{view.buffer.name}_stride_{self.names.axis(axis)}", lambda b: view.stride(axis, b))

    def alignment(self, place: Node, features: Axis, block: int) -> str:
        """A power of two, up to 16, that divides the offset of each row's blocks of features."""
        view = view_of(place)

        def value(binding: Binding) -> int:
            steps = (view.stride(axis, binding) * (block if axis is features else 1) for axis in view.axes)
            return math.gcd(16, view.offset(binding), *steps)

        return self.number(("alignment", place, features), f"{view.buffer.name}_alignment", value)

    def of_kind(self, kind: str) -> set[str]:
        return {x.name for key, x in self.parameters.items() if isinstance(key, tuple) and key[0] == kind}

    def start(self, place: Node) -> list[str]:
        """The terms of a view's address at the current position of each axis that is not along the tile."""
        terms = [self.pointer(place.attr), *self.offset(place)]
        return terms + [f"{self.names.axis(axis)} * {self.stride(place, axis)}" for axis in self.outer_axes(place)]

    def offset(self, place: Node) -> list[str]:
        view = view_of(place)
        return [self.number(("offset", place), f"{view.buffer.name}_offset", view.offset)] if view.has_offset else []

    def outer_axes(self, place: Node) -> Dim:
        """Every view steps along every batch axis, if only by 0, so that broadcasting needs no kernel of its own."""
        return (*self.batch, *ordered(view_of(place).axes.difference(self.batch, self.kernel.blocks)))

    def dimension(self, buffer: Buffer, dim: int) -> tuple[str, str]:
        """The last position and the stride of a dimension that is gathered."""
        size = buffer.shape[dim]
        last = self.number(("last", buffer, dim), f"{buffer.name}_last{dim}", lambda b: evaluate(size, b.symbols) - 1)
        return last, self.number(("step", buffer, dim), f"{buffer.name}_stride{dim}", lambda b: b.strides[buffer][dim])

    def constant(self, node: Node) -> str | None:
        """The parameter for a constant that is likely to differ between calls: 1 / sqrt(n), say, but not 0.5."""
        number, floating = node.number, node.dtype.is_floating_point
        if number is not None and (not floating or not math.isfinite(number) or not 1e-30 < abs(number) < 1e30):
            return None
        if number is not None and number in (LOG2E, float(f"{number:.5g}")):
            return None
        key = ("constant", node.attr, floating)
        return self.number(key, "constant", lambda b: evaluate(node.attr, b.symbols), DOUBLE if floating else INT)


def comment(label: Label) -> str:
    """The user's line as one line of plain text, which can neither end nor continue a comment."""
    text = f"{label.place}  {label.code}"[:110]
    return "".join(c if " " <= c <= "~" and c not in "\\?" else " " for c in text).rstrip()
