"""Reads a few elements of each row of a large value, without storing it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

import sympy

from softfuse.errors import Unsupported
from softfuse.frontend.aten.moves import is_long, pick, replaced, window
from softfuse.frontend.aten.subscripts import checked
from softfuse.frontend.aten.table import Call, lowers
from softfuse.frontend.values import Value
from softfuse.ir.affine import factors_of
from softfuse.ir.axes import Dim, extent, flatten, long_axes
from softfuse.ir.nodes import INT, const
from softfuse.ir.transform import rebind

Item = TypeVar("Item")

# Each pick costs a sweep, or at least a comparison for every score.
MOST_PICKS = 128
# Where each row has its own, 16 take about three times as long as eager on a CPU.
_MOST_OF_ITS_OWN = 16


def are_at_most(call: Call, several: Dim, count: int) -> bool:
    """A dynamic size is guarded to stay so."""
    return not is_long(several) and call.shapes.assumes_not_negative([sympy.sympify(count - extent(several))])


@lowers("lookup", "gather")
def gather(call: Call, x: Value, dim: int, at: Value, sparse_grad: bool = False) -> Value:
    return picked(call, x, x.wrapped(dim), at)


def picked(call: Call, x: Value, dim: int, at: Value) -> Value:
    """x[at] along one dimension, where `at` has the other dimensions too."""
    pairs = zip(replaced(x, dim, ()), at.dims, strict=True)
    if any(own and not call.shapes.equal(extent(own), extent(new)) for own, new in pairs):
        raise Unsupported("gathers from only a part of a large value")
    return _picked(call, x, dim, at, wraps=False, most=MOST_PICKS)


def _picked(call: Call, x: Value, dim: int, at: Value, wraps: bool, most: int) -> Value:
    """`at` is broadcast. Along a long axis, the tile that holds the element adds it to zeros."""
    along, rest = x.dims[dim], replaced(x, dim, ())
    (_, place), dims = call.shapes.broadcast([Value(const(0), rest, INT), at])
    along = call.shapes.factors(along)
    apart = tuple(axis.fresh() if axis in flatten(dims) else axis for axis in along)
    expr = call.shapes.onto(x, [apart if other == dim else own for other, own in enumerate(dims)])
    place = checked(call, place, extent(along), wraps)
    # Scores of another head for each row would be no matrix product, and would round otherwise.
    stays_a_product = not x.expr.inexact or not long_axes(place.axes)
    if not x.is_large or (not is_long(along) and stays_a_product):
        return Value(call.shapes.at(Value(expr, (apart,), x.dtype), {0: place}), dims, x.dtype)
    several = flatten(new for new, own in zip(dims, rest, strict=True) if not own)
    if not are_at_most(call, several, most):
        raise Unsupported(
            "gathers many positions along a long axis", "Gather from the operands before their product instead."
        )
    return Value(pick(expr, apart, rebind(place, apart)), dims, x.dtype)


def counted_dims(call: Call, x: Value, indices: Mapping[int, Value]) -> dict[int, int]:
    """For each dimension of the indices along which one of them counts from 0, the dimension of `x` that it indexes.

    That one stays as it is, as the rows do in `x[arange(n), labels]`.
    """
    found: dict[int, int] = {}
    for dim, index in sorted(indices.items(), key=lambda pair: not is_long(x.dims[pair[0]])):
        for at, own in enumerate(index.dims):
            counts = own and at not in found and factors_of(index.expr, extent(own)) == own
            if counts and call.shapes.is_at_most(extent(own), extent(x.dims[dim])):
                found[at] = dim
    return found


def indexed_dims(dims: Sequence[Item], indexed: Collection[int], shape: Sequence[Item]) -> list[Item]:
    """What indices of this shape make of `dims`. Their own come first, unless they index neighbours."""
    at = min(indexed) if max(indexed) - min(indexed) + 1 == len(indexed) else 0
    rest = [own for dim, own in enumerate(dims) if dim not in indexed]
    return [*rest[:at], *shape, *rest[at:]]


def picked_by(call: Call, x: Value, indices: Mapping[int, Value]) -> Value:
    """x[indices] of a large value. The indices have the same dimensions."""
    shape, counted = indices[min(indices)].dims, counted_dims(call, x, indices)
    for at, dim in counted.items():
        x = window(call, x, dim, 0, extent(shape[at]))
    others = sorted(indices.keys() - counted.values(), key=lambda dim: is_long(x.dims[dim]))
    if sum(is_long(x.dims[dim]) for dim in others) > 1:
        raise Unsupported(
            "looks up pairs of positions along both long axes", "Index the operands before their product instead."
        )
    staying: list[Dim] = [x.dims[counted[at]] if at in counted else () for at in range(len(shape))]
    of_indices = indexed_dims([()] * len(x.dims), indices, shape)
    x = x.with_dims([*indexed_dims(x.dims, indices, staying), *(x.dims[dim] for dim in others)])
    most = _MOST_OF_ITS_OWN if counted else MOST_PICKS
    for waiting, dim in reversed(list(enumerate(others, 1))):
        index = indices[dim].with_dims([*of_indices, *[()] * waiting])
        x = _picked(call, call.shapes.current(x), len(x.dims) - 1, call.shapes.current(index), True, most)
        x = x.with_dims(x.dims[:-1])
    (expr, _), dims = call.shapes.broadcast([x, Value(const(0), tuple(of_indices), INT)])
    return Value(expr, dims, x.dtype)
