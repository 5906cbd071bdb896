"""The gradient of a table in which each score looks up its own entry. A GPU adds that up with atomics.

Atomics on one address run one after another. So each thread first sums its neighbours that have the same entry, and
blocks add to different copies of a small table.
"""

from __future__ import annotations

import sympy

from softfuse.algebra.factors import as_matrix_product
from softfuse.ir.affine import affine
from softfuse.ir.axes import Axis, Dim, Size, extent, hinted_extent, long_axes, ordered, simplified
from softfuse.ir.nodes import Node, index, position, reduce, scatter, size_of
from softfuse.ir.transform import walk
from softfuse.plan.ranges import block_count
from softfuse.plan.sweep import block_number

_MOST_COPIES = 127  # about one for each multiprocessor; a prime, as blocks that run together may be at any stride
_MOST_ELEMENTS = 2**20  # in all copies, which are cleared and then summed
_ROWS_TO_A_COPY = 128


def _is_table_gradient(node: Node) -> bool:
    """Unlike the scatters of bands and running sums, which have their own ways."""
    if node.op != "scatter" or as_matrix_product(node) or all(map(affine, bins := node.args[1:])):
        return False
    pair = long_axes(node.axes.union(*(at.axes for at in bins)))
    return len(pair) == 2 and not any(at in walk(bins, lambda x: x.op == "add") for at in map(block_number, pair))


def has_table_for_each(node: Node, axis: Axis) -> bool:
    """As each query has in Shaw's attention. Neighbours along that axis then never share an entry."""
    return _is_table_gradient(node) and long_axes(node.axes) == (axis,)


def _heads(node: Node) -> Dim:
    """The batch axes that share the table."""
    return ordered(node.over.difference(long_axes(node.over)))


def copies_of(node: Node, rows: Axis) -> Axis | None:
    """The axis that numbers them, unless one is all that fits or is of use."""
    if not _is_table_gradient(node) or long_axes(node.axes):
        return None
    grid = (*_heads(node), block_count(rows, _ROWS_TO_A_COPY))

    def count(blocks: Size, elements: Size) -> Size:
        return simplified(sympy.Max(1, sympy.Min(_MOST_COPIES, blocks, _MOST_ELEMENTS // (elements + 1))))

    size = count(extent(grid), extent(node.axes))
    return None if size == 1 else Axis(size, count(hinted_extent(grid), hinted_extent(node.axes)))


def in_copies(node: Node, rows: Axis, copies: Axis) -> Node:
    x, *bins = node.args
    block, last = (at.apply("floordiv", _ROWS_TO_A_COPY) for at in (index(rows), size_of(rows) - 1))
    own = (position(_heads(node)) * (last + 1) + block).apply("mod", size_of(copies))
    places = {copies: own, **dict(zip(node.attr.targets, bins, strict=True))}
    return reduce("sum", scatter(x, node.over, places), [copies])
