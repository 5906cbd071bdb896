"""ATen ops that write to some positions. Each position of the result asks whether it is one of them."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch

from softfuse.errors import LeftToEager, Unsupported
from softfuse.frontend.aten.lookups import INDEX_DTYPES, broadcast_indices
from softfuse.frontend.aten.moves import created, is_long, replaced
from softfuse.frontend.aten.picks import MOST_PICKS, are_at_most, counted_dims, indexed_dims
from softfuse.frontend.aten.reductions import max_over
from softfuse.frontend.aten.subscripts import checked
from softfuse.frontend.aten.table import Call, as_dtype, converted, lowers, rounded
from softfuse.frontend.values import Value
from softfuse.ir.axes import Dim, Size, extent, flatten
from softfuse.ir.nodes import BOOL, INT, TRUE, Node, clamped, const, position, sum_over
from softfuse.ir.transform import walk

_MOST_ADDED = 4  # the gradient of each takes a sweep
# Each bin finds its live tiles again. With more than these, eager is faster on a CPU.
_MOST_BINS, _MOST_BINS_OF_RUNS = 8, 64
_KEEP_RUNS = (
    *("index", "const", "add", "sub", "neg", "mul", "floordiv"),
    *("abs", "where", "maximum", "minimum", "at_least", "at_most"),
)


def _of_rank(x: Value, rank: int) -> Value:
    return x.with_dims([*x.dims, *[()] * (rank - len(x.dims))])


def _written(call: Call, x: Value, new: Value, hits: Sequence[Value], adds: bool, binned: Sequence[int] = ()) -> Value:
    """`new` goes where all `hits` hold. They have the dimensions of `x`, and behind those any of several writes.

    Along the `binned` dimensions, an index says where each write goes.
    """
    rank, values = len(x.dims), [x, as_dtype(new, x.dtype), *hits]
    whole = max(len(y.dims) for y in values)
    (old, value, *conditions), dims = call.shapes.broadcast([_of_rank(y, whole) for y in values])
    several, hit = flatten(dims[rank:]), functools.reduce(Node.__and__, conditions, TRUE)
    most = _MOST_ADDED if adds else MOST_PICKS
    if adds and binned and is_long(several) and any(y.is_large for y in (new, *hits)):
        _require_few_bins(call, hit, flatten(dims[dim] for dim in binned))
    elif not are_at_most(call, several, most):
        raise Unsupported(f"writes to more than {most} positions of a row", "Use `where` with a mask instead.")
    if adds and x.dtype != BOOL:
        return Value(rounded(old + sum_over(hit.where(value, 0), several), x.dtype), dims[:rank], x.dtype)
    if adds or (any(new.dims[rank:]) and value.op != "const"):
        raise Unsupported("writes several values to positions that may coincide", "Add them, or write one number.")
    return Value(max_over(hit, several).where(value, old), dims[:rank], x.dtype)


def _require_few_bins(call: Call, hit: Node, bins: Dim) -> None:
    varying = [node for node in walk([hit]) if node.axes]
    if any(node.op == "load" and node.is_large and node.dtype == INT for node in varying):
        raise Unsupported("reads a given bin for each score", "Compute the bin from positions or labels instead.")
    are_runs = all(node.op in _KEEP_RUNS or node.dtype == BOOL for node in varying)
    if not are_at_most(call, bins, most := _MOST_BINS_OF_RUNS if are_runs else _MOST_BINS):
        raise Unsupported(f"sorts a large value into more than {most} bins", "Multiply by a one-hot matrix.")


def _hit(call: Call, x: Value, dim: int, at: Value, wraps: bool) -> Value:
    """Whether `at` names each position along `dim`."""
    x = call.shapes.current(x)
    own = _of_rank(Value(position(x.dims[dim]), x.dims, INT), len(at.dims))
    (here, place), dims = call.shapes.broadcast([own, at])
    return Value(here.apply("eq", checked(call, place, extent(x.dims[dim]), wraps)), dims, BOOL)


def _placed(call: Call, part: Value, dim: int, start: Size, size: Size) -> Value:
    """The part from `start` along a dimension of this size. Elsewhere it is anything that is safe to read."""
    part = call.shapes.current(part)
    if not (own := part.dims[dim]) or (start == 0 and call.shapes.equal(extent(own), size)):
        return part
    new = call.shapes.dim(size, is_long(own))
    expr = call.shapes.at(part, {dim: clamped(position(new) - const(start), extent(own))})
    return Value(expr, replaced(part, dim, new), part.dtype)


def _as_value(new: Any, x: Value) -> Value:
    if isinstance(new, int | float) and x.dtype.is_floating_point and torch.finfo(x.dtype).max < abs(new) < math.inf:
        raise LeftToEager
    return new if isinstance(new, Value) else Value(converted(new, x.dtype), (), x.dtype)


@lowers("assignment", "index_put")
def index_put(call: Call, x: Value, indices: Sequence[Value | None], new: Value, accumulate: bool = False) -> Value:
    if new.dtype != x.dtype:
        raise Unsupported("assigns values of another dtype", "Convert them first.")
    *skipped, mask = indices
    if mask is None or mask.dtype != BOOL or any(skipped):
        return _put_at(call, x, broadcast_indices(call, indices), new, accumulate)
    if new.axes:
        raise Unsupported("assigns more than one number by a mask", "Use `where` instead.")
    return _written(call, x, new.with_dims(()), [mask.with_dims([*[()] * len(skipped), *mask.dims])], accumulate)


def _put_at(call: Call, x: Value, indices: Mapping[int, Value], new: Value, adds: bool = False) -> Value:
    x, shape = call.shapes.current(x), indices[min(indices)].dims
    call.require_shape(new, indexed_dims(x.dims, indices, shape), broadcasts=True)
    counted = counted_dims(call, x, indices)
    # Each dimension of the indices runs along one of `x`, or else is one of several writes.
    rank = len(x.dims) + len(shape)
    of_indices = [counted.get(at, len(x.dims) + at) for at in range(len(shape))]

    def laid_out(value: Value, targets: Sequence[int]) -> Value:
        dims = dict(zip(reversed(targets), reversed(value.dims), strict=False))
        value = value.with_dims([dims.get(dim, ()) for dim in range(rank)])
        for dim in counted.values():
            value = _placed(call, value, dim, 0, extent(x.dims[dim]))
        return value

    ends = {dim: extent(shape[at]) for at, dim in counted.items()}
    short = [dim for dim, end in ends.items() if not call.shapes.equal(end, extent(x.dims[dim]))]
    hits = [Value(position(x.dims[dim]) < const(ends[dim]), x.dims, BOOL) for dim in short]
    binned = [dim for dim in indices if dim not in ends]
    hits += [_hit(call, x, dim, laid_out(indices[dim], of_indices), True) for dim in binned]
    return _written(call, x, laid_out(new, indexed_dims(range(len(x.dims)), indices, of_indices)), hits, adds, binned)


@lowers("assignment", "index_fill")
def index_fill(call: Call, x: Value, dim: int, at: Value, new: Any) -> Value:
    if len(at.dims) > 1 or at.dtype != INT:
        raise LeftToEager
    return _put_at(call, x, {x.wrapped(dim): at}, _as_value(new, x))


def _scatter(call: Call, x: Value, dim: int, at: Value, source: Any, adds: bool = False) -> Value:
    dim, new = x.wrapped(dim), _as_value(source, x)
    at, new = (_of_rank(y, len(x.dims)) for y in (at, new))
    pairs = [pair for other, pair in enumerate(zip(x.dims, at.dims, strict=True)) if other != dim]
    pairs += zip(new.dims, at.dims, strict=True) if new.axes else ()
    if not all(call.shapes.equal(extent(a), extent(b)) for a, b in pairs):
        raise Unsupported("scatters to only a part of a large value, or only a part of its source")
    at, new = (y.with_dims((*replaced(y, dim, ()), y.dims[dim])) for y in (at, new))
    return _written(call, x, new, [_hit(call, x, dim, at, False)], adds, [dim])


lowers("assignment", "scatter.value", "scatter.src")(_scatter)
lowers("assignment", "scatter_add")(functools.partial(_scatter, adds=True))


@lowers("assignment", "index_add")
def index_add(call: Call, x: Value, dim: int, at: Value, new: Value, alpha: Any = 1) -> Value:
    dim = x.wrapped(dim)
    call.require_shape(new, replaced(x, dim, at.axes))
    if len(at.dims) > 1 or new.dtype != x.dtype or at.dtype not in INDEX_DTYPES:
        raise LeftToEager
    if x.dtype.is_floating_point:
        new = Value(rounded(new.expr * _as_value(alpha, x).expr, x.dtype), new.dims, x.dtype)
    elif alpha != 1:
        raise Unsupported("adds integers with `alpha`", "Scale them first.")
    at, new = at.with_dims([*[()] * len(x.dims), at.axes]), new.with_dims((*replaced(new, dim, ()), new.dims[dim]))
    return _written(call, x, new, [_hit(call, x, dim, at, False)], True, [dim])


@lowers("assignment", "diagonal_scatter")
def diagonal_scatter(call: Call, x: Value, new: Value, offset: int = 0, a: int = 0, b: int = 1) -> Value:
    if (a := x.wrapped(a)) == (b := x.wrapped(b)):
        raise LeftToEager
    others = [dim for dim in range(len(x.dims)) if dim not in (a, b)]
    rows, columns = extent(x.dims[a]) + min(offset, 0), extent(x.dims[b]) - max(offset, 0)
    length = rows if call.shapes.holds(sympy.Le, rows, columns) else columns
    call.require_shape(new, [*(x.dims[dim] for dim in others), call.shapes.dim(length)])
    own = dict(zip([*others, a], new.dims, strict=True))
    new = new.with_dims([own.get(dim, ()) for dim in range(len(x.dims))])
    hit = Value(position(x.dims[b]).apply("eq", position(x.dims[a]) + offset), x.dims, BOOL)
    return _written(call, x, _placed(call, new, a, max(-offset, 0), extent(x.dims[a])), [hit], False)


@lowers("assignment", "diag_embed")
def diag_embed(call: Call, new: Value, offset: int = 0, a: int = -2, b: int = -1) -> Value:
    return diagonal_scatter(call, created(call, 0), new, offset, a, b)
