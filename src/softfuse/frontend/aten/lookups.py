"""ATen ops that read at positions given by another tensor."""

from __future__ import annotations

from collections.abc import Sequence

from softfuse.algebra.detaching import detached
from softfuse.errors import Unsupported
from softfuse.frontend.aten.moves import is_long, replaced
from softfuse.frontend.aten.subscripts import checked
from softfuse.frontend.aten.table import Call, as_dtype, lowers
from softfuse.frontend.values import Value
from softfuse.ir.affine import affine
from softfuse.ir.axes import Dim, extent, flatten
from softfuse.ir.nodes import BOOL, INT, Node
from softfuse.ir.transform import rename


def _looked_up(call: Call, x: Value, places: dict[int, Node], dims: Sequence[Dim]) -> Value:
    for dim in [dim for dim in places if is_long(x.dims[dim])]:
        if len(places) > 1 or len(places[dim].axes) != 1 or not affine(places[dim]):
            raise Unsupported(
                "looks up positions along a long axis", "Index the operands before their product instead."
            )
        (old,) = places[dim].axes  # an `arange`, which makes this a slice
        new = old.fresh(long=True)
        places = {dim: rename(places[dim], {old: new})}
        dims = [tuple(new if axis is old else axis for axis in own) for own in dims]
    if len(set(flatten(dims))) < len(flatten(dims)) or sum(axis.long for axis in flatten(dims)) > 2:
        raise Unsupported("indexes one large value by another")
    return Value(call.shapes.at(x, places), tuple(dims), x.dtype)


@lowers("lookup", "index.Tensor")
def index(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    given = {dim: value for dim, value in enumerate(indices) if value is not None}
    if any(value.expr.dtype != INT or not value.dtype.is_signed for value in given.values()):
        raise Unsupported(
            "selects by a mask, so that the result's size depends on data",
            "Keep the shape, with `where` or `masked_fill`.",
        )
    exprs, shape = call.shapes.broadcast(list(given.values()))
    x = call.shapes.current(x)
    places = {dim: checked(call, expr, extent(x.dims[dim]), True) for dim, expr in zip(given, exprs, strict=True)}
    at = min(given) if max(given) - min(given) + 1 == len(given) else 0
    rest = [other for dim, other in enumerate(x.dims) if dim not in given]
    return _looked_up(call, x, places, [*rest[:at], *shape, *rest[at:]])


@lowers("pointwise", "index_put")
def index_put(call: Call, x: Value, indices: Sequence[Value | None], fill: Value, accumulate: bool = False) -> Value:
    *skipped, mask = indices
    if any(skipped) or mask is None or mask.dtype != BOOL or fill.axes:
        raise Unsupported("assigns by anything but one boolean mask and one number")
    mask = mask.with_dims([*mask.dims, *[()] * (len(x.dims) - len(skipped) - len(mask.dims))])
    (old, chosen, new), dims = call.shapes.broadcast([x, mask, as_dtype(fill, x.dtype).with_dims(())])
    return Value(chosen.where(old + new if accumulate else new, old), dims, x.dtype)


@lowers("lookup", "index_select")
def index_select(call: Call, x: Value, dim: int, indices: Value) -> Value:
    dim = x.wrapped(dim)
    place = checked(call, indices.expr, extent(x.dims[dim]), False)
    return _looked_up(call, x, {dim: place}, replaced(x, dim, indices.axes))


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
