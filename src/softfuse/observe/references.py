"""The same computation in float64: eager PyTorch where it fits, and else a region's own mathematics."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from softfuse import compat
from softfuse.ir.axes import Axis, Symbols, evaluate, long_axes
from softfuse.ir.nodes import ALONG_AN_AXIS, DOUBLE, FLOAT, HALVES, Buffer, Node, cast, make, rebuild
from softfuse.ir.program import Program
from softfuse.ir.transform import dependents, walk

_NARROW = (FLOAT, *HALVES)
_CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)
_WINDOWS, _WINDOW = 4, 8


class InFloat64(TorchFunctionMode):
    """Every floating-point tensor and dtype is float64, wherever the code gets it from."""

    def __init__(self) -> None:
        super().__init__()
        self.copies: dict[int, tuple[Tensor, Tensor]] = {}

    def wide(self, x: Any) -> Any:
        if isinstance(x, torch.dtype):
            return DOUBLE if x in _NARROW else x
        if not isinstance(x, Tensor) or x.dtype not in _NARROW:
            return x
        if id(x) not in self.copies:
            with torch.enable_grad():
                copy = x.detach().double().requires_grad_(x.requires_grad) if x.is_leaf else x.double()
            self.copies[id(x)] = x, copy
        return self.copies[id(x)][1]

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        args, kwargs = compat.tree_map_only((Tensor, torch.dtype), self.wide, (args, kwargs or {}))
        return (Tensor.double if any(function is x for x in _CASTS) else function)(*args, **kwargs)

    @contextlib.contextmanager
    def everywhere(self) -> Iterator[None]:
        default = torch.get_default_dtype()
        torch.set_default_dtype(DOUBLE)
        try:
            with self:
                yield
        finally:
            torch.set_default_dtype(default)


def widened(program: Program) -> Program:
    """Its inputs keep their order. Formulas of positions alone keep their dtypes, and so round as before."""
    data = dependents(program.values, lambda node: node.op == "load" and node.dtype.is_floating_point)
    buffers: dict[Buffer, Buffer] = {x: _wide(x) for x in (*program.inputs, *(y.buffer for y in program.outputs))}
    new: dict[Node, Node] = {}
    for node in walk(program.values):
        args, dtype = [new[arg] for arg in node.args], DOUBLE if node.dtype == FLOAT else node.dtype
        if node.op == "load":
            new[node] = make("load", tuple(args), dtype, buffers[node.attr])
        elif node not in data or not any(x.dtype.is_floating_point for x in (node, *args)):
            new[node] = rebuild(node, args)
        elif node.op in ("cast", "narrow"):
            new[node] = cast(args[0], dtype) if node.op == "cast" else args[0]
        else:
            new[node] = make(node.op, tuple(cast(x, DOUBLE) if x.dtype == FLOAT else x for x in args), dtype, node.attr)
    return Program(tuple(replace(x, buffer=buffers[x.buffer], value=new[x.value]) for x in program.outputs))


def _wide(buffer: Buffer) -> Buffer:
    return replace(buffer, dtype=DOUBLE) if buffer.dtype in _NARROW else buffer


def independent_axis(value: Node) -> Axis | None:
    """A long axis at each position of which the value can be computed without the others."""
    nodes = walk([value])
    bound = {axis for x in nodes for axis in (*x.over, *([x.attr.axis] if x.op in ALONG_AN_AXIS else ()))}
    return next((axis for axis in long_axes(value.axes) if axis not in bound), None)


def sample(axis: Axis, symbols: Symbols) -> Sequence[range]:
    """A few runs of positions: the first, the last, and some between."""
    starts = range(0, size := evaluate(axis.size, symbols), _WINDOW)
    between = random.Random(0).sample(starts[1:-1], min(len(starts[1:-1]), _WINDOWS - 2))
    return [range(start, min(start + _WINDOW, size)) for start in sorted({0, *between, starts[-1]})]
