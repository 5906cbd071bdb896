"""ATen ops in which an element depends on others of its row: scans, rankings, and dropout's row keys."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from softfuse import compat
from softfuse.errors import Unsupported
from softfuse.frontend.aten.picks import MOST_PICKS, are_at_most, picked
from softfuse.frontend.aten.reductions import product_by_sums
from softfuse.frontend.aten.table import ANY_POINTWISE, Call, as_dtype, lowers, rounded
from softfuse.frontend.values import Value
from softfuse.ir.axes import Axis, Size, flatten, is_symbolic
from softfuse.ir.nodes import (
    BOOL,
    INT,
    Node,
    Ranking,
    RowFunction,
    apply,
    const,
    index,
    make,
    position,
    scan,
    spans_large,
    sum_over,
    take,
)
from softfuse.ir.ops import SCRAMBLED_RANGE
from softfuse.ir.transform import substitute

_LONGEST_BATCH_SUM = 64  # each position of a running sum over heads finds the scores of all the others again


def _axis(x: Value, dim: int) -> Axis:
    if len(x.dims[dim]) != 1:
        raise Unsupported("works along a dimension that was merged from several")
    return x.dims[dim][0]


@lowers("reduction", "cumsum")
def cumsum(call: Call, x: Value, dim: int, dtype: Any = None) -> Value:
    x = as_dtype(x, call.dtype)
    return Value(rounded(_running_sum(call, x, dim), call.dtype), x.dims, call.dtype)


def _running_sum(call: Call, x: Value, dim: int, terms: Node | None = None) -> Node:
    terms = terms or x.expr
    if not x.dims or not x.dims[dim]:
        return terms
    axis = _axis(x, dim)
    if axis.long or not x.is_large:
        return scan(terms, axis)
    if not are_at_most(call, (axis,), _LONGEST_BATCH_SUM):
        raise Unsupported(f"takes a running sum of more than {_LONGEST_BATCH_SUM} large values")
    earlier = axis.fresh()
    return sum_over((index(earlier) <= index(axis)).where(substitute(terms, {axis: index(earlier)}), 0), [earlier])


@lowers("reduction", "cumprod")
def cumprod(call: Call, x: Value, dim: int, dtype: Any = None) -> Value:
    x = as_dtype(x, call.dtype)
    if not x.dtype.is_floating_point:
        return _by_rows(x, dim, lambda row: row.cumprod(-1))
    return Value(product_by_sums(x.expr, functools.partial(_running_sum, call, x, dim)), x.dims, x.dtype)


@lowers("reduction", "logcumsumexp")
def logcumsumexp(call: Call, x: Value, dim: int) -> Value:
    if not x.dims or not x.dims[dim]:
        return x
    if x.is_large and not _axis(x, dim).long:
        raise Unsupported("takes `logcumsumexp` along a batch axis of a large value")
    return Value(scan(x.expr, _axis(x, dim), in_logs=True), x.dims, x.dtype)


def _by_rows(x: Value, dim: int, function: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> Value:
    """`function` works along the last dimension. PyTorch runs it on a bounded number of rows at a time."""
    if not x.is_large or not _axis(x, dim).long:
        raise Unsupported("needs all of a batch axis at once")
    expr = make("rowwise", (x.expr,), dtype or x.expr.dtype, RowFunction(_axis(x, dim), function))
    return Value(expr, x.dims, dtype or x.dtype)


@lowers("unknown", ANY_POINTWISE)
def any_pointwise(call: Call, *args: Any, **options: Any) -> Value:
    """An elementwise op with no formula here is left to PyTorch, on chunks."""
    tensors = [x for x in args if isinstance(x, Value)]
    is_plain = all(not isinstance(x, Value) and not is_symbolic(x) for x in options.values())
    if not is_plain or any(map(is_symbolic, args)) or {x.dtype for x in tensors} != {call.dtype}:
        raise Unsupported(f"uses `{call.op.__name__.partition('.')[0]}` with mixed dtypes or varying numbers")
    exprs, dims = call.shapes.broadcast(tensors)
    if not spans_large(flatten(dims)) or not call.dtype.is_floating_point:
        raise Unsupported(f"uses `{call.op.__name__.partition('.')[0]}`, which softfuse cannot fuse")
    op, constants = call.op, [... if isinstance(x, Value) else x for x in args]

    def function(*rows: Tensor) -> Tensor:
        given = iter(rows)
        return op(*(next(given) if x is ... else x for x in constants), **options)

    return Value(make("foreign", tuple(exprs), exprs[0].dtype, function), dims, call.dtype)


def _with_indices(x: Value, dim: int, function: Callable[[Tensor], Any]) -> tuple[Value, Value]:
    """The values are gathered, so that neither they nor their gradient run the function again."""
    at = _by_rows(x, dim, lambda row: function(row)[1], INT)
    values = make("rowwise", (x.expr, at.expr), x.expr.dtype, RowFunction(at.expr.attr.axis, _gathered))
    return Value(values, x.dims, x.dtype), at


def _gathered(row: Tensor, at: Tensor) -> Tensor:
    return row.gather(-1, at)


@lowers("reduction", "sort")
def sort(call: Call, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple:
    return _with_indices(x, dim, functools.partial(torch.sort, stable=True, dim=-1, descending=descending))


lowers("reduction", "cummax")(lambda call, x, dim: _with_indices(x, dim, lambda row: row.cummax(-1)))
lowers("reduction", "cummin")(lambda call, x, dim: _with_indices(x, dim, lambda row: row.cummin(-1)))


def _ranked(call: Call, x: Value, dim: int, count: Any, keep: bool, positions: Callable[[Tensor], Tensor]) -> tuple:
    """PyTorch finds the positions. The values are picked at those, which gives them a gradient."""
    dim = x.wrapped(dim)
    if not x.is_large or not _axis(x, dim).long or not isinstance(count, int):
        raise Unsupported("ranks along a batch axis, or by a count that varies")
    if count > MOST_PICKS:
        raise Unsupported(f"keeps more than {MOST_PICKS} of each row", "For a threshold, use `kthvalue`.")
    found, ranks = Axis(count, count), call.shapes.dim(count)
    ranking = make("ranking", (x.expr,), INT, Ranking(frozenset(x.dims[dim]), (found,), positions))
    at = Value(take(ranking, found, position(ranks)), (*x.dims[:dim], ranks, *x.dims[dim + 1 :]), INT)
    values = picked(call, x, dim, at)
    return tuple(y if keep else y.with_dims(y.dims[:dim] + y.dims[dim + 1 :]) for y in (values, at))


def _as_settled(call: Call, count: Size) -> Size:
    """`min(8, n)` is guarded to stay 8, or else to stay below it."""
    for limit in (int(n) for n in (count.args if isinstance(count, compat.Min) else ()) if n.is_Integer):
        if call.shapes.assumes_not_negative([count - limit]):
            return limit
        call.shapes.assumes_not_negative([limit - 1 - count])
    return count


@lowers("reduction", "topk")
def topk(call: Call, x: Value, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple:
    k = _as_settled(call, k)
    return _ranked(call, x, dim, k, True, lambda row: row.topk(k, -1, largest, sorted).indices)


@lowers("reduction", "kthvalue")
def kthvalue(call: Call, x: Value, k: Any, dim: int = -1, keepdim: bool = False) -> tuple:
    k = _as_settled(call, k)
    return _ranked(call, x, dim, 1 if isinstance(k, int) else k, keepdim, lambda row: row.kthvalue(k, -1, True).indices)


@lowers("reduction", "median.dim")
def median(call: Call, x: Value, dim: int, keepdim: bool = False) -> tuple:
    return _ranked(call, x, dim, 1, keepdim, lambda row: row.median(-1, True).indices)


@lowers("random", "native_dropout")
def dropout(call: Call, x: Value, p: Any, train: bool, seeds: Value) -> tuple[Value, Value]:
    """Each bit is a hash of the seeds and the position, so the backward pass finds the same ones.

    A score pays only for the product of two odd keys, its row's and its column's. Scrambled once, those correlate.
    """
    first, second = (call.shapes.at(seeds, {0: const(at)}) for at in range(2))
    *outer, last = [dim for dim in x.dims if dim] or [()]
    for dim in sorted(outer, key=lambda dim: any(axis.long for axis in dim)):
        first = first.apply("xor", position(dim)).apply("scramble")
    keys = (x.apply("scramble") * 2 + 1 for x in (first, second.apply("xor", position(last)).apply("scramble")))
    bits = apply("mingle", *keys)
    if not isinstance(p, int | float):
        raise Unsupported("drops with a probability that varies")
    kept = bits >= round(p * SCRAMBLED_RANGE)
    factor = kept.where(const(1 / (1 - p) if p < 1 else 0, x.expr.dtype), 0)
    return Value(rounded(x.expr * factor, x.dtype), x.dims, x.dtype), Value(kept, x.dims, BOOL)
