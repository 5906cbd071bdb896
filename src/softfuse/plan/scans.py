"""A running sum along a long axis is the sum of the blocks before, plus a running sum within the block.

An earlier sweep finds the blocks' sums. Tiles are then independent again, in any order and along either axis.
"""

from __future__ import annotations

from softfuse.ir.axes import Axis
from softfuse.ir.nodes import Node, index, make, scan, scatter, take
from softfuse.plan.ranges import block_count
from softfuse.plan.sweep import SCAN_BLOCK


def scan_by_blocks(node: Node) -> Node | None:
    if node.op != "scan" or not node.is_large or node.attr.block:
        return None
    axis, reverse, _ = node.attr
    blocks, block = block_count(axis, SCAN_BLOCK), index(axis).apply("floordiv", SCAN_BLOCK)
    edges = Axis(blocks.size + 1, blocks.hint + 1)
    sums = scatter(node.args[0], [axis], {edges: block + int(not reverse)})
    before = take(scan(sums, edges, reverse), edges, block + int(reverse))
    return before + make("scan", node.args, node.dtype, node.attr._replace(block=SCAN_BLOCK))
