"""A running sum along a long axis is the sum of the blocks before, plus a running sum within the block.

An earlier sweep finds the blocks' sums. Tiles are then independent again, in any order and along either axis.
"""

from __future__ import annotations

from softfuse.ir.axes import Axis
from softfuse.ir.nodes import Node, const, index, logaddexp, lowest, make, scan, scatter, size_of, take
from softfuse.plan.ranges import block_count
from softfuse.plan.sweep import SCAN_BLOCK, block_number, needs_whole


def scan_by_blocks(node: Node) -> Node | None:
    if node.op != "scan" or not node.is_large or node.attr.block:
        return None
    axis, reverse, _, in_logs = node.attr
    if needs_whole(node, axis):  # which PyTorch then has at hand
        return None
    blocks, block = block_count(axis, SCAN_BLOCK), block_number(axis)
    edges = Axis(blocks.size + 1, blocks.hint + 1)
    within = make("scan", node.args, node.dtype, node.attr._replace(block=SCAN_BLOCK))
    bins = {edges: block + int(not reverse)}
    if not in_logs:
        return take(scan(scatter(node.args[0], [axis], bins), edges, reverse), edges, block + int(reverse)) + within
    # Bins only add, so each gets one term: the last of its block's own running sum.
    start = block * SCAN_BLOCK
    last = start if reverse else (start + SCAN_BLOCK).apply("minimum", size_of(axis)) - 1
    sums = scatter(index(axis).apply("eq", last).where(within, 0), [axis], bins)
    sums = index(edges).apply("eq", const(blocks.size if reverse else 0)).where(lowest(node.dtype), sums)
    return logaddexp(take(scan(sums, edges, reverse, True), edges, block + int(reverse)), within)
