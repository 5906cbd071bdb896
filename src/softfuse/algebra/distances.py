"""Squared distances as matrix products."""

from __future__ import annotations

from softfuse.ir.axes import hinted_extent, long_axes
from softfuse.ir.nodes import DOUBLE, FLOAT, Node, cast, sum_over

# Up to this many coordinates, their differences are taken one by one.
_FEW_COORDINATES = 4
# The rounding of the three terms in float64, relative to their size.
_NOISE = 1e-14


def _unrounded(node: Node) -> Node:
    return node.args[0] if node.op == "narrow" else node


def distance_as_product(node: Node) -> Node | None:
    """|a - b|^2 = |a|^2 - 2 a.b + |b|^2, in float64, since the terms of near points cancel."""
    if node.op != "sum" or not node.is_large or node.dtype != FLOAT or hinted_extent(node.over) <= _FEW_COORDINATES:
        return None
    term = _unrounded(node.args[0])
    gap = _unrounded(term.args[0]) if term.op == "mul" and term.args[0] is term.args[1] else term
    if gap is term or gap.op != "sub" or not all(len(long_axes(x.axes)) == 1 and node.over <= x.axes for x in gap.args):
        return None
    a, b = (cast(x, DOUBLE) for x in gap.args)
    norms = sum_over(a * a, node.over) + sum_over(b * b, node.over)
    distance = norms - sum_over(a * b, node.over) * 2
    return cast((distance < norms * _NOISE).where(0, distance), FLOAT)
