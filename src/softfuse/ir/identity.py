"""A key that is equal for programs that differ only in the identity of their axes and buffers."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from softfuse.ir.axes import Axis, ordered
from softfuse.ir.nodes import Buffer, Node
from softfuse.ir.program import Program
from softfuse.ir.transform import walk


def structure(program: Program) -> Hashable:
    numbers: dict[Any, int] = {}

    def describe(part: Any) -> Hashable:
        if isinstance(part, Node):
            return numbers[part]
        if isinstance(part, Axis):
            return numbers.setdefault(part, len(numbers)), part.size, part.long, describe(part.pieces)
        if isinstance(part, Buffer):
            return numbers.setdefault(part, len(numbers)), part.shape, part.dtype, part.order, part.upcast
        if isinstance(part, frozenset | tuple):
            return tuple(map(describe, ordered(part) if isinstance(part, frozenset) else part))
        return repr(part) if isinstance(part, float) else part  # 0.0 is not -0.0

    nodes = []
    for node in walk(program.values):
        nodes.append(describe((node.op, node.args, node.dtype, node.attr)))
        numbers[node] = len(numbers)
    return tuple(nodes), tuple(describe((output.buffer, output.dims, output.value)) for output in program.outputs)
