"""Splits a sweep's columns among blocks, for when its rows are too few to fill the machine."""

from __future__ import annotations

from dataclasses import replace

import sympy

from softfuse.algebra.online import Recurrence
from softfuse.ir import transform
from softfuse.ir.axes import Axis, Symbols, evaluate, extent, ordered
from softfuse.ir.nodes import Node, position, size_of, var
from softfuse.ir.program import Program, output_of
from softfuse.plan.sweep import Sweep

_RUN = 512  # columns, over which loads are pipelined
_SHORT_RUN = 64  # where each tile has a loop of its own


def can_split(sweep: Sweep) -> bool:
    return sweep.has_tiles and not (sweep.crossing or sweep.split or sweep.needs_pytorch)


def run_length(sweep: Sweep) -> int:
    """A share takes so many columns at a time, unless a tile is longer."""
    return _SHORT_RUN if sweep.loops_within_tiles and not sweep.recurrence.init else _RUN


def share_of(sweep: Sweep, tile: Node, block: int) -> Node:
    """Runs are dealt out in turn, so that a mask spares every share alike. An outer loop moves the turn on."""
    assert sweep.split
    run = tile.apply("floordiv", max(1, run_length(sweep) // block))
    return (run + position(sweep.streamed[:-1])).apply("mod", size_of(sweep.split))


def most_shares(sweep: Sweep, symbols: Symbols) -> int:
    """Each should get about two runs, which pay for its state and for loading its rows."""
    columns, rounds = evaluate(sweep.columns.size, symbols), evaluate(extent(sweep.streamed[:-1]), symbols)
    least = 2 * _RUN if run_length(sweep) == _RUN else _SHORT_RUN
    return max(columns // least, min(rounds, rounds * columns // least))


def split_columns(sweep: Sweep) -> tuple[Sweep, ...]:
    """One sweep that stores the state of each share and, if there is any, one that joins those and finishes.

    Each tile belongs to one share, which writes it or adds it to the shared sums as before.
    """
    split, recurrence = Axis(sympy.Dummy("splits", integer=True), 2), sweep.recurrence
    shares = replace(sweep, batch=(*sweep.batch, split), split=split)
    if not recurrence.init:
        return (shares,)
    states = {}
    for node, state in recurrence.finish.items():
        axes = sorted(ordered(node.axes), key=lambda axis: 2 if axis in sweep.features else axis.long)
        states[state] = output_of(node, state.attr.name, ((axis,) for axis in (split, *axes)))

    given = {recurrence.other[state]: output.read() for state, output in states.items()}
    steps = dict(zip(recurrence.merge, transform.replace(recurrence.merge.values(), given), strict=True))
    ends = {node: var(state.attr.name, ordered(node.axes), node.dtype) for node, state in recurrence.finish.items()}
    finish = {ends[node]: state for node, state in recurrence.finish.items()}
    results = Program(sweep.owned).with_values(transform.replace((x.value for x in sweep.owned), ends))
    joining = Recurrence(frozenset({split}), recurrence.init, steps, recurrence.other, recurrence.merge, finish)
    streamed = (split, Axis(1, 1, long=True))
    return replace(shares, owned=tuple(states.values())), replace(
        sweep, streamed=streamed, recurrence=joining, owned=results.outputs, written=(), shared=(), merges=sweep
    )
