"""How much of each block of a pair of sharded axes is live. Every rank finds the same answer."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from softfuse.distributed.sharding import Sharding
from softfuse.ir.axes import Axis, evaluate, ordered
from softfuse.ir.interpret import Interpreter, allocate
from softfuse.ir.nodes import FALSE, Buffer, Node, const
from softfuse.ir.program import Program
from softfuse.ir.transform import rewrite, walk
from softfuse.plan.grouping import needs_sweep
from softfuse.plan.skipping import surely_dead
from softfuse.runtime.summaries import summariser


class Liveness:
    """Masks may read small tensors such as document ids, which are then gathered. Features never are."""

    def __init__(self, program: Program, pair: tuple[Axis, ...], sharding: Sharding, device: torch.device) -> None:
        self.symbols, self.device = sharding.symbols, device
        steps = {axis: len(sharding.span(axis, 0)) for axis in pair}
        self.blocks = {axis: step // math.gcd(step, 4) for axis, step in steps.items()}
        self.tiles, dead, summaries = surely_dead(list(filter(needs_sweep, program.values)), pair, self.blocks)
        features = {x for node in walk(program.values) if node.is_large for x in node.over}

        def is_heavy(node: Node) -> bool:
            is_wide = node.is_large or not features.isdisjoint(node.axes)
            return node.op == "load" and node.dtype.is_floating_point and is_wide

        # A bound that is NaN proves nothing.
        (self.dead,) = rewrite([dead], lambda node: const(math.nan, node.dtype) if is_heavy(node) else None)
        self.unknown = [x.buffer for x in summaries if any(map(is_heavy, walk([x.value])))]
        self.summaries = [x for x in summaries if x.buffer not in self.unknown]
        loads = walk([self.dead, *(x.value for x in self.summaries)])
        self.inputs = list(dict.fromkeys(x.attr for x in loads if x.op == "load" and x.attr in sharding.layouts))

    def cost(self, whole: Mapping[Buffer, Tensor]) -> Callable[[range, range], float]:
        if self.dead is FALSE:
            return lambda first, second: len(first) * len(second)
        buffers = {**whole, **{x: allocate(x, self.symbols, self.device).fill_(math.nan) for x in self.unknown}}
        given = summariser(self.summaries, self.blocks, self.symbols, self.device)(buffers)
        (rows, tall), (_, wide) = self.blocks.items()
        axes, lines = (*ordered(self.dead.axes - {self.tiles}), self.tiles), []
        for start in range(0, size := evaluate(rows.size, self.symbols), tall):
            interpreter = Interpreter(given, self.symbols, self.device, {rows: range(start, min(start + tall, size))})
            dead = interpreter.run([self.dead])[0].along(axes).expand(interpreter.shape(axes))
            lines.append(~dead.reshape(-1, dead.shape[-1]).all(0))
        live = torch.stack(lines).tolist()

        def overlaps(span: range, block: int) -> list[tuple[int, int]]:
            touched = range(span.start // block, -(-span.stop // block)) if span else ()
            return [(at, min(span.stop, (at + 1) * block) - max(span.start, at * block)) for at in touched]

        return functools.cache(
            lambda first, second: sum(
                live[a][b] * m * n for a, m in overlaps(first, tall) for b, n in overlaps(second, wide)
            )
        )
