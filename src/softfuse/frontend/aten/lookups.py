"""ATen ops that read at positions given by another tensor, or search a list for positions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from softfuse.algebra.detaching import detached
from softfuse.errors import LeftToEager, Unsupported
from softfuse.frontend.aten.moves import is_long
from softfuse.frontend.aten.picks import are_at_most, indexed_dims, picked_by
from softfuse.frontend.aten.reductions import max_over
from softfuse.frontend.aten.subscripts import checked
from softfuse.frontend.aten.table import Call, as_dtype, lowers
from softfuse.frontend.values import Value
from softfuse.ir.affine import affine
from softfuse.ir.axes import Dim, extent, flatten, hinted_extent
from softfuse.ir.nodes import BOOL, INT, Node, cast, sum_over
from softfuse.ir.transform import rename

INDEX_DTYPES = (torch.int32, torch.int64)
_SPREAD = 8  # a statistic is found again for each position that is looked up, so it is stored if they are many more
_LONGEST_LIST = 64  # beyond this, comparing with each entry is slower on a CPU than eager's binary search


def _is_slice(places: dict[int, Node]) -> bool:
    """Whether there is one index, and that an `arange`."""
    return len(places) == 1 and all(len(x.axes) == 1 and affine(x) for x in places.values())


def _looked_up(call: Call, x: Value, places: dict[int, Node], dims: Sequence[Dim]) -> Value:
    for dim in [dim for dim in places if is_long(x.dims[dim])]:
        if not _is_slice(places):
            raise Unsupported(
                "looks up positions along a long axis", "Index the operands before their product instead."
            )
        (old,) = places[dim].axes
        new = old.fresh(long=True)
        places = {dim: rename(places[dim], {old: new})}
        dims = [tuple(new if axis is old else axis for axis in own) for own in dims]
    if len(set(flatten(dims))) < len(flatten(dims)) or sum(axis.long for axis in flatten(dims)) > 2:
        raise Unsupported("indexes one large value by another")
    return Value(call.shapes.at(x, places), tuple(dims), x.dtype)


def broadcast_indices(call: Call, indices: Sequence[Value | None]) -> dict[int, Value]:
    given = {dim: value for dim, value in enumerate(indices) if value is not None}
    if any(value.expr.dtype != INT or not value.dtype.is_signed for value in given.values()):
        raise Unsupported(
            "selects by a mask, so that the result's size depends on data",
            "Keep the shape, with `where` or `masked_fill`.",
        )
    if any(value.dtype not in INDEX_DTYPES for value in given.values()):
        raise LeftToEager
    exprs, shape = call.shapes.broadcast(list(given.values()))
    return {dim: Value(expr, shape, INT) for dim, expr in zip(given, exprs, strict=True)}


@lowers("lookup", "index.Tensor")
def index(call: Call, x: Value, indices: Sequence[Value | None], wraps: bool = True) -> Value:
    given = broadcast_indices(call, indices)
    x = call.shapes.current(x)
    places = {dim: checked(call, at.expr, extent(x.dims[dim]), wraps) for dim, at in given.items()}
    is_few = x.expr.inexact and hinted_extent(given[min(given)].axes) <= _SPREAD * hinted_extent(x.axes)
    if (x.is_large or is_few) and any(is_long(x.dims[dim]) for dim in given) and not _is_slice(places):
        return picked_by(call, x, given)
    return _looked_up(call, x, places, indexed_dims(x.dims, given, given[min(given)].dims))


@lowers("lookup", "index_select")
def index_select(call: Call, x: Value, dim: int, indices: Value) -> Value:
    if len(indices.dims) > 1:
        raise LeftToEager
    return index(call, x, [*[None] * x.wrapped(dim), indices.with_dims([indices.axes])], wraps=False)


@lowers("lookup", "take")
def take(call: Call, x: Value, indices: Value) -> Value:
    if indices.dtype != INT:
        raise LeftToEager
    return index(call, x.with_dims([x.axes]), [indices])


@lowers("lookup", "embedding")
def embedding(
    call: Call, table: Value, indices: Value, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Value:
    if indices.dtype not in INDEX_DTYPES:
        raise LeftToEager
    if by_frequency or sparse:
        raise Unsupported("asks for a sparse or rescaled gradient")
    place = checked(call, indices.expr, extent(table.dims[0]), False)
    found = _looked_up(call, table, {0: place}, (*indices.dims, table.dims[1]))
    if padding < 0:
        return found
    return Value(place.apply("eq", padding).where(detached(found.expr), found.expr), found.dims, found.dtype)


def _pairs(call: Call, x: Value, listed: Value) -> tuple[Node, Node, tuple[Dim, ...], Dim]:
    """Each element beside each of a short list, with the elements' dimensions and the list's axes."""
    if not are_at_most(call, listed.axes, _LONGEST_LIST):
        raise Unsupported(f"searches a list of more than {_LONGEST_LIST}", "Compute the position by a formula instead.")
    dtype = torch.promote_types(x.dtype, listed.dtype)
    pair = x.with_dims((*x.dims, ())), listed.with_dims((listed.axes,))
    (element, entry), (*dims, over) = call.shapes.broadcast([as_dtype(y, dtype) for y in pair])
    return element, entry, tuple(dims), over


@lowers("lookup", "bucketize.Tensor")
def bucketize(call: Call, x: Value, edges: Value, out_int32: bool = False, right: bool = False) -> Value:
    if len(edges.dims) != 1:
        raise LeftToEager
    element, edge, dims, over = _pairs(call, x, edges)
    is_past = ~(element < edge) if right else ~(element <= edge)  # a NaN is past them all
    return Value(sum_over(cast(is_past, INT), over), dims, call.dtype)


@lowers("lookup", "searchsorted.Tensor")
def search_sorted(
    call: Call,
    edges: Value,
    x: Value,
    out_int32: bool = False,
    right: bool = False,
    side: Any = None,
    sorter: Any = None,
) -> Value:
    if len(edges.dims) != 1 or sorter or side not in (None, "right", "left") or (right and side == "left"):
        raise Unsupported("searches several lists, or one with a sorter")
    return bucketize(call, x, edges, out_int32, right or side == "right")


@lowers("lookup", "isin.Tensor_Tensor")
def isin(call: Call, x: Value, members: Value, assume_unique: bool = False, invert: bool = False) -> Value:
    element, member, dims, over = _pairs(call, x, members)
    found = max_over(element.apply("eq", member), over)
    return Value(~found if invert else found, dims, BOOL)
