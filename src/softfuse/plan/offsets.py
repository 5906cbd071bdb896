"""Values that depend on a row and a column only through their difference, as relative position biases do.

Such a value has one entry per diagonal. It is computed once into a short buffer and read back through strides, and
its gradient is summed along diagonals before it is sorted into a table.
"""

from __future__ import annotations

from collections.abc import Iterable

from softfuse.ir.affine import affine
from softfuse.ir.axes import Axis, ordered
from softfuse.ir.nodes import Node, const, index, load, scatter
from softfuse.ir.ops import OPS
from softfuse.ir.program import Output, output_of
from softfuse.ir.transform import substitute, walk


def _by_offset(roots: Iterable[Node], rows: Axis, columns: Axis) -> set[Node]:
    """The nodes that do not change when row and column move together."""
    found: set[Node] = set()
    for node in walk(roots):
        form = affine(node)
        cancels = form and form.steps.get(rows, 0) + form.steps.get(columns, 0) == 0
        if cancels or (node.op != "index" and found.issuperset(node.args) and node.is_elementwise):
            found.add(node)
    return found


class Diagonals:
    def __init__(self, rows: Axis, columns: Axis) -> None:
        self.rows, self.columns = rows, columns
        self.axis = Axis(rows.size + columns.size - 1, rows.hint + columns.hint - 1)
        self.number = index(rows) - index(columns) + const(columns.size - 1)

    def along(self, node: Node) -> Node:
        return substitute(node, {self.rows: index(self.axis) - const(self.columns.size - 1), self.columns: const(0)})

    def tabulate(self, roots: list[Node]) -> dict[Node, tuple[Output, Node]]:
        """For each costly value, the buffer to fill and the load that then stands for it."""
        candidates = _by_offset(roots, self.rows, self.columns)

        def is_costly(node: Node) -> bool:
            is_lookup = node.op == "load" and not all(map(affine, node.args))
            return node in candidates and node.is_large and (is_lookup or (node.op in OPS and OPS[node.op].approximate))

        tables = {}
        for node in filter(is_costly, walk(roots, lambda node: not is_costly(node))):
            batch = ordered(axis for axis in node.axes if not axis.long)
            output = output_of(self.along(node), "by_offset", ((axis,) for axis in (*batch, self.axis)))
            tables[node] = output, load(output.buffer, (*map(index, batch), self.number))
        return tables

    def sum_first(self, node: Node) -> Node | None:
        """A scatter by offset, as sums along diagonals and then a small scatter of those."""
        x, *bins = node.args
        pair = {self.rows, self.columns}
        if not pair <= node.over or all(map(affine, bins)) or not _by_offset(bins, self.rows, self.columns) >= {*bins}:
            return None
        rest = (node.over - pair) & frozenset().union(*(at.axes for at in bins))
        sums = scatter(x, node.over - rest, {self.axis: self.number})
        return scatter(sums, rest | {self.axis}, dict(zip(node.attr.targets, map(self.along, bins), strict=True)))
