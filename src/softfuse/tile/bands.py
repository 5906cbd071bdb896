"""Banded products as ordinary ones.

A tile meets only a band of diagonals. The band takes the place of one of the tile's axes in the product, and
`take` shears the tile between the two forms.
"""

from __future__ import annotations

from collections.abc import Mapping

from softfuse.algebra.factors import as_matrix_product
from softfuse.ir.axes import Axis
from softfuse.ir.nodes import Node, clamped, index, labelled, reduce, scatter, size_of, take
from softfuse.ir.transform import substitute
from softfuse.plan.sweep import Sweep


class Bands:
    """`counters` number the blocks of rows and columns. `axes` has the band that stands in for each of those."""

    def __init__(self, sweep: Sweep, blocks: Mapping[Axis, int], counters: Mapping[Axis, Axis]) -> None:
        self.pair, self.blocks, self.counters = (sweep.rows, sweep.columns), blocks, counters
        width = 1 << (blocks[sweep.rows] + blocks[sweep.columns] - 2).bit_length()
        replaced = dict.fromkeys(product.across for product in sweep.products if product.across)
        self.axes = {axis: Axis(width, width, long=True) for axis in replaced}

    def unbanded(self, node: Node) -> Node | None:
        product = as_matrix_product(node)
        if product is None or product.across is None:
            return None
        across, band = product.across, self.axes[product.across]
        (own,) = set(self.pair) - {across}
        start, own_start = (index(self.counters[axis]) * self.blocks[axis] for axis in (across, own))
        # Position 0 of the band is the diagonal through the tile's first `own` and last `across`.
        places = {own: own_start + index(band) - (self.blocks[across] - 1), across: start}
        corner = index(own) - own_start + (self.blocks[across] - 1)
        if node.is_large:
            scores = reduce("sum", product.left * substitute(product.right, places), node.over)
            return take(labelled(scores, node.label), band, clamped(corner - (index(across) - start), band.size))
        at, last = corner - index(band), (size_of(across) - start).apply("minimum", self.blocks[across]) - 1
        inside = (at >= 0) & (at <= last)
        sheared = inside.where(take(product.left, across, inside.where(at, 0)), 0)
        if node.op == "sum":
            return reduce("sum", sheared * substitute(product.right, places), node.over - {across} | {band})
        bins = dict(zip(node.attr.targets, (substitute(at, places) for at in node.args[1:]), strict=True))
        return scatter(reduce("sum", sheared * product.right, [own]), node.over - {across, own} | {band}, bins)
