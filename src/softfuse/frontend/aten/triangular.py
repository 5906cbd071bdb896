"""A product of a large value with a triangle of ones, which is a running sum."""

from __future__ import annotations

from typing import NamedTuple

from softfuse.frontend.values import Shapes, Value
from softfuse.ir.affine import affine
from softfuse.ir.axes import Size, extent
from softfuse.ir.nodes import FALSE, INT, TRUE, clamped, const, position, scan
from softfuse.ir.transform import replace, walk


class Triangle(NamedTuple):
    """It has `weight` where depth <= width + shift, or where depth >= width + shift if it is `reverse`, and else 0."""

    weight: float
    shift: Size
    reverse: bool


def as_triangle(matrix: Value, depth: int, width: int) -> Triangle | None:
    """`depth` and `width` are its last two dimensions, in either order."""
    tests = [x for x in walk([matrix.expr]) if x.op in ("lt", "le")]
    if len(tests) != 1 or len(matrix.dims[depth]) != 1 or len(matrix.dims[width]) != 1:
        return None
    (test,), (along,), (across,) = tests, matrix.dims[depth], matrix.dims[width]
    inside, outside = (replace([matrix.expr], {test: outcome})[0].number for outcome in (TRUE, FALSE))
    gap = affine(test.args[0] - test.args[1] + int(test.op == "lt")) if test.args[0].dtype == INT else None
    if gap is None or None in (inside, outside) or bool(inside) == bool(outside):
        return None
    gap = gap if inside else gap.scaled(-1)._replace(offset=1 - gap.offset)  # the weight is now where gap <= 0
    if (sign := gap.steps.get(along)) not in (1, -1) or gap.steps != {along: sign, across: -sign}:
        return None
    return Triangle(inside or outside, -sign * gap.offset, sign < 0)


def running_sum(shapes: Shapes, x: Value, dim: int, matrix: Value) -> Value | None:
    """sum_j(x_j * [j <= k + shift]) = cumsum(x)[k + shift], along the last dimension of `x` or the one before."""
    triangle, along = as_triangle(matrix, -3 - dim, dim), x.dims[dim]
    if not triangle or len(along) != 1 or not along[0].long or not shapes.equal(*map(extent, matrix.dims[-2:])):
        return None
    sums, place = scan(x.expr, along[0], triangle.reverse), position(along) + const(triangle.shift)
    if triangle.shift != 0:
        has_terms = place < const(extent(along)) if triangle.reverse else place >= 0
        shifted = shapes.at(Value(sums, x.dims, x.dtype), {x.wrapped(dim): clamped(place, extent(along))})
        sums = has_terms.where(shifted, 0)
    return Value(sums * triangle.weight, x.dims, x.dtype)
