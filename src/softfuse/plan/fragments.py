"""A buffer in the order in which a matrix instruction leaves its result in the registers of a warp.

A fragment is 16 lines by 8 features. Thread 4r + t holds features 2t and 2t + 1 of lines r and r + 8. Where those four
lie together, one atomic instruction of a warp adds 512 contiguous bytes, and no thread needs another's numbers.
"""

from __future__ import annotations

from dataclasses import replace

from softfuse.ir.nodes import index
from softfuse.ir.program import Output
from softfuse.plan.hopper import LONGEST_TILE

LINES, FEATURES = 16, 8


def in_fragments(output: Output) -> Output:
    """Its last two axes are lines and features. There is room for whole tiles of lines, so that they need no mask."""
    *outer, lines, features = output.axes
    line, feature = index(lines), index(features)
    strips = (lines.size + LONGEST_TILE - 1) // LONGEST_TILE * (LONGEST_TILE // LINES)
    width = (features.size + FEATURES - 1) // FEATURES * (FEATURES * LINES)
    by_line = (line & 7) * 16 + (line & 8).apply("floordiv", 4)
    by_feature = (feature & -FEATURES) * LINES + (feature & 6) * 2 + (feature & 1)
    places = (*map(index, outer), line.apply("floordiv", LINES), by_line + by_feature)
    buffer = replace(output.buffer, shape=(*output.buffer.shape[:-2], strips, width))
    return replace(output, buffer=buffer, places=places)
