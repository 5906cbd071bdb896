"""Prints the order of a pipeline's tasks. A task is one block of rows, at one position of the batch."""

from __future__ import annotations

from softfuse.emit.arguments import Binding, view_of
from softfuse.emit.gluon.role import Role
from softfuse.ir.axes import evaluate
from softfuse.ir.nodes import Buffer
from softfuse.tile.integers import INT32
from softfuse.tile.statements import layout

# Counts the tasks that blocks have taken. It starts at 0, and is empty if each task has its own block.
CLAIMED = Buffer("claimed", (1,), INT32)
# The matrices of the heads that run together should stay in L2, of which each side of the chip has 25 MB.
_BAND_BYTES = 2**24


def task_count(role: Role) -> str:
    kernel = role.kernel
    return role.arguments.number("tasks", "tasks", lambda binding: kernel.tasks(binding.symbols))


def locate_task(role: Role) -> None:
    """Heads go in bands, and within a band the longest rows of every head come first."""
    out, arguments, rows, block = role.out, role.arguments, role.names.axis(role.rows), role.blocks[role.rows]
    streamed = [(view_of(x.value), role.blocks[layout(x.target)[1]]) for x in role.roles.streamed]

    def heads_in_band(binding: Binding) -> int:
        line = sum(width * view.buffer.dtype.itemsize for view, width in streamed)
        return max(1, _BAND_BYTES // (line * evaluate(role.columns.size, binding.symbols)))

    out.add("nought = turn >> 30  # added to a divisor, so that its reciprocal is not kept in registers")
    out.add(f"row_blocks = tl.cdiv({arguments.size(role.rows)}, {block}) + nought")
    out.add(f"heads = {arguments.number('band', 'heads_in_band', heads_in_band)} + nought")
    out.add("band = task // row_blocks // heads * heads")
    out.add(f"task, heads = task - band * row_blocks, tl.minimum(heads, {task_count(role)} // row_blocks - band)")
    number = "task // heads" if role.pipeline.first_rows_first else "(row_blocks - 1 - task // heads)"
    out.add(f"{rows}, task = {number} * {block}, band + task % heads")
    for axis in reversed(arguments.batch):
        size = f"({arguments.size(axis)} + nought)"
        out.add(f"{role.names.axis(axis)}, task = (task % {size}).to(tl.int64), task // {size}")
