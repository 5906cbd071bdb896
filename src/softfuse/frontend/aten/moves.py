"""ATen ops that create tensors, or only move their elements."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import sympy

from softfuse import compat
from softfuse.algebra.detaching import detached
from softfuse.errors import Unsupported
from softfuse.frontend.aten.table import Call, as_dtype, converted, lowers
from softfuse.frontend.values import Value, stays_large
from softfuse.ir.axes import Axis, Dim, Size, extent, same_size
from softfuse.ir.nodes import BOOL, DOUBLE, INT, Node, cast, clamped, const, position, reduce, sum_over
from softfuse.ir.transform import dependents, frontier, replace, walk

_MOST_STACKED = 8  # masks or biases; a tile finds them all for each of them


def created(call: Call, number: Any) -> Value:
    return Value(converted(number, call.dtype), tuple(map(call.shapes.dim, call.result.shape)), call.dtype)


lowers("creation", "zeros")(lambda call, *_, **__: created(call, 0))
lowers("creation", "ones")(lambda call, *_, **__: created(call, 1))
lowers("creation", "full")(lambda call, shape, number, **_: created(call, number))
lowers("creation", "scalar_tensor")(lambda call, number, **_: created(call, number))


@lowers("creation", "arange")
def arange(call: Call, *limits: Any, **_: Any) -> Value:
    start, _stop, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    dim = call.shapes.dim(call.result.shape[0])
    wide = INT if all(sympy.sympify(x).is_integer for x in (start, step)) else DOUBLE
    if wide == DOUBLE and not call.dtype.is_floating_point:
        raise Unsupported("counts integers in fractional steps")
    return Value(
        converted(cast(position(dim), wide) * const(step, wide) + const(start, wide), call.dtype), (dim,), call.dtype
    )


@lowers("creation", "eye")
def eye(call: Call, *_: Any, **__: Any) -> Value:
    rows, columns = map(call.shapes.dim, call.result.shape)
    return Value(converted(position(rows).apply("eq", position(columns)), call.dtype), (rows, columns), call.dtype)


@lowers("view", "alias", "clone", "lift_fresh_copy")
def same(call: Call, x: Value, **_: Any) -> Value:
    return x


@lowers("view", "detach")
def detach(call: Call, x: Value) -> Value:
    return Value(detached(x.expr), x.dims, x.dtype)


@lowers("view", "view.default", "_unsafe_view", "unsqueeze", "squeeze")
def reshape(call: Call, x: Value, *_: Any) -> Value:
    return call.shapes.reshape(x, call.result.shape)


@lowers("view", "permute")
def permute(call: Call, x: Value, order: Sequence[int]) -> Value:
    return x.with_dims([x.dims[at] for at in order])


@lowers("view", "transpose", "t")
def transpose(call: Call, x: Value, a: int = 0, b: int = -1) -> Value:
    dims = list(x.dims)
    if dims:
        dims[a], dims[b] = dims[b], dims[a]
    return x.with_dims(dims)


def _padded(dims: Sequence[Dim], rank: int) -> list[Dim]:
    return [()] * (rank - len(dims)) + list(dims)


@lowers("view", "expand")
def expand(call: Call, x: Value, *_: Any, **__: Any) -> Value:
    shape = call.result.shape
    return x.with_dims([dim or call.shapes.dim(n) for dim, n in zip(_padded(x.dims, len(shape)), shape, strict=True)])


@lowers("view", "repeat")
def repeat(call: Call, x: Value, counts: Sequence[Size]) -> Value:
    return x.with_dims([call.shapes.dim(n) + dim for dim, n in zip(_padded(x.dims, len(counts)), counts, strict=True)])


def is_long(dim: Dim) -> bool:
    return any(axis.long for axis in dim)


def replaced(x: Value, at: int, dim: Dim) -> tuple[Dim, ...]:
    return (*x.dims[:at], dim, *x.dims[at + 1 :])


def from_start(call: Call, index: Size | None, size: Size) -> Size:
    """A slice's first position, as Python counts it."""
    if index is None or not call.shapes.holds(sympy.Lt, index, 0):
        return index or 0
    return index + size if call.shapes.holds(sympy.Ge, index + size, 0) else 0


