"""The range of each value over one tile, as expressions that a kernel evaluates before it visits the tile."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

from softfuse.algebra.bounds import Interval, intervals, of_bounds
from softfuse.algebra.factors import as_matrix_product
from softfuse.ir.affine import affine
from softfuse.ir.axes import Axis, Dim, long_axes, ordered
from softfuse.ir.nodes import BOOL, TRUE, Buffer, Node, const, index, load, lowest, opposite, reduce, size_of
from softfuse.ir.transform import substitute, walk
from softfuse.plan.sweep import Sweep, block_number

# Covers the rounding of a product and of its bound, in half precision too.
_SLACK = 1.02
# Of a mask in a table. A tile reads each of its entries to find its own kind.
_SMALLEST_BLOCK, _MOST_ENTRIES = 16, 81
_LIKELY_BLOCK = 32  # where its size is known only at run time; under a smaller one no tile may be skipped


class Summary(NamedTuple):
    """The least or greatest of `value` in each block of its long axes. `buffer` has a dimension per axis.

    With `norm_along`, it is of the value's norms along that axis.
    """

    buffer: Buffer
    value: Node
    greatest: bool
    norm_along: Axis | None = None

    @property
    def axes(self) -> Dim:
        return ordered(self.value.axes - {self.norm_along})


def least(node: Node, axis: Axis) -> Node:
    return opposite(reduce("max", opposite(node), [axis]))


def block_count(axis: Axis, block: int) -> Axis:
    return Axis((axis.size + block - 1) // block, -(-axis.hint // block))


class Ranges:
    """Bounds vary along `tiles`, which numbers the blocks of columns.

    `floors` gives, for a maximum that the sweep is still finding, a value that it has already reached.
    """

    def __init__(self, sweep: Sweep, blocks: Mapping[Axis, int], tiles: Axis) -> None:
        self.sweep, self.blocks, self.tiles = sweep, blocks, tiles
        self.floors: dict[Node, Node] = {}
        self.summaries: dict[Buffer, Summary] = {}
        self.entries: dict[tuple[Node, int], Axis] = {}  # along a table's dimension, for its summary
        self._summarised: dict[tuple[Node, Axis | None], Interval] = {}

    def of(self, node: Node) -> Interval:
        return intervals([node], self._given, integers=2**63)[node]

    def over_rows(self, node: Node) -> Interval:
        return Interval(least(node, self.sweep.rows), reduce("max", node, [self.sweep.rows]))

    def _given(self, node: Node) -> Interval | None:
        rows, columns = self.sweep.rows, self.sweep.columns
        if node in self.floors:
            return Interval(self.floors[node], None)
        below = walk([node])
        if any(columns in x.over or x.op == "scan" for x in below):
            return None
        if columns not in node.axes:
            return self.over_rows(node) if rows in node.axes else Interval(node, node)
        if node.op == "index":
            first = index(self.tiles) * self.blocks[columns]
            return Interval(first, (first + (self.blocks[columns] - 1)).apply("minimum", size_of(columns) - 1))
        if not node.is_large:
            return self._summary(node) if any(x.op == "load" and columns in x.axes for x in below) else None
        if node.op == "load":
            return self._summary(node) if self._pays_to_summarise(node) else self._of_blocks(node)
        product = as_matrix_product(node)
        if product is None or node.over != {product.depth}:
            return None
        # By Cauchy and Schwarz.
        a, b = (self._greatest_norm(side, product.depth) for side in (product.left, product.right))
        bound = a and b and a * b * _SLACK
        return Interval(bound and -bound, bound)

    def _of_blocks(self, lookup: Node) -> Interval | None:
        """For a table with an entry for each block, as in `table[i // 64, j // 64]` or `table[i, j // 64]`."""
        places, choices, covered = list(lookup.args), {}, TRUE
        for at, subscript in enumerate(lookup.args):
            count = self._blocks_in_tile(subscript)
            low, high = self.of(subscript) if count else (None, None)
            if low and high:
                axis = self.entries.setdefault((lookup, at), Axis(lookup.attr.shape[at], count))
                later = ((low + n).apply("minimum", high) for n in range(1, 1 if low is high else count))
                places[at], choices[axis], covered = index(axis), [low, *later], covered & (high - low < count)
        entry = load(lookup.attr, places)
        if lookup.inexact or entry.is_large or math.prod(map(len, choices.values())) > _MOST_ENTRIES:
            return None
        wanted = [dict(zip(choices, x, strict=True)) for x in itertools.product(*choices.values())]
        ends = self._summary(entry) if long_axes(entry.axes) else (entry, entry)
        lows, highs = ([end and substitute(end, at) for at in wanted] for end in ends)
        if lookup.dtype == BOOL:
            return Interval(of_bounds("and", covered, *lows), of_bounds("or", ~covered, *highs))
        low, high, bottom = of_bounds("minimum", *lows), of_bounds("maximum", *highs), lowest(lookup.dtype)
        return Interval(low and covered.where(low, bottom), high and covered.where(high, opposite(bottom)))

    def _blocks_in_tile(self, subscript: Node) -> int:
        """How many values it is likely to have there, or 0 if it does not number blocks."""
        axes, quotients = long_axes(subscript.axes), [x for x in walk([subscript]) if x.op == "floordiv" and x.axes]
        if (len(axes), len(quotients)) != (1, 1) or quotients[0] is block_number(axes[0]):  # as in a running sum
            return 0
        tile, divisor = self.blocks[axes[0]], quotients[0].args[1]
        if divisor.number is None:
            return 0 if divisor.axes else -(-tile // _LIKELY_BLOCK) + 1
        if (size := divisor.number) < _SMALLEST_BLOCK:
            return 0
        is_aligned = quotients[0].args[0] is index(axes[0]) and 0 in (tile % size, size % tile)
        return -(-tile // size) + (not is_aligned)

    def _greatest_norm(self, side: Node, depth: Axis) -> Node | None:
        if side.op == "load" and not side.is_large and self.sweep.columns in side.axes:
            return self._summary(side, depth).high  # which PyTorch finds in one pass
        square = self._greatest_square(side, depth)
        return square and square.apply("sqrt")

    def _greatest_square(self, side: Node, depth: Axis) -> Node | None:
        if not side.is_large:
            return self.of(reduce("sum", side * side, [depth])).high
        diagonals = Axis(side.attr.shape[-2], self.sweep.rows.hint)  # of a banded product's table
        row = load(side.attr, (*side.args[:-2], index(diagonals), side.args[-1]))
        return self._summary(reduce("max", reduce("sum", row * row, [depth]), [diagonals])).high

    def _pays_to_summarise(self, dense: Node) -> bool:
        """A float for every score takes as long to summarise as to use."""
        is_matrix = all(affine(arg) and len(long_axes(arg.axes)) < 2 for arg in dense.args)
        is_shared = not self.sweep.batch or not dense.axes.issuperset(self.sweep.batch)
        return is_matrix and not dense.inexact and (is_shared or not dense.dtype.is_floating_point)

    def _summary(self, node: Node, norm_along: Axis | None = None) -> Interval:
        if (node, norm_along) not in self._summarised:
            rows, axes = self.sweep.rows, ordered(node.axes - {norm_along})
            places = {self.sweep.columns: index(self.tiles)}
            places[rows] = reduce("max", index(rows), [rows]).apply("floordiv", self.blocks[rows])
            shape = tuple(block_count(axis, self.blocks[axis]).size if axis.long else axis.size for axis in axes)
            ends = []
            for name in ("least", "greatest"):
                buffer = Buffer(name, shape, node.dtype)
                self.summaries[buffer] = Summary(buffer, node, name == "greatest", norm_along)
                ends.append(load(buffer, (places.get(axis) or index(axis) for axis in axes)))
            self._summarised[node, norm_along] = Interval(*ends)
        return self._summarised[node, norm_along]


class Guesses(Ranges):
    """For a first look, which a second corrects. It takes products for 0, and so need not wait for the rows' norms."""

    def __init__(self, exact: Ranges) -> None:
        super().__init__(exact.sweep, exact.blocks, exact.tiles)
        self.entries, self.exact = exact.entries, exact
        # A maximum beats a 0, and a pivot's floor leaves room for ordinary products.
        self.floors = {x: const(1 if x.op == "max" else -16, x.dtype) for x in exact.floors}

    def _greatest_norm(self, side: Node, depth: Axis) -> Node | None:
        return const(0, side.dtype)

    def _summary(self, node: Node, norm_along: Axis | None = None) -> Interval:
        return self.exact._summary(node, norm_along)


