"""Writes out short axes that are mixed within a tile, such as heads or the coordinates of a point.

With such an axis on the grid, each position would compute the scores of all the others again.
"""

from __future__ import annotations

import functools
import itertools

from softfuse.algebra.factors import as_matrix_product
from softfuse.ir.axes import Axis, extent, hinted_extent, long_axes, ordered
from softfuse.ir.nodes import BOOL, Node, const, index, labelled, rebuild, reduce
from softfuse.ir.program import Program
from softfuse.ir.transform import rewrite, substitute, walk
from softfuse.plan.mixing import MOST_IN_A_TILE, large_factors, mixings, new_axes, reduces_products, spread_again
from softfuse.plan.target import Target

# Mixing grows the kernel with the square of this.
_LONGEST = 16
_LONGEST_IN_A_BIAS = 64
_MOST_NODES = 256


def mixed_axes(program: Program, target: Target) -> set[Axis]:
    nodes = walk(program.values)
    products = {node: product for node in nodes if (product := as_matrix_product(node))}
    found = {axis for node, new in mixings(nodes).items() for axis in _no_longer_than(_LONGEST, node.over | new)}
    if not target.tiles_in_registers:
        found |= _normalised_axes(nodes, _LONGEST if target.keeps_ties else MOST_IN_A_TILE)  # or else they are stored
    for node in nodes:
        if node.op == "sum" and node.is_large and not node.args[0].inexact and node not in products:
            new, is_pairwise = new_axes(node), any(x.op == "sub" and x.is_large for x in walk(large_factors(node)))
            if new or is_pairwise:  # no product is repeated, so the axis that comes out can stay on the grid
                found |= _no_longer_than(_LONGEST_IN_A_BIAS if new else _LONGEST, node.over)
    kept = _compared_axes(nodes) if target.keeps_ties else set()
    return found - kept - {product.feature for product in products.values()}


def _compared_axes(nodes: list[Node]) -> set[Axis]:
    """Those of a maximum of long sums. A copy that was written out would add up in another sweep, and miss it."""
    maxima = (x for x in nodes if x.op == "max" and x.is_large and len(x.args) == 1)
    sums = ((x, y) for x in maxima for y in walk(x.args) if y.op == "scan" or (y.op == "sum" and y.reduces_large))
    return {axis for maximum, total in sums for axis in maximum.over & total.axes}


def _normalised_axes(nodes: list[Node], most: int) -> set[Axis]:
    """As by a softmax over heads. On a GPU, so many tiles at once would spill, and take minutes to compile."""
    spread = spread_again(nodes, reduces_products).values()
    return {x for axes in spread if hinted_extent(axes) <= most for x in _no_longer_than(most, axes)}


def _no_longer_than(limit: int, axes: frozenset[Axis]) -> set[Axis]:
    return {axis for axis in axes if isinstance(axis.size, int) and axis.size <= limit and not axis.long}


def nest_sum(node: Node) -> Node | None:
    """A sum for each short axis. It then rounds alike whichever of them a pass writes out."""
    is_short_sum = node.op == "sum" and node.is_large and not long_axes(node.over)
    if not is_short_sum or not node.dtype.is_floating_point or len(node.over) < 2:
        return None
    product = as_matrix_product(node)
    innermost_first = sorted(node.over, key=lambda x: (not product or x is not product.depth, -x.serial))
    nested = functools.reduce(lambda x, axis: reduce("sum", x, [axis]), innermost_first, node.args[0])
    return labelled(nested, node.label)


def unroll(program: Program, mixed: set[Axis]) -> Program:
    def written_out(node: Node) -> Node | None:
        if not node.over or not any(arg.is_large for arg in node.args):
            return None
        for axis in ordered(mixed & node.over) if node.op == "sum" else ():
            terms = (substitute(node.args[0], {axis: const(at)}) for at in range(axis.size))
            if as_matrix_product(node):  # a sum of its terms would be none
                return functools.reduce(Node.__add__, (reduce("sum", x, node.over - {axis}) for x in terms))
            total = functools.reduce(Node.__add__, terms)
            return reduce("sum", total, node.over - {axis}) if len(node.over) > 1 else total
        for axis in ordered(mixed & node.axes) if long_axes(node.over) and node.op != "scatter" else ():
            cases = [rebuild(node, (substitute(x, {axis: const(at)}) for x in node.args)) for at in range(axis.size)]
            chosen = cases.pop()
            for at, case in enumerate(cases):
                chosen = index(axis).apply("eq", at).where(case, chosen)
            return chosen
        return None

    return program.with_values(rewrite(program.values, written_out)) if mixed else program


def write_out_short_reduction(node: Node) -> Node | None:
    """Of a mask or bias, as over the coordinates of a window. A loop in each tile would hide it from the bounds."""
    if node.op not in ("sum", "max") or not node.is_large or len(node.args) > 1 or node.args[0].inexact:
        return None
    (term,), axes = node.args, ordered(node.over)
    repeated = [x for x in walk([term]) if not x.axes.isdisjoint(axes)]
    if _no_longer_than(_LONGEST, node.over) != node.over or extent(axes) * len(repeated) > _MOST_NODES:
        return None
    if as_matrix_product(node) or not all(x.is_elementwise for x in repeated):
        return None
    places = itertools.product(*(map(const, range(axis.size)) for axis in axes))
    join = "add" if node.op == "sum" else "or" if node.dtype == BOOL else "maximum"
    terms = (substitute(term, dict(zip(axes, at, strict=True))) for at in places)
    return functools.reduce(lambda a, b: a.apply(join, b), terms)