def pick(x: Node, along: Dim, place: Node) -> Node:
    """One element of each row of a large value, found by the tile that holds it.

    It is then the very number that other tiles see, which matters as soon as it is compared with them.
    """
    hit = position(along).apply("eq", place)

    def picked(node: Node) -> Node:
        if node.axes.isdisjoint(along):
            return node
        return reduce("max", hit & node, along) if node.dtype == BOOL else sum_over(hit.where(node, 0), along)

    # Picking before a row's statistics are subtracted lets the pick share their sweep, and rounds alike.
    waiting = dependents([x], lambda node: node.reduces_large)
    ends = frontier([x], lambda node: node not in waiting or node.op not in ("add", "sub") or not node.is_large)
    return replace([x], {end: picked(end) for end in ends})[0]


def one_position(call: Call, x: Value, dim: int, place: Node) -> Node:
    is_whole = is_long(x.dims[dim]) and not x.dims[dim][0].pieces
    is_score = is_whole and any(node.is_large and node.inexact for node in walk([x.expr]))
    is_total = x.expr.op == "scan" and not x.expr.attr.in_logs and x.expr.attr.axis in x.dims[dim]
    return pick(x.expr, x.dims[dim], place) if is_score and not is_total else call.shapes.at(x, {dim: place})


def window(call: Call, x: Value, dim: int, start: Size, size: Size, step: Size = 1) -> Value:
    if start == 0 and call.shapes.equal(size, extent(x.dims[dim])):
        return x
    if size == 1:
        return Value(one_position(call, x, dim, const(start)), replaced(x, dim, ()), x.dtype)
    new, offset = call.shapes.dim(size, is_long(x.dims[dim])), 0
    for length, own in x.dims[dim][0].pieces if len(x.dims[dim]) == 1 and step == 1 else ():
        if same_size(offset, start) and same_size(length, size) and set(own).isdisjoint(x.axes):
            new = call.shapes.factors(own)  # a piece of a concatenation gets its axes back
        offset += length
    expr = call.shapes.at(x, {dim: position(new) * const(step) + const(start)})
    return Value(expr, replaced(x, dim, new + stays_large(x.dims[dim])), x.dtype)


