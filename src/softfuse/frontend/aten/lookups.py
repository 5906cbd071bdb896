"""ATen ops that read at positions given by another tensor."""

from __future__ import annotations

from collections.abc import Sequence

from softfuse.algebra.detaching import detached
from softfuse.errors import Unsupported
from softfuse.frontend.aten.moves import is_long
from softfuse.frontend.aten.picks import indexed_dims, picked_by
from softfuse.frontend.aten.subscripts import checked
from softfuse.frontend.aten.table import Call, lowers
from softfuse.frontend.values import Value
from softfuse.ir.affine import affine
from softfuse.ir.axes import Dim, extent, flatten
from softfuse.ir.nodes import INT, Node
from softfuse.ir.transform import rename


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
    exprs, shape = call.shapes.broadcast(list(given.values()))
    return {dim: Value(expr, shape, INT) for dim, expr in zip(given, exprs, strict=True)}


@lowers("lookup", "index.Tensor")
def index(call: Call, x: Value, indices: Sequence[Value | None], wraps: bool = True) -> Value:
    given = broadcast_indices(call, indices)
    x = call.shapes.current(x)
    places = {dim: checked(call, at.expr, extent(x.dims[dim]), wraps) for dim, at in given.items()}
    if x.is_large and any(is_long(x.dims[dim]) for dim in given) and not _is_slice(places):
        return picked_by(call, x, given)
    return _looked_up(call, x, places, indexed_dims(x.dims, given, given[min(given)].dims))


@lowers("lookup", "index_select")
def index_select(call: Call, x: Value, dim: int, indices: Value) -> Value:
    return index(call, x, [*[None] * x.wrapped(dim), indices.with_dims([indices.axes])], wraps=False)


@lowers("lookup", "embedding")
def embedding(
    call: Call, table: Value, indices: Value, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Value:
    if by_frequency or sparse:
        raise Unsupported("asks for a sparse or rescaled gradient")
    place = checked(call, indices.expr, extent(table.dims[0]), False)
    found = _looked_up(call, table, {0: place}, (*indices.dims, table.dims[1]))
    if padding < 0:
        return found
    return Value(place.apply("eq", padding).where(detached(found.expr), found.expr), found.dims, found.dtype)
