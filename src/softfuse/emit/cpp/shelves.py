"""Shelves keep streamed tiles that had to be converted or packed, since the next block of rows needs them again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from softfuse.emit.arguments import Binding, View, view_of
from softfuse.ir.axes import Axis, evaluate
from softfuse.ir.nodes import Node
from softfuse.tile.statements import Kernel, Store, every_statement, layout

# For each thread and matrix. Tiles beyond it are converted every time.
_MOST_BYTES = 2**20


class Shelf(NamedTuple):
    """For the tiles of `view` along `columns`, whose lines have `pitch` elements of `itemsize` bytes."""

    view: View
    rows: Axis
    columns: Axis
    feature: Axis
    blocks: Mapping[Axis, int]
    pitch: int
    itemsize: int

    @property
    def tile_bytes(self) -> int:
        return self.blocks[self.columns] * self.pitch * self.itemsize

    @property
    def most_slots(self) -> int:
        return max(1, _MOST_BYTES // self.tile_bytes)

    def slots(self, binding: Binding) -> int:
        rows, columns, width = (evaluate(x.size, binding.symbols) for x in (self.rows, self.columns, self.feature))
        steps = [self.view.stride(x, binding) for x in (self.columns, self.feature)]
        is_in_place = self.view.buffer.dtype.itemsize == self.itemsize and steps == [width, 1] == [self.pitch, 1]
        if is_in_place or rows <= self.blocks[self.rows]:
            return 0
        return min(self.most_slots, -(-columns // self.blocks[self.columns]))


def shelf_for(tile: Node, place: Node, kernel: Kernel, pitch: int) -> Shelf | None:
    """Only for a tile whose address tells what it holds: whole lines of a matrix that the kernel does not write."""
    view, rows, axes = view_of(place), kernel.grid[-1], layout(tile)
    if len(axes) != 2 or view.gathered or axes[0] in (rows, *kernel.sizes) or axes[1] not in kernel.sizes:
        return None
    is_written = any(isinstance(x, Store) and x.place.attr is view.buffer for x in every_statement(kernel.body))
    if is_written or not tile.dtype.is_floating_point:
        return None
    if view.axes.difference(kernel.batch) != {*axes} or kernel.blocks[axes[1]] < kernel.sizes[axes[1]]:
        return None
    return Shelf(view, rows, axes[0], axes[1], kernel.blocks, pitch, tile.dtype.itemsize)