@lowers("move", "slice")
def slice_(call: Call, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Value:
    dim = x.wrapped(dim)
    size = compat.expression(call.result.shape[dim])
    return window(call, x, dim, from_start(call, start, extent(x.dims[dim])), size, step)


@lowers("move", "split", "split_with_sizes")
def split(call: Call, x: Value, sizes: Any, dim: int = 0) -> list[Value]:
    dim = x.wrapped(dim)
    lengths = [compat.expression(piece.shape[dim]) for piece in call.result]
    return [window(call, x, dim, sum(lengths[:at]), length) for at, length in enumerate(lengths)]


@lowers("move", "select")
def select(call: Call, x: Value, dim: int, index: Size) -> Value:
    dim = x.wrapped(dim)
    expr = one_position(call, x, dim, const(from_start(call, index, extent(x.dims[dim]))))
    return Value(expr, x.dims[:dim] + x.dims[dim + 1 :], x.dtype)


@lowers("move", "unbind")
def unbind(call: Call, x: Value, dim: int = 0) -> list[Value]:
    return [select(call, x, dim, at) for at in range(len(call.result))]


@lowers("move", "flip")
def flip(call: Call, x: Value, dims: Sequence[int]) -> Value:
    places = {x.wrapped(dim): const(extent(x.dims[dim]) - 1) - position(x.dims[dim]) for dim in dims}
    return Value(call.shapes.at(x, places), x.dims, x.dtype)


@lowers("move", "rot90")
def rotate(call: Call, x: Value, turns: int = 1, dims: Sequence[int] = (0, 1)) -> Value:
    for _ in range(turns % 4):
        x = transpose(call, flip(call, x, dims[1:]), *dims)
    return x


@lowers("move", "unfold")
def unfold(call: Call, x: Value, dim: int, size: Size, step: Size) -> Value:
    dim = x.wrapped(dim)
    if is_long(x.dims[dim]):
        raise Unsupported("takes windows along a long axis", "Use pooling or a convolution, or unfold the operands.")
    windows, within = call.shapes.dim(call.result.shape[dim]), call.shapes.dim(size)
    expr = call.shapes.at(x, {dim: position(windows) * const(step) + position(within)})
    return Value(expr, (*replaced(x, dim, windows), within), x.dtype)


@lowers("move", "diagonal", "diagonal_copy")
def diagonal(call: Call, x: Value, offset: int = 0, a: int = 0, b: int = 1) -> Value:
    a, b = x.wrapped(a), x.wrapped(b)
    x = window(call, x, a, max(-offset, 0), compat.expression(call.result.shape[-1]))
    dim = x.dims[a]
    expr = one_position(call, x, b, position(dim) + max(offset, 0))
    return Value(expr, (*(other for at, other in enumerate(x.dims) if at not in (a, b)), dim), x.dtype)


@lowers("move", "cat")
def cat(call: Call, given: Sequence[Value | None], dim: int = 0) -> Value:
    parts = [as_dtype(x, call.dtype) for x in given if x]
    dim = parts[0].wrapped(dim)
    pieces = tuple((extent(x.dims[dim]), x.dims[dim]) for x in parts)
    size = sum(length for length, _ in pieces)
    if len(parts) == 1:
        return parts[0]
    axis = Axis(size, call.shapes.hint(size), any(is_long(own) for _, own in pieces), pieces)
    starts = list(itertools.accumulate((length for length, _ in pieces), initial=0))
    moved = []
    for x, start in zip(parts, starts, strict=False):
        expr = call.shapes.at(x, {dim: clamped(position((axis,)) - const(start), extent(x.dims[dim]))})
        moved.append(Value(expr, replaced(x, dim, (axis,)), call.dtype))
    (*exprs, joined), dims = call.shapes.broadcast(moved)
    for expr, stop in reversed(list(zip(exprs, starts[1:], strict=False))):
        joined = (position((axis,)) < const(stop)).where(expr, joined)
    result = Value(joined, dims, call.dtype)
    return result.with_dims(replaced(result, dim, dims[dim] + max((stays_large(own) for _, own in pieces), key=len)))


@lowers("move", "stack")
def stack(call: Call, parts: Sequence[Value], dim: int = 0) -> Value:
    dim %= call.result.ndim
    are_waves = dim == call.result.ndim - 1 and any(x.op in ("sin", "cos") for x in walk(y.expr for y in parts))
    are_features = len(parts) > _MOST_STACKED or are_waves
    if are_features and any(x.is_large for x in parts) and not any(x.expr.inexact for x in parts):
        raise Unsupported("stacks features, which a GEMM multiplies faster")
    return cat(call, [x.with_dims((*x.dims[:dim], (), *x.dims[dim:])) for x in parts], dim)


@lowers("move", "constant_pad_nd")
def pad(call: Call, x: Value, widths: Sequence[Size], fill: Any = 0) -> Value:
    for dim, before, after in zip(reversed(range(len(x.dims))), widths[::2], widths[1::2], strict=False):
        front, back = (-width if call.shapes.holds(sympy.Lt, width, 0) else 0 for width in (before, after))
        x = window(call, x, dim, front, extent(x.dims[dim]) - front - back)
        before, after = before + front, after + back
        borders = [
            Value(converted(fill, x.dtype), replaced(x, dim, call.shapes.dim(n)), x.dtype) for n in (before, after)
        ]
        x = cat(call, borders[:1] * (before != 0) + [x] + borders[1:] * (after != 0), dim)
    return x


@lowers("move", "roll")
def roll(call: Call, x: Value, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Value:
    if not dims:
        raise Unsupported("rolls a flattened tensor")
    for shift, dim in zip(shifts, dims, strict=True):
        place = (position(x.dims[dim]) - const(shift)).apply("mod", const(extent(x.dims[dim])))
        x = Value(call.shapes.at(x, {dim: place}), x.dims, x.dtype)
    return x
