"""Runs a sweep in PyTorch, a bounded number of rows at a time. Without a feed this needs no compiler, on any device."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import TypeAlias

from softfuse.emit.arguments import Binding
from softfuse.ir.axes import Axis, Symbols, evaluate, extent
from softfuse.ir.interpret import Interpreter, Named, Recipe
from softfuse.ir.nodes import Node
from softfuse.plan.feeding import Feed, chunked_axes, unformed_terms
from softfuse.plan.sweep import SCAN_BLOCK, Sweep
from softfuse.runtime.launch import Buffers, Call, Launch, Setting

# Prepares the sweep of a feed, for the symbols of one chunk.
Writer: TypeAlias = Callable[[dict], Call]

# Elements of one large value. A backward pass holds about six of them at once.
_CHUNK = 2**21


def in_chunks(sweep: Sweep, setting: Setting, binding: Binding, fed: tuple[Feed, Writer] | None = None) -> Launch:
    symbols, repeatable = binding.symbols, setting.repeats_products(sweep.nodes)
    recipe = Recipe(sweep.program.values, fed[0].scores if fed else ())
    chunks = list(chunks_of(sweep, symbols))
    sources = [_scores(fed[0], fed[1](fed[0].placed(symbols, x))) if fed else lambda buffers: {} for x in chunks]

    def launch(buffers: Buffers) -> None:
        for chunk, scores in zip(chunks, sources, strict=True):
            interpreter = Interpreter(buffers, symbols, setting.device, {**chunk, sweep.part: range(1)}, repeatable)
            for output, value in zip(sweep.program.outputs, interpreter.follow(recipe, scores(buffers)), strict=True):
                if output in sweep.shared:
                    interpreter.add_to(output, value)
                else:
                    interpreter.destination(output).copy_(value.along(output.axes))

    return launch


def chunks_of(sweep: Sweep, symbols: Symbols) -> Iterator[dict[Axis, range]]:
    grid, terms = chunked_axes(sweep), unformed_terms(sweep)
    by_row = (node for node in sweep.nodes if sweep.rows in node.axes and node not in terms)
    widest = max((evaluate(extent(node.axes.difference(grid)), symbols) for node in by_row), default=1)
    room, windows = max(1, _CHUNK // widest), []
    for axis in reversed(grid):
        size = evaluate(axis.size, symbols)
        step = max(1, min(size, room))
        step = max(1, step // SCAN_BLOCK) * SCAN_BLOCK if axis in sweep.block_numbers else step
        windows.append([(axis, range(start, min(start + step, size))) for start in range(0, size, step)])
        room //= size
    return map(dict, itertools.product(*windows))


def _scores(feed: Feed, write: Call) -> Callable[[Buffers], dict[Node, Named]]:
    def scores(buffers: Buffers) -> dict[Node, Named]:
        write(written := dict(buffers))
        return {
            node: Named(
                written[output.buffer][tuple(slice(None) if axis in node.axes else 0 for axis in feed.axes)],
                tuple(axis for axis in feed.axes if axis in node.axes),
            )
            for node, output in feed.scores.items()
        }

    return scores
