"""Values that depend on a row and a column only through their difference, as relative position biases do.

Such a value has one entry per diagonal. It is computed once into a short buffer and read back through strides, and
its gradient is summed along diagonals before it is sorted into a table.
"""

from __future__ import annotations

import torch

from softfuse.algebra.bounds import intervals, positions_in_range
from softfuse.algebra.factors import as_matrix_product, by_offset
from softfuse.ir.affine import affine
from softfuse.ir.axes import Axis, long_axes, ordered
from softfuse.ir.nodes import BOOL, INT, TRUE, Node, clamped, const, index, load, reduce, scatter
from softfuse.ir.program import Output, output_of
from softfuse.ir.transform import dependents, frontier, substitute, walk

# A band of diagonals may reach this far past the ends of its table.
WIDEST_BAND = 256


class Diagonals:
    def __init__(self, rows: Axis, columns: Axis, margin: int = 0) -> None:
        self.rows, self.columns, self.margin = rows, columns, margin
        self.axis = Axis(rows.size + columns.size - 1 + 2 * margin, rows.hint + columns.hint - 1 + 2 * margin)
        self.number = index(rows) - index(columns) + const(columns.size - 1 + margin)

    def along(self, node: Node) -> Node:
        number = clamped(index(self.axis) - self.margin, self.axis.size - 2 * self.margin)
        return substitute(node, {self.rows: number - const(self.columns.size - 1), self.columns: const(0)})

    def table(self, node: Node, *features: Axis, dtype: torch.dtype | None = None) -> tuple[Output, Node]:
        """The buffer to fill, and the load that then stands for the node."""
        batch = ordered(axis for axis in node.axes if not axis.long and axis not in features)
        output = output_of(self.along(node), "by_offset", ((axis,) for axis in (*batch, self.axis, *features)), dtype)
        return output, load(output.buffer, (*map(index, batch), self.number, *map(index, features)))

    def tabulate(self, roots: list[Node]) -> dict[Node, tuple[Output, Node]]:
        """A table for each value that is costly."""
        candidates = by_offset(roots, self.rows, self.columns)

        def is_costly(node: Node) -> bool:
            is_lookup = node.op == "load" and not all(map(affine, node.args))
            return node in candidates and node.is_large and (is_lookup or node.is_approximate)

        # A position that is found at a cost is tabulated whole. A float is not: it may hold a mask.
        places = {node for node in dependents(roots, is_costly) if node.dtype == INT and node in candidates}
        chosen = frontier(roots, lambda node: is_costly(node) or node in places)
        return {node: self.table(node, dtype=_shortest_dtype(node)) for node in chosen}

    def sum_first(self, node: Node) -> Node | None:
        """A scatter by offset, as sums along diagonals and then a small scatter of those."""
        x, *bins = node.args
        pair = {self.rows, self.columns}
        is_strided = all(map(affine, bins)) and not (self.margin and as_matrix_product(node))
        if not pair <= node.over or is_strided or not by_offset(bins, self.rows, self.columns) >= {*bins}:
            return None
        rest = (node.over - pair) & frozenset().union(*(at.axes for at in bins))
        sums = scatter(x, node.over - rest, {self.axis: self.number})
        return scatter(sums, rest | {self.axis}, dict(zip(node.attr.targets, map(self.along, bins), strict=True)))


def any_by_offset(roots: list[Node]) -> dict[Node, tuple[Output, Node]]:
    """Whether a condition by offset holds anywhere is found from a table of it. For each, that and the answer."""
    found = {}
    for node in walk(roots):
        pair = long_axes(node.over) if node.op == "max" and node.dtype == BOOL else ()
        if len(pair) == 2 and node.args[0] in by_offset(node.args, *pair):
            diagonals = Diagonals(*pair)
            table, _ = diagonals.table(node.args[0])
            found[node] = table, reduce("max", table.read(), node.over.difference(pair) | {diagonals.axis})
    return found


def _shortest_dtype(node: Node) -> torch.dtype:
    """Arithmetic on a short integer is known to fit 32 bits."""
    low, high = intervals([node], positions_in_range)[node] if node.dtype == INT else (None, None)
    return torch.int16 if low and high and ((low >= -(2**15)) & (high < 2**15)) is TRUE else node.dtype
