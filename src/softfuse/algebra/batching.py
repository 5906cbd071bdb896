"""A program that runs once for each entry of a new batch."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from softfuse.ir.axes import Axis
from softfuse.ir.nodes import Buffer, index, load
from softfuse.ir.program import Output, Program


def batched(program: Program, inputs: Collection[Buffer], axis: Axis) -> tuple[Program, dict[Buffer, Buffer]]:
    """These inputs, and every output, get a first dimension. The new buffer of each such input is returned too."""

    def longer(buffer: Buffer) -> Buffer:
        order = buffer.order and (0, *(dim + 1 for dim in buffer.order))
        return replace(buffer, shape=(axis.size, *buffer.shape), order=order or None)

    new = {buffer: longer(buffer) for buffer in inputs}
    program = program.rewritten(
        lambda node: load(new[node.attr], (index(axis), *node.args)) if node.op == "load" and node.attr in new else None
    )
    return Program(tuple(Output(longer(x.buffer), ((axis,), *x.dims), x.value) for x in program.outputs)), new
