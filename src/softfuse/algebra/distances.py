"""Squared distances as matrix products: |a - b|^2 = |a|^2 - 2 a.b + |b|^2."""

from __future__ import annotations

from softfuse.ir.axes import hinted_extent, long_axes
from softfuse.ir.nodes import DOUBLE, FLOAT, Node, cast, sum_over
from softfuse.ir.program import Program
from softfuse.ir.transform import frontier

# Up to this many coordinates, their differences are taken one by one.
_FEW_COORDINATES = 4
# The rounding of the three terms in float64, relative to their size.
_NOISE = 1e-14


def norm_from_square(x: Node) -> Node:
    """A square root whose gradient at 0 is 0, as that of a norm is."""
    zero = x.apply("eq", 0)
    return zero.where(0, zero.where(1, x).apply("sqrt"))


def with_distances_as_products(program: Program) -> Program:
    return program.rewritten(_without_root).rewritten(_as_product)


def _without_root(node: Node) -> Node | None:
    """As in `cdist(a, b) ** 2`."""
    squares = frontier(node.args, lambda x: bool(x.over)) if node.op == "mul" and node.args[0] is node.args[1] else ()
    return next((x for x in squares if _gap(x) and norm_from_square(x) is node.args[0]), None)


def _as_product(node: Node) -> Node | None:
    """In float64, since the terms of near points cancel. That holds for bfloat16 too: they may share a coordinate."""
    if not (gap := _gap(node)):
        return None
    a, b = (cast(x, DOUBLE) for x in gap.args)
    norms = sum_over(a * a, node.over) + sum_over(b * b, node.over)
    distance = norms - sum_over(a * b, node.over) * 2
    return cast((distance < norms * _NOISE).where(0, distance), FLOAT)


def _gap(node: Node) -> Node | None:
    """The difference of two points with many coordinates, if this is its squared norm."""
    if node.op != "sum" or not node.is_large or node.dtype != FLOAT or hinted_extent(node.over) <= _FEW_COORDINATES:
        return None
    term = _unrounded(node.args[0])
    if term.op != "mul" or term.args[0] is not term.args[1] or (gap := _unrounded(term.args[0])).op != "sub":
        return None
    return gap if all(len(long_axes(x.axes)) == 1 and node.over <= x.axes for x in gap.args) else None


def _unrounded(node: Node) -> Node:
    return node.args[0] if node.op == "narrow" else node
