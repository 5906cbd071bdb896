"""ATen ops that write to a slice."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import sympy

from softfuse.algebra.detaching import attached, detached, drop_detach
from softfuse.algebra.indices import simplified_at
from softfuse.errors import LeftToEager
from softfuse.frontend.aten.moves import from_start, is_long, pick, replaced
from softfuse.frontend.aten.table import Call, as_dtype, lowers
from softfuse.frontend.values import Value, digits, stays_large
from softfuse.ir.axes import Size, extent
from softfuse.ir.nodes import INT, TRUE, Node, clamped, const, position, rebuild
from softfuse.ir.transform import dependents, replace, rewrite, walk

_LINEAR = ("add", "sub", "neg", "cast", "narrow")


@lowers("move", "slice_scatter")
def slice_scatter(
    call: Call, x: Value, part: Value | None, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Value:
    if part is None:  # it is empty, and so must its place be
        size, *bounds = (n if n is None else call.shapes.hint(n) for n in (extent(x.dims[x.wrapped(dim)]), start, end))
        if range(size or 0)[slice(*bounds)]:
            raise LeftToEager
        return x
    dim, part = x.wrapped(dim), as_dtype(part, x.dtype)
    own, along, first = part.dims[dim], x.dims[dim], from_start(call, start, extent(x.dims[dim]))
    outside = tuple(axis.fresh() for axis in along) if set(along) & set(part.axes) - set(own) else along
    if is_long(own) and not is_long(along):  # or scores that are written into zeros would no longer count as large
        outside = call.shapes.dim(extent(along), long=True) + stays_large(own)
    offset = position(outside) - const(first)
    is_step = offset.apply("mod", const(step)).apply("eq", 0) if step != 1 else TRUE
    inside = (offset >= 0) & (offset < const(extent(own) * step)) & is_step
    place = clamped(offset.apply("floordiv", const(step)), extent(own))
    source = simplified_at(position(own) * const(step) + const(first), digits(place, own))
    edit = Value(call.shapes.at(part, {dim: place}), replaced(part, dim, outside), x.dtype)
    lines = (Value(y, replaced(x, dim, outside), INT) for y in (inside, source, position(outside)))
    (inside, source, here, new, old), dims = call.shapes.broadcast([*lines, edit, x])
    if source.axes:
        moved = replace(nodes := walk([new]), {source: here})
        shared = {y for y in walk([attached(old)]) if y.dtype != INT}
        is_shared = (y in shared for y in rewrite(moved, drop_detach))
        same = {node: y for node, y, wanted in zip(nodes, moved, is_shared, strict=True) if wanted and y is not node}
    else:
        wholes = (old, detached(old)) if old.is_large and is_long(dims[dim]) else ()
        same = {pick(y, dims[dim], source): y for y in wholes}
    return Value(inside.where(_sharing(new, same, inside), old), dims, x.dtype)


def _sharing(edit: Node, same: Mapping[Node, Node], inside: Node) -> Node:
    """An edit of a slice of the whole can read the whole's own nodes, which are the `same` inside the slice.

    Its functions must not see what lies outside, which could make their gradients NaN.
    """
    above = dependents([edit], same.__contains__).difference(same)
    new: dict[Node, Node] = {}
    for node in walk([edit], above.__contains__):
        if node not in above:
            new[node] = same.get(node, node)
        elif not node.is_elementwise:
            return edit
        else:
            args = (new[x] if _is_tame(node) or new[x] is x else inside.where(new[x], 0.5) for x in node.args)
            new[node] = rebuild(node, args)
    return new[edit]


def _is_tame(node: Node) -> bool:
    """Whether a gradient of 0 stays 0 in it."""
    is_scale = node.op in ("mul", "div") and 0 < abs(node.args[1].number or 0) < math.inf
    return is_scale or node.op in _LINEAR or not all(x.dtype.is_floating_point for x in (node, *node.args))


@lowers("move", "select_scatter")
def select_scatter(call: Call, x: Value, part: Value, dim: int, index: Size) -> Value:
    dim = x.wrapped(dim)
    call.require_shape(part, (*x.dims[:dim], *x.dims[dim + 1 :]))
    size = extent(x.dims[dim])
    if not (call.shapes.holds(sympy.Le, -size, index) and call.shapes.holds(sympy.Lt, index, size)):
        raise LeftToEager
    return slice_scatter(call, x, part.with_dims((*part.dims[:dim], (), *part.dims[dim:])), dim, index)