class StripRanges(Ranges):
    """Bounds for each column of one tile, over the `height` rows that `strips` picks from its block."""

    def __init__(self, coarse: Ranges, strips: Axis, height: int) -> None:
        sweep, blocks = coarse.sweep, coarse.blocks
        super().__init__(sweep, blocks, sweep.columns)
        self.coarse, self.entries = coarse, coarse.entries
        self.inside = (
            index(sweep.rows).apply("mod", blocks[sweep.rows]).apply("floordiv", height).apply("eq", index(strips))
        )
        self.tile = reduce("max", index(sweep.columns), [sweep.columns]).apply("floordiv", blocks[sweep.columns])

    def over_rows(self, node: Node) -> Interval:
        low, high = self.coarse.over_rows(node)
        assert low and high
        return Interval(*(self.coarse.over_rows(self.inside.where(node, x))[at] for at, x in enumerate((high, low))))

    def _given(self, node: Node) -> Interval | None:
        is_of_columns = self.sweep.columns in node.axes and not node.is_large
        return (
            Interval(node, node)
            if is_of_columns and all(x.is_elementwise for x in walk([node]))
            else super()._given(node)
        )

    def _summary(self, node: Node, norm_along: Axis | None = None) -> Interval:
        ends = self.coarse._summary(node, norm_along)
        return Interval(*(end and substitute(end, {self.coarse.tiles: self.tile}) for end in ends))
