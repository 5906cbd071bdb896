"""Where each element of a tile lies, among the registers of the threads or in shared memory."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Layouts:
    """The constants of a module. Their names start with an underscore, as no name made from a user's does."""

    def __init__(self) -> None:
        self.definitions: dict[str, str] = {}

    def named(self, name: str, definition: str) -> str:
        name = f"_{name.lstrip('_')}"
        assert self.definitions.setdefault(name, definition) == definition
        return name

    def along(self, matrix: str, dim: int) -> str:
        return self.named(f"{matrix}_{('DOWN', 'ACROSS')[dim]}", f"gl.SliceLayout({1 - dim}, {matrix})")

    def in_warp(self, length: int) -> str:
        return self.named(f"WARP_{length}", f"gl.BlockedLayout([{length // 32}], [32], [1], [0])")

    def result(self, tile: Tile) -> str:
        """As a matrix instruction leaves it."""
        definition = f"gl.NVMMADistributedLayout([3, 0], {list(tile.grid)}, [16, {tile.width // tile.grid[1]}, 16])"
        return self.named(f"TILE_{tile.height}x{tile.width}", definition)

    def operand(self, result: str) -> str:
        return self.named(f"{result}_OPERAND", f"gl.DotOperandLayout(0, {result}, 2)")

    def for_memory(self, tile: Tile) -> str:
        """Each thread has four elements in a row, which takes one exchange between neighbours."""
        down, across = tile.grid
        span = tile.width // across
        registers = [[0, 1], [0, 2], [8, 0], *([0, x] for x in _powers(16, span))]
        lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
        warps = [[x, 0] for x in _powers(16, 16 * down)] + [[0, x] for x in _powers(span, tile.width)]
        definition = f"gl.DistributedLinearLayout({registers}, {lanes}, {warps}, [], {[tile.height, tile.width]})"
        return self.named(f"RUNS_{tile.height}x{tile.width}", definition)

    def by_lane(self, tile: Tile) -> str:
        """One number for each line and each of the four threads that share it."""
        lanes, warps = [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[x, 0] for x in _powers(16, tile.height)]
        definition = f"gl.DistributedLinearLayout([[8, 0]], {lanes}, {warps}, [], [{tile.height}, 4])"
        return self.named(f"LANES_{tile.height}", definition)

    def for_column_sums(self, tile: Tile) -> str:
        """For half the lines of a tile. Each warp has whole columns."""
        across = min(32, tile.width // tile.warps)
        lines = tile.height // 2 * across // 32
        definition = f"gl.BlockedLayout([{lines}, 1], [{32 // across}, {across}], [1, {tile.warps}], [1, 0])"
        return self.named(f"COLUMNS_{tile.height}x{tile.width}", definition)

    def shared(self, width: int, dtype: torch.dtype) -> str:
        span, bits = swizzle(width, dtype), 8 * dtype.itemsize
        return self.named(f"SHARED_{span}_OF_{bits}", f"gl.NVMMASharedLayout({span}, {bits})")

    def plain(self) -> str:
        return self.named("PLAIN", "gl.SwizzledSharedLayout(1, 1, 1, [0])")

    def __str__(self) -> str:
        return "\n".join(f"{name} = gl.constexpr({definition})" for name, definition in self.definitions.items())


class Tile(NamedTuple):
    height: int
    width: int
    warps: int

    @property
    def grid(self) -> tuple[int, int]:
        """A warp takes 16 lines."""
        return self.height // 16, self.warps * 16 // self.height


def swizzle(width: int, dtype: torch.dtype) -> int:
    """In bytes, for lines of this many numbers."""
    return min(128, width * dtype.itemsize)


def _powers(start: int, stop: int) -> list[int]:
    return [1 << bit for bit in range(start.bit_length() - 1, stop.bit_length() - 1)]
