"""Runs a plan of `plan/batches.py`: one batch of rows after another."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from softfuse.ir.axes import Axis, evaluate, extent
from softfuse.ir.interpret import Interpreter, Named, allocate, as_stored
from softfuse.ir.nodes import HALVES, Buffer, Node
from softfuse.ir.program import Output, Program
from softfuse.plan.batches import Gemm, RowBatches
from softfuse.runtime.launch import Buffers, Call, Setting, spent_after

# A batch holds this share of the scores, but no fewer rows than keep a GEMM from waiting for its weights.
_BATCHES = 32
_FEWEST_ROWS = {"cpu": 256, "cuda": 1024}
_ALIGNMENT = 64


class BatchRunner:
    def __init__(self, plan: RowBatches, setting: Setting, build: Callable[[Program], Any]) -> None:
        self.plan, self.device = plan, setting.device
        self.row_product = functools.partial(_row_product, may_round=setting.final)
        self.stages = [x if isinstance(x, Gemm) else build(x) for x in plan.stages]
        self.spent = spent_after([x.inputs for x in plan.stages], {x.buffer for x in plan.outputs})

    def rows_at_once(self, symbols: dict) -> int:
        plan = self.plan
        fewest = _FEWEST_ROWS.get(self.device.type, 256) / evaluate(extent(plan.beside), symbols)
        rows = max(evaluate(plan.rows.size, symbols) / _BATCHES * plan.has_weights, fewest)
        return math.ceil(rows / _ALIGNMENT) * _ALIGNMENT

    def prepare(self, buffers: Buffers, symbols: dict) -> Call:
        return functools.partial(self.run, dict(symbols))

    def run(self, symbols: dict, buffers: MutableMapping[Buffer, Tensor]) -> None:
        plan, step = self.plan, self.rows_at_once(symbols)
        for output in plan.outputs:
            buffers[output.buffer] = allocate(output.buffer, symbols, self.device).zero_()
        fixed: dict[tuple[Node, torch.dtype], Named] = {}
        for start in range(0, rows := evaluate(plan.rows.size, symbols), step):
            window = range(start, min(start + step, rows))
            self.batch(buffers, {**symbols, plan.start: start, plan.batch.size: len(window)}, window, fixed)

    def batch(self, totals: MutableMapping[Buffer, Tensor], symbols: dict, window: range, fixed: dict) -> None:
        plan, buffers = self.plan, dict(totals)
        interpreter = Interpreter(buffers, symbols, self.device, {plan.rows: window})

        def stored(output: Output) -> Named:
            return Named(
                interpreter.destination(output), tuple(plan.rows if x is plan.batch else x for x in output.axes)
            )

        def operand(side: Any, dtype: torch.dtype) -> Named:
            if isinstance(side, Output):
                return stored(side)
            if (side, dtype) in fixed:
                return fixed[side, dtype]
            (value,) = interpreter.run([as_stored(side)])
            value = Named(value.tensor.to(dtype), value.axes)
            return value if plan.rows in side.axes else fixed.setdefault((side, dtype), value)

        for stage, spent in zip(self.stages, self.spent, strict=True):
            if isinstance(stage, Gemm):
                left, right, result, dtype, adds = stage
                if not adds:
                    buffers[result.buffer] = allocate(result.buffer, symbols, self.device)
                multiply = self.row_product if adds and plan.rows in result.axes else torch.bmm
                _multiply(operand(left, dtype), operand(right, dtype), stored(result), adds, multiply)
            else:
                stage(buffers, symbols)
            for buffer in spent:
                del buffers[buffer]
        for piece, whole in plan.gathered:
            if piece.buffer is whole.buffer:
                totals[whole.buffer] = buffers[whole.buffer]
            else:
                place = interpreter.destination(whole)
                (place.copy_ if plan.rows in whole.axes else place.add_)(buffers[piece.buffer])


def _row_product(x: Tensor, y: Tensor, may_round: bool) -> Tensor:
    """A row's sum is yet to be divided, and float16 may not hold it. Only CUDA has a GEMM with a wider result."""
    if x.is_cuda and x.dtype in HALVES:
        return torch.bmm(x, y, out_dtype=torch.float32)
    is_too_narrow = x.dtype == torch.float16 or (x.dtype == torch.bfloat16 and not may_round)
    return x.float() @ y.float() if is_too_narrow else x @ y


def _multiply(a: Named, b: Named, result: Named, add: bool, multiply: Callable[..., Tensor]) -> None:
    """It needs no copy if the result's axes are those of both operands, then those of `a`, and then those of `b`."""
    sizes = dict(zip((*a.axes, *b.axes), (*a.tensor.shape, *b.tensor.shape), strict=True))
    for operand, other in ((a, b), (b, a)):
        if own := [at for at, axis in enumerate(operand.axes) if axis not in (*other.axes, *result.axes)]:
            summed = Named(operand.tensor.sum(own), tuple(x for at, x in enumerate(operand.axes) if at not in own))
            a, b = (summed, b) if operand is a else (a, summed)
            return _multiply(a, b, result, add, multiply)
    both, depth = [x for x in result.axes if x in a.axes and x in b.axes], [x for x in a.axes if x not in result.axes]
    lines, lanes = ([x for x in result.axes if x not in other.axes] for other in (b, a))

    def matrices(x: Named, *groups: Sequence[Axis]) -> Tensor:
        shape = [math.prod(sizes[axis] for axis in group) for group in (both, *groups)]
        return x.along([axis for group in (both, *groups) for axis in group]).reshape(shape)

    x, y, place = matrices(a, lines, depth), matrices(b, depth, lanes), result.along([*both, *lines, *lanes])
    if len(x) == 1 and place.is_contiguous() and place.dtype == x.dtype:
        place.view(x.shape[1], y.shape[2]).addmm_(x[0], y[0], beta=int(add))
    else:
        (place.add_ if add else place.copy_)(multiply(x, y).view(place.shape))
    return None
