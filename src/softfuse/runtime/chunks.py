"""Runs a sweep in PyTorch, a bounded number of rows at a time. This needs no compiler, on any device."""

from __future__ import annotations

import itertools

import torch

from softfuse.algebra.factors import as_matrix_product
from softfuse.emit.arguments import Binding
from softfuse.ir.axes import evaluate, extent
from softfuse.ir.interpret import Interpreter, Recipe
from softfuse.ir.nodes import DOUBLE
from softfuse.ir.transform import walk
from softfuse.plan.sweep import SCAN_BLOCK, Sweep
from softfuse.runtime.launch import Buffers, Launch

# Elements of one large value. A backward pass holds about six of them at once.
_CHUNK = 2**21


def in_chunks(sweep: Sweep, device: torch.device, binding: Binding, beside_kernels: bool = False) -> Launch:
    """A sweep `beside_kernels` may read their maxima, so it keeps the plain product, which rounds most as they do."""
    symbols = binding.symbols
    # An axis that is also reduced within the tile, as heads are when they are mixed, must stay whole.
    added = {output.value for output in sweep.shared}
    added |= {node for node in walk(output.value for output in sweep.crossing) if node.over == {sweep.rows}}
    grid = tuple(
        x for x in (*sweep.batch, sweep.rows) if all(x not in node.over or node in added for node in sweep.nodes)
    )
    terms = {
        node.args[0] for node in sweep.nodes if node.op == "sum" and as_matrix_product(node)
    }  # which are never formed
    by_row = (node for node in sweep.nodes if sweep.rows in node.axes and node not in terms)
    widest = max(evaluate(extent(node.axes.difference(grid)), symbols) for node in by_row)
    room, windows = max(1, _CHUNK // widest), []
    for axis in reversed(grid):
        size = evaluate(axis.size, symbols)
        step = max(1, min(size, room))
        step = max(1, step // SCAN_BLOCK) * SCAN_BLOCK if axis in sweep.block_numbers else step
        windows.append([(axis, range(start, min(start + step, size))) for start in range(0, size, step)])
        room //= size

    # The backward pass must find the scores that the forward pass did. On a CPU, in float32, that costs little.
    is_cheap = device.type == "cpu" and not sweep.needs_pytorch and all(x.dtype != DOUBLE for x in sweep.nodes)
    recipe, repeatable = Recipe(sweep.program.values), is_cheap or (sweep.keeps_ties and not beside_kernels)

    def launch(buffers: Buffers) -> None:
        for chunk in itertools.product(*windows):
            interpreter = Interpreter(buffers, symbols, device, {**dict(chunk), sweep.part: range(1)}, repeatable)
            for output, value in zip(sweep.program.outputs, interpreter.follow(recipe), strict=True):
                if output in sweep.shared:
                    interpreter.add_to(output, value)
                else:
                    interpreter.destination(output).copy_(value.along(output.axes))

    return launch
