"""Tile sizes on a CPU."""

from __future__ import annotations

from collections.abc import Mapping

from softfuse.ir.axes import Axis
from softfuse.plan.skipping import plan_skipping
from softfuse.plan.sweep import FEW_ROWS, SCAN_BLOCK, Sweep

# As many rows as the accumulators of AVX-512 span. With as many columns, a tile and one operand fit any L1 cache.
BLOCK = SCAN_BLOCK
_LONGEST = 2 * BLOCK


def cpu_blocks(sweep: Sweep, sizes: Mapping[Axis, int], l2_bytes: int) -> dict[Axis, int]:
    """A longer tile updates the rows' state half as often, which pays while its operands take half of L2 at most.

    Masks keep to short tiles, of which more are dead or full.
    """
    blocks = {sweep.rows: FEW_ROWS if sweep.has_few_rows else BLOCK, sweep.columns: BLOCK, **sizes}
    if sweep.has_few_rows or sweep.merges or sweep.has_numbered_blocks or plan_skipping(sweep, blocks):
        return blocks
    operands = sum((BLOCK + _LONGEST) * sizes[x.feature] * x.left.dtype.itemsize for x in sweep.products)
    scores = len(sweep.products) * BLOCK * _LONGEST * 4
    return blocks | {sweep.columns: _LONGEST} if 0 < operands + scores <= l2_bytes // 2 else blocks
