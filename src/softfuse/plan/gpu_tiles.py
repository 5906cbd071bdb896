"""Tile sizes to try on a GPU, best first. `runtime/spills.py` chooses among those that fit the card."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from softfuse.ir.axes import Axis
from softfuse.ir.nodes import DOUBLE, OF_NORMAL, QUICK
from softfuse.plan.splitting import run_length
from softfuse.plan.sweep import SCAN_BLOCK, Sweep

_SMALLEST_DOT = 16
_WIDEST_BLOCK, _WIDEST_FLOAT32 = 128, 64  # of a feature that is cut
_STAGED_ELEMENTS = 96 * 1024  # in half precision, what shared memory holds beside the rows' matrix
_NARROWEST_PIECE = 32  # a narrower product takes as long
WIDEST_ACCUMULATORS = 256  # in all; they then take 128 of a thread's registers

# Of a thread, for one tile. Beyond this, a tile spills heavily, and ptxas takes up to minutes to say so.
MOST_INSTRUCTIONS = 2100
_QUICK, _LIBRARY = 7, 20  # what a routine takes beyond one instruction


class Tiling(NamedTuple):
    blocks: dict[Axis, int]
    warps: int
    stages: int


def padded(size: int) -> int:
    """A power of two, or the sum of two, which `tile/pieces.py` takes apart."""
    first = 1 << size.bit_length() >> 1
    rest = max(_NARROWEST_PIECE, 1 << (size - first - 1).bit_length()) if size > first else 0
    return max(_NARROWEST_PIECE, min(first + rest, 2 * first))


def feature_block(size: int, widest: int = WIDEST_ACCUMULATORS) -> int:
    """A feature that is too wide is cut into blocks, and the scores are found again for each block of a result."""
    width = _SMALLEST_DOT if size <= _SMALLEST_DOT else padded(size)
    return width if width <= widest else min(widest, _WIDEST_BLOCK)


def steps_for_a_score(sweep: Sweep, sizes: Mapping[Axis, int], tiling: Tiling) -> float:
    """Of an innermost loop, by all warps. A cut feature is a loop within the tile, or takes the tile again."""
    blocks = {axis: -(-size // tiling.blocks[axis]) for axis, size in sizes.items()}
    within = 1 + sum(blocks[x.depth] for x in sweep.products if not x.depth.long and blocks[x.depth] > 1)
    repeats = math.prod(blocks[axis] for axis in {x.width for x in sweep.products if x.depth.long})
    return within * repeats * tiling.warps / (tiling.blocks[sweep.rows] * tiling.blocks[sweep.columns])


def pooling_tiling(sweep: Sweep, blocks: Mapping[Axis, int], sizes: Mapping[Axis, int]) -> Tiling:
    """For the summaries of a kernel that has these `blocks`."""
    features = {axis: feature_block(size, _WIDEST_BLOCK) for axis, size in sizes.items()}
    own = {axis: blocks[axis] for axis in sweep.pools} | features
    return Tiling({sweep.columns: 1, **own}, 8 if len(own) > 1 else 1, 1)


def tilings(sweep: Sweep, sizes: Mapping[Axis, int], element_bytes: int) -> list[Tiling]:
    def tiling(rows: int, columns: int, warps: int, stages: int, widest: int = WIDEST_ACCUMULATORS) -> Tiling:
        # Float32 products add up otherwise once they are cut otherwise, and all sweeps must round a score alike.
        widest = widest if element_bytes <= 2 else _WIDEST_FLOAT32
        features = {axis: feature_block(size, widest) for axis, size in sizes.items()}
        fixed = dict.fromkeys(sweep.block_numbers, SCAN_BLOCK)
        return Tiling({sweep.rows: rows, sweep.columns: columns, **features, **fixed}, warps, stages)

    if sweep.has_few_rows or not sweep.has_tiles:  # bound by memory: deep pipelines, and small blocks so that many fit
        shapes: list[tuple[int, ...]] = [(16, 128, 4, 3), (16, 64, 4, 3), (16, 32, 4, 2)]
    elif any(x.across for x in sweep.products):
        # A square wastes least of its band. The shuffles that shear a score grow with the band's width.
        shapes = [(32, 32, 4, 2), (16, 16, 4, 1)]
    elif element_bytes > 2 and sweep.keeps_ties and max(sizes.values()) >= _WIDEST_FLOAT32:
        shapes = [(32, 32, 8, 1)]  # without tensor cores, a thread holds the whole of each line that it multiplies
    elif element_bytes > 2 or any(x.dtype == DOUBLE and x.is_large for x in sweep.nodes):
        # A float64 takes two registers, and so does an operand of three tensor-core passes.
        shapes = [(128, 32, 8, 2), (128, 16, 8, 2), (64, 32, 8, 2), (32, 32, 8, 1)]
    else:
        shapes = [*_large_shapes(sweep, sizes), (128, 16, 8, 2), (128, 32, 8, 1), (64, 16, 8, 1), (32, 16, 8, 1)]
    shapes = [(rows, min(columns, sweep.longest_tile), *others) for rows, columns, *others in shapes]
    choices = [x for x in (tiling(*shape) for shape in shapes) if _instructions(sweep, x) <= MOST_INSTRUCTIONS]
    choices += tiling(32, 16, 8, 1, 32), tiling(16, 16, 8, 1, 16)
    return [x for at, x in enumerate(choices) if x not in choices[:at]]


def _instructions(sweep: Sweep, tiling: Tiling) -> int:
    scores = tiling.blocks[sweep.rows] * tiling.blocks[sweep.columns] // (32 * tiling.warps)
    return scores * instructions_for_a_score(sweep)


def instructions_for_a_score(sweep: Sweep) -> int:
    """Roughly, since routines are inlined."""
    routines = (x for x in sweep.nodes if x.is_large and x.is_routine)
    is_quick = (x.attr in (QUICK, OF_NORMAL) or x.op == "scramble" for x in routines)
    return sum(node.is_large for node in sweep.nodes) + sum(_QUICK if x else _LIBRARY for x in is_quick)


def _large_shapes(sweep: Sweep, sizes: Mapping[Axis, int]) -> Iterator[tuple[int, ...]]:
    """Rows, columns, warps, stages, and the widest feature that is not cut. Four warps take a product's 64 rows."""
    matrices = {x: product.feature for product in sweep.products for x in (product.left, product.right)}
    streamed = sum(feature_block(sizes[y]) for x, y in matrices.items() if sweep.columns in x.axes and not x.is_large)
    accumulators = sum(feature_block(sizes[x.width]) for x in sweep.products if x.depth is sweep.columns)
    leaves_shares_idle = sweep.split and run_length(sweep) < 128
    if 0 < len(sweep.products) <= 2 and 3 * 128 * streamed <= _STAGED_ELEMENTS and not leaves_shares_idle:
        yield 128, 128, 8, 3
    # A narrower tile leaves registers for the accumulators of a backward pass. So does a stage less, for its addresses.
    has_room = accumulators < WIDEST_ACCUMULATORS and 4 * 64 * streamed < _STAGED_ELEMENTS
    yield 128, 64, 8, 3 if has_room else 2
    yield 128, 32, 8, 2
    yield 128, 64, 8, 2, _WIDEST_BLOCK
