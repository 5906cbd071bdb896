"""Writes out short axes that are mixed within a tile, such as heads or the coordinates of a point.

With such an axis on the grid, each position would compute the scores of all the others again.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from softfuse.algebra.factors import as_matrix_product, factors
from softfuse.ir.axes import Axis, Symbols, evaluate, extent, long_axes, ordered
from softfuse.ir.nodes import Node, const, index, rebuild, reduce
from softfuse.ir.program import Program
from softfuse.ir.transform import rewrite, substitute, walk

# Mixing grows the kernel with the square of this.
_LONGEST = 16
_LONGEST_IN_A_BIAS = 64


def _mixed_axes(program: Program) -> set[Axis]:
    nodes = walk(program.values)
    products = {node: product for node in nodes if (product := as_matrix_product(node))}
    found: set[Axis] = set()
    for node in nodes:
        if node.op == "sum" and node.is_large and node not in products:
            new, is_pairwise = _new_axes(node), any(x.op == "sub" and x.is_large for x in walk(_large_factors(node)))
            if node.args[0].inexact:
                found |= _no_longer_than(_LONGEST, node.over | new) if new else set()
            elif new or is_pairwise:  # no product is repeated, so the axis that comes out can stay on the grid
                found |= _no_longer_than(_LONGEST_IN_A_BIAS if new else _LONGEST, node.over)
    return found - {product.feature for product in products.values()}


def _large_factors(total: Node) -> list[Node]:
    return [x for x in factors(total.args[0]) if x.is_large]


def _new_axes(total: Node) -> frozenset[Axis]:
    return total.axes.difference(*(x.axes for x in _large_factors(total)))


def mixings(nodes: Iterable[Node]) -> dict[Node, frozenset[Axis]]:
    """The large sums of scores, each with the axes that it adds to them."""
    sums = (x for x in nodes if x.op == "sum" and x.is_large and x.args[0].inexact and not as_matrix_product(x))
    return {x: _new_axes(x) for x in sums}


def repeats_of_a_score(nodes: Sequence[Node], symbols: Symbols) -> int:
    """How often a kernel computes one. Each mixing that is not written out repeats all that lies below it."""
    added, repeats = mixings(nodes), dict.fromkeys(nodes, 1)
    for node in (x for x in nodes if x.is_large):
        below = max((repeats[x] for x in node.args), default=1)
        repeats[node] = below * evaluate(extent(added.get(node, ())), symbols)
    return max(repeats.values(), default=1)


def _no_longer_than(limit: int, axes: frozenset[Axis]) -> set[Axis]:
    return {axis for axis in axes if isinstance(axis.size, int) and axis.size <= limit and not axis.long}


def unroll_mixed_axes(program: Program) -> Program:
    mixed = _mixed_axes(program)

    def unroll(node: Node) -> Node | None:
        if not node.over or not any(arg.is_large for arg in node.args):
            return None
        for axis in ordered(mixed & node.over) if node.op == "sum" else ():
            terms = (substitute(node.args[0], {axis: const(at)}) for at in range(axis.size))
            total = functools.reduce(Node.__add__, terms)
            return reduce("sum", total, node.over - {axis}) if len(node.over) > 1 else total
        for axis in ordered(mixed & node.axes) if long_axes(node.over) and node.op != "scatter" else ():
            cases = [rebuild(node, (substitute(x, {axis: const(at)}) for x in node.args)) for at in range(axis.size)]
            chosen = cases.pop()
            for at, case in enumerate(cases):
                chosen = index(axis).apply("eq", at).where(case, chosen)
            return chosen
        return None

    return program.with_values(rewrite(program.values, unroll)) if mixed else program
