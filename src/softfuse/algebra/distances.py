"""Squared distances as matrix products."""

from __future__ import annotations

from collections import defaultdict

from softfuse.algebra.derivatives import detached
from softfuse.ir.axes import extent, hinted_extent, long_axes
from softfuse.ir.nodes import Node, const, labelled, sum_over
from softfuse.ir.program import Program
from softfuse.ir.transform import replace, walk

# Up to this many coordinates, their differences are taken one by one.
FEW_COORDINATES = 4
# Unlike a root or a logarithm, these do not magnify the rounding of a distance near 0.
_PASSING = ("add", "sub", "mul", "div", "neg", "where", "cast", "narrow", "at_least", "at_most", "maximum", "minimum")


def squared_distance(a: Node, b: Node, over: frozenset) -> Node:
    """|a - b|^2 = |a|^2 - 2 a.b + |b|^2, about the mean of b, so that a common offset cancels first."""
    own = long_axes(b.axes)
    centre = detached(sum_over(b, own) / const(extent(own), b.dtype))
    centre = centre.apply("sub", centre).apply("eq", 0).where(centre, 0)  # one NaN must not reach every distance
    a, b = a - centre, b - centre
    return (sum_over(a * a, over) + sum_over(b * b, over)) - sum_over(a * b, over) * 2


def distances_as_products(program: Program) -> Program:
    """Only under an exponential, which cares for absolute errors alone."""
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in walk(program.values):
        for arg in node.args:
            users[arg].append(node)

    def is_tolerated(node: Node) -> bool:
        passed = (x for x in users[node] if x.op not in ("exp", "exp2", "sigmoid", "pivot"))
        safe = (x.op in _PASSING and (x.op != "div" or x.args[1] is not node) and is_tolerated(x) for x in passed)
        return node not in program.values and all(safe)

    table = {}
    for node in walk(program.values):
        term = node.args[0] if node.op == "sum" and node.is_large else None
        term = term.args[0] if term and term.op == "narrow" else term
        gap = term.args[0] if term and term.op == "mul" and term.args[0] is term.args[1] else None
        gap = gap.args[0] if gap and gap.op == "narrow" else gap
        if gap is None or gap.op != "sub" or hinted_extent(node.over) <= FEW_COORDINATES:
            continue
        if all(len(long_axes(x.axes)) == 1 and node.over <= x.axes for x in gap.args) and is_tolerated(node):
            table[node] = labelled(squared_distance(gap.args[0], gap.args[1], node.over), node.label)
    return program.with_values(replace(program.values, table))
