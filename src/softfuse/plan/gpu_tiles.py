"""Tile sizes to try on a GPU, best first. The first that fits the card and spills next to nothing is used."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from softfuse.ir.axes import Axis
from softfuse.plan.sweep import SCAN_BLOCK, Sweep

_SMALLEST_DOT = 16
_NARROWEST_PIECE = 32  # a narrower product takes as long
# A wider feature is cut into blocks: its accumulator alone would fill the registers.
_WIDEST_FEATURE = 256


class Tiling(NamedTuple):
    blocks: dict[Axis, int]
    warps: int
    stages: int


def padded(size: int) -> int:
    """A power of two, or the sum of two, which `tile/pieces.py` takes apart."""
    first = 1 << size.bit_length() >> 1
    rest = max(_NARROWEST_PIECE, 1 << (size - first - 1).bit_length()) if size > first else 0
    return max(_NARROWEST_PIECE, min(first + rest, 2 * first))


def pooling_tiling(sweep: Sweep, blocks: Mapping[Axis, int], sizes: Mapping[Axis, int]) -> Tiling:
    """For the summaries of a kernel that has these `blocks`."""
    features = {axis: min(_WIDEST_FEATURE // 2, 1 << (size - 1).bit_length()) for axis, size in sizes.items()}
    own = {axis: blocks[axis] for axis in sweep.pools} | features
    return Tiling({sweep.columns: 1, **own}, 8 if len(own) > 1 else 1, 1)


def tilings(sweep: Sweep, sizes: Mapping[Axis, int], element_bytes: int) -> list[Tiling]:
    def features(widest: int) -> dict[Axis, int]:
        widths = {axis: _SMALLEST_DOT if size <= _SMALLEST_DOT else padded(size) for axis, size in sizes.items()}
        return {axis: width if width <= widest else widest // 2 for axis, width in widths.items()}

    # (rows, columns, warps, stages). Four warps take 64 rows of a Hopper matrix instruction, and a narrower tile
    # leaves registers for the accumulators of a backward pass.
    shapes = [
        (128, 128, 8, 3),
        (128, 64, 8, 3),
        (128, 32, 8, 2),
        (128, 16, 8, 2),
        (128, 32, 8, 1),
        (64, 16, 8, 1),
        (32, 16, 8, 1),
    ]
    if len(sweep.products) > 2:
        del shapes[0]
    if element_bytes > 2:  # three tensor-core passes per product hold their operands in registers twice
        shapes = [(128, 32, 8, 2), (64, 32, 8, 2), (32, 32, 8, 1)]
    if sweep.has_few_rows or not sweep.has_tiles:  # bound by memory: deep pipelines, and small blocks so that many fit
        shapes = [(_SMALLEST_DOT, 128, 4, 3), (_SMALLEST_DOT, 64, 4, 3), (_SMALLEST_DOT, 32, 4, 2)]
    choices = [(shape, _WIDEST_FEATURE * 2 // max(2, element_bytes)) for shape in shapes]
    choices += [((32, 16, 8, 1), 64), ((16, 16, 8, 1), 32)]
    fixed = dict.fromkeys(sweep.block_numbers, SCAN_BLOCK)
    return [
        Tiling({sweep.rows: rows, sweep.columns: columns, **features(widest), **fixed}, warps, stages)
        for (rows, columns, warps, stages), widest in choices
    ]
