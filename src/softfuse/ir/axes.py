"""Axes, and sizes that may be known only at run time."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import sympy

# An int, or a sympy expression of the region's run-time symbols.
Size: TypeAlias = Any
Symbols: TypeAlias = Mapping[Any, int | float]

_serial = itertools.count()
# By the names of sympy's classes and of PyTorch's.
_ON_INTEGERS: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add, "Mul": operator.mul, "Pow": operator.pow, "Max": max, "Min": min,
    "floor": operator.floordiv, "FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv,
    "Mod": operator.mod, "PythonMod": operator.mod,
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Axis:
    """An index variable. Two axes are the same only by identity: equal sizes prove nothing.

    `hint` is the size seen at capture, for heuristics only. A value that varies along two `long` axes is
    too large to store.
    """

    size: Size
    hint: int
    long: bool = False
    # For a concatenation, the size of each piece and the axes that it had.
    pieces: tuple[tuple[Size, tuple[Axis, ...]], ...] = ()
    serial: int = field(default_factory=_serial.__next__)

    def fresh(self, long: bool | None = None) -> Axis:
        return Axis(self.size, self.hint, self.long if long is None else long)

    def __repr__(self) -> str:
        return f"{'L' if self.long else 'a'}{self.serial}:{self.size}"


# One dimension of a tensor: its factors, outermost first. A dimension of size 1 has none.
Dim: TypeAlias = tuple[Axis, ...]


def ordered(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """Axes in order of creation, so that nothing printed depends on hash order."""
    return tuple(sorted(axes, key=lambda axis: axis.serial))


def long_axes(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    return ordered(axis for axis in axes if axis.long)


def largest(axes: Iterable[Axis]) -> Axis:
    """The last of the largest axes, which is the likeliest to be contiguous."""
    return max(reversed(list(axes)), key=lambda axis: axis.hint)


def flatten(dims: Iterable[Dim]) -> Dim:
    return tuple(itertools.chain.from_iterable(dims))


def extent(axes: Iterable[Axis]) -> Size:
    return math.prod(axis.size for axis in axes)


def hinted_extent(axes: Iterable[Axis]) -> int:
    return math.prod(axis.hint for axis in axes)


def is_symbolic(value: object) -> bool:
    return isinstance(value, sympy.Basic)


def simplified(size: Size) -> Size:
    """An int where the size has no symbols left."""
    return int(size) if is_symbolic(size) and size.is_Integer else size


def same_size(a: Size, b: Size) -> bool:
    return bool(a == b or ((is_symbolic(a) or is_symbolic(b)) and sympy.expand(a - b) == 0))


def evaluate(value: Size, symbols: Symbols) -> Any:
    return _formula(value)(symbols) if isinstance(value, sympy.Basic) else value


@functools.lru_cache(maxsize=4096)
def _formula(value: Size) -> Callable[[Symbols], Any]:
    """Integer arithmetic is left to Python: sympy takes a tenth of a millisecond over each number that is new to it."""
    if value.is_Symbol:
        return operator.itemgetter(value)
    if value.is_Integer:
        number = int(value)
        return lambda symbols: number
    operands = value.args[0].as_numer_denom() if isinstance(value, sympy.floor) else value.args
    if (combine := _ON_INTEGERS.get(type(value).__name__)) and all(x.is_integer for x in (value, *operands)):
        parts = list(map(_formula, operands))
        return lambda symbols: functools.reduce(combine, [part(symbols) for part in parts])
    names = tuple(value.free_symbols)
    return lambda symbols: _evaluated(value, names, *map(symbols.__getitem__, names))


@functools.lru_cache(maxsize=4096, typed=True)
def _evaluated(value: Size, names: tuple[Any, ...], *numbers: int | float) -> Any:
    number = value.xreplace(dict(zip(names, map(sympy.sympify, numbers), strict=True)))
    return int(number) if number.is_Integer else float(number)
