"""Tensors as expressions over axes, and how their dimensions are matched up and reshaped."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch

from softfuse import compat
from softfuse.algebra.indices import simplified_at
from softfuse.errors import LeftToEager, Unsupported
from softfuse.frontend.shears import unsheared
from softfuse.ir.axes import Axis, Dim, Size, evaluate, extent, flatten, hinted_extent, largest, same_size, simplified
from softfuse.ir.nodes import ALONG_AN_AXIS, INT, Node, const, make, position, spans_large
from softfuse.ir.transform import expand_axes, rename, rewrite, substitute, walk

# A single query is no dimension, yet it makes the scores large. Only expressions have this axis.
ONE_ROW = Axis(1, 1, long=True)


@dataclass(frozen=True, eq=False)
class Value:
    """No axis is in `dims` twice. `expr` need not use them all."""

    expr: Node
    dims: tuple[Dim, ...]
    dtype: torch.dtype

    @property
    def axes(self) -> Dim:
        return flatten(self.dims)

    @property
    def is_large(self) -> bool:
        return spans_large({*self.axes, *self.expr.axes & {ONE_ROW}})

    def wrapped(self, dim: int) -> int:
        if not self.dims:
            raise Unsupported("indexes a single number")
        if not -len(self.dims) <= dim < len(self.dims):
            raise LeftToEager  # which fake tensors may let through, and eager will not
        return dim % len(self.dims)

    def with_dims(self, dims: Sequence[Dim]) -> Value:
        return replace(self, dims=tuple(dims))


def digits(number: Node, dim: Dim) -> dict[Axis, Node]:
    """The position along each factor of a dimension, from that along the whole."""
    found = {}
    for axis in reversed(dim[1:]):
        found[axis], number = number.apply("mod", const(axis.size)), number.apply("floordiv", const(axis.size))
    return found | ({dim[0]: number} if dim else {})


def stays_large(dim: Dim) -> Dim:
    """For a cut or padded dimension that held both long axes: a second one, so that its value still counts as large."""
    return (Axis(1, 1, long=True),) if spans_large(dim) else ()


def without_flat(root: Node) -> Node:
    """A reshape that no slice has followed is taken as it stands."""
    return rewrite([root], lambda node: node.args[0] if node.op == "flat" else None)[0]


class Shapes:
    """Keeps the factorisations of all axes in step. Splitting an axis splits it in every value that has it."""

    def __init__(self, hints: dict[Any, int], shape_env: Any) -> None:
        self.hints, self.shape_env = hints, shape_env
        self.splits: dict[Axis, Dim] = {}
        self._kept: Container[Axis] = ()

    @contextlib.contextmanager
    def keeping(self, axes: Container[Axis]) -> Iterator[None]:
        """An op that would split one of these is refused."""
        self._kept = axes
        try:
            yield
        finally:
            self._kept = ()

    def hint(self, size: Size) -> int:
        if isinstance(size, sympy.Basic) and not size.free_symbols <= self.hints.keys():
            raise Unsupported("has a size that depends on data")
        return evaluate(size, self.hints)

    def holds(self, relation: Any, a: Size, b: Size) -> bool:
        """Whether it holds now. Dynamo then guards that it goes on doing so."""
        claim = relation(a, b)
        return bool(
            claim if isinstance(claim, sympy.logic.boolalg.BooleanAtom) else self.shape_env.evaluate_expr(claim)
        )

    def assumes_not_negative(self, sizes: Sequence[Any]) -> bool:
        """Whether that is so now, and can be guarded. Nothing is guarded otherwise."""
        if not all(x.free_symbols <= self.hints.keys() and self.hint(x) >= 0 for x in sizes):
            return False
        unknown = [x for x in sizes if x.free_symbols and not compat.is_known(self.shape_env, sympy.Ge(x, 0))]
        if any(x.free_symbols & compat.declared_limits(self.shape_env).keys() for x in unknown):
            return False
        return all(self.holds(sympy.Ge, x, 0) for x in unknown)

    def keep_short(self, axes: Iterable[Axis], limits: Sequence[int]) -> None:
        """Guards each to stay within the first of the limits that holds it now."""
        for axis in axes:
            if not axis.long and (limit := next((n for n in limits if axis.hint <= n), None)):
                self.assumes_not_negative([sympy.sympify(limit - axis.size)])

    def equal(self, a: Size, b: Size) -> bool:
        return same_size(a, b) or (self.hint(a) == self.hint(b) and self.holds(sympy.Eq, a, b))

    def is_at_most(self, a: Size, b: Size) -> bool:
        return self.equal(a, b) or (self.hint(a) < self.hint(b) and self.holds(sympy.Le, a, b))

    def dim(self, size: Any, long: bool = False) -> Dim:
        size = simplified(compat.expression(size))
        return () if size == 1 else (Axis(size, self.hint(size), long),)

    def factors(self, dim: Dim) -> Dim:
        return flatten(self.factors(self.splits[axis]) if axis in self.splits else (axis,) for axis in dim)

    def current(self, value: Value) -> Value:
        used = {*value.axes, *(axis for node in walk([value.expr]) for axis in node.axes | node.over)}
        table = {axis: self.factors((axis,)) for axis in used if axis in self.splits}
        if not table:
            return value
        expr = expand_axes(value.expr, {axis: (position(parts), parts) for axis, parts in table.items()})
        return Value(expr, tuple(map(self.factors, value.dims)), value.dtype)

    def split(self, axis: Axis, sizes: Sequence[Size]) -> Dim:
        if axis in self._kept:
            raise LeftToEager
        parts = [Axis(size, self.hint(size)) for size in sizes]
        main = largest(parts)
        if axis.long:  # or a call in which another part is far longer would have tiny tiles
            self.assumes_not_negative([sympy.sympify(main.size - part.size) for part in parts])
        self.splits[axis] = tuple(part.fresh(axis.long and part is main) for part in parts)
        return self.splits[axis]

    def regroup(self, axes: Dim, sizes: Sequence[Size]) -> list[Dim] | None:
        """Deal the axes out to dimensions of these sizes, splitting those that straddle two."""
        waiting, dims = list(self.factors(axes)), []
        for at, size in enumerate(sizes):
            dim: list[Axis] = []
            while waiting and not self.equal(extent(dim), size):
                if self.hint(size) % (hinted_extent(dim) * waiting[0].hint):
                    parts = self._parts(waiting[0], _quotient(size, extent(dim)), sizes[at + 1 :])
                    if parts is None:
                        return None
                    waiting[:1] = self.split(waiting[0], parts)
                dim.append(waiting.pop(0))
            if not self.equal(extent(dim), size):
                return None
            dims.append(tuple(dim))
        return None if waiting else dims

    def _parts(self, axis: Axis, first: Size | None, later: Sequence[Size]) -> list[Size] | None:
        if first is None or self.hint(first) < 2 or axis.hint % self.hint(first):
            return None
        parts = [first]
        for size in (size for size in later if size != 1):
            if axis.hint % self.hint(math.prod(parts) * size):
                break
            parts.append(size)
        if self.hint(math.prod(parts)) < axis.hint:
            parts.append(_quotient(axis.size, math.prod(parts)))
        return parts if None not in parts and self.equal(math.prod(parts), axis.size) else None

    def reshape(self, value: Value, shape: Sequence[Any]) -> Value:
        sizes = [compat.expression(size) for size in shape]
        is_flat = any(axis.size == 1 for axis in value.axes)
        if not is_flat and (dims := self.regroup(value.axes, sizes)) is not None:
            return self.current(value.with_dims(dims))
        value = self.current(value)
        if any(axis.long for axis in value.axes):
            return self._cut_into_new_rows(value, sizes)
        dims = [self.dim(size) for size in sizes]
        return Value(substitute(value.expr, digits(position(flatten(dims)), value.axes)), tuple(dims), value.dtype)

    def _cut_into_new_rows(self, value: Value, sizes: Sequence[Size]) -> Value:
        """The batch axes stay as they are. `shears.py` deals with the rest, once the slices have been taken."""
        long = [at for at, dim in enumerate(value.dims) if any(axis.long for axis in dim)]
        before, inner, after = map(
            flatten, (value.dims[: long[0]], value.dims[long[0] : long[-1] + 1], value.dims[long[-1] + 1 :])
        )
        start = next((n for n in range(len(sizes)) if self.equal(math.prod(sizes[:n]), extent(before))), 0)
        stop = next((n for n in range(len(sizes), 0, -1) if self.equal(math.prod(sizes[n:]), extent(after))), 0)
        leading, trailing, rest = (
            self.regroup(before, sizes[:start]),
            self.regroup(after, sizes[stop:]),
            sizes[start:stop],
        )
        if leading is None or trailing is None or not value.is_large:
            raise Unsupported("reshapes across the rows of a large value")
        longest = sorted(range(len(rest)), key=lambda at: self.hint(rest[at]))[-2:]
        dims = [self.dim(size, at in longest) for at, size in enumerate(rest)]
        expr = substitute(value.expr, digits(make("flat", (position(flatten(dims)),), INT), inner))
        dims[longest[-1]] += stays_large(inner) if len(flatten(dims)) == 1 else ()
        return self.current(Value(expr, (*leading, *dims, *trailing), value.dtype))

    def unsheared(self, value: Value) -> Value:
        value = self.current(value)
        return replace(value, expr=unsheared(value.expr, self))

    def unify(self, a: Dim, b: Dim) -> None:
        """Split two dimensions of one size until they have the same factors, where that can be done."""
        for _ in range(2):
            if len(a := self.factors(a)) and len(b := self.factors(b)) > 1:
                self.regroup(a, [axis.size for axis in b])
            a, b = b, a

    def onto(self, value: Value, dims: Sequence[Dim]) -> Node:
        """The value's expression over other axes. Dimensions that it has must be unified with them first."""
        value = self.current(value)
        names: dict[Axis, Axis] = {}
        positions: dict[Axis, Node] = {}
        for own, wanted in zip(value.dims, map(self.factors, dims), strict=True):
            if len(own) == len(wanted) and all(self.equal(x.size, y.size) for x, y in zip(own, wanted, strict=True)):
                names.update(zip(own, wanted, strict=True))
            elif own:
                apart = tuple(axis.fresh() for axis in own)
                names.update(zip(own, apart, strict=True))
                positions.update(digits(position(wanted), apart))
        if any(x.long and not y.long for x, y in names.items()) and any(x.is_large for x in walk([value.expr])):
            raise Unsupported("pairs the rows of a large value with a batch axis, as a table for each row does")
        # An axis along which it is only expanded would swap places with that of a statistic's sum.
        expr = rename(value.expr, {old: new for old, new in names.items() if old in value.expr.axes})
        return substitute(expr, positions) if positions else expr

    def broadcast(self, values: Sequence[Value]) -> tuple[list[Node], tuple[Dim, ...]]:
        """The values' expressions over the same axes: those of the largest, as far as it has them."""
        rank = max(len(value.dims) for value in values)
        values = [value.with_dims([()] * (rank - len(value.dims)) + list(value.dims)) for value in values]
        ranked = sorted(values, key=lambda value: -sum(axis.long for axis in value.axes))
        dims: list[Dim] = []
        for at in range(rank):
            present = [value for value in ranked if value.dims[at]]
            for other in present[1:]:
                if not self.equal(extent(present[0].dims[at]), extent(other.dims[at])):
                    raise LeftToEager  # fake tensors let some through, and eager will say which
                if self._may_split(present[0].dims[at], other, at):
                    self.unify(present[0].dims[at], other.dims[at])
            dim = self.factors(present[0].dims[at]) if present else ()
            own = ranked[0].dims[at] or set(dim).isdisjoint(self.factors((*ranked[0].axes, *flatten(dims))))
            dims.append(dim if own else tuple(axis.fresh() for axis in dim))
        result = tuple(map(self.factors, dims))
        if sum(axis.long for axis in flatten(result)) > 2:
            raise Unsupported("makes a value with three long axes")
        return [self.onto(value, result) for value in values], result

    def _may_split(self, dim: Dim, other: Value, at: int) -> bool:
        """The factors of a mask or bias, such as a grid's two sides, would cut the tiles down to their size.

        It is looked up instead, unless it holds a running sum.
        """
        if [x.long for x in self.factors(dim)] != [True] or any(x.long for x in other.dims[at]):
            return True
        return len(self.factors(other.dims[at])) < 2 or any(x.op in ALONG_AN_AXIS for x in walk([other.expr]))

    def at(self, value: Value, places: dict[int, Node]) -> Node:
        """The expression at these positions along some dimensions."""
        positions: dict[Axis, Node] = {}
        for dim, at in places.items():
            positions |= digits(make("flat", (at,), INT) if spans_large(value.dims[dim]) else at, value.dims[dim])
        return simplified_at(value.expr, positions)


def _quotient(a: Size, b: Size) -> Size | None:
    ratio = sympy.cancel(sympy.sympify(a) / b) if b != 1 else sympy.sympify(a)
    return simplified(ratio) if b == 1 or sympy.fraction(ratio)[1] == 1 else None
