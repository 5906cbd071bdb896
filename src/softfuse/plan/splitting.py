"""Splits a sweep's columns among blocks, for when its rows are too few to fill the machine."""

from __future__ import annotations

from dataclasses import replace

import sympy

from softfuse.algebra.online import Recurrence
from softfuse.ir import transform
from softfuse.ir.axes import Axis, ordered
from softfuse.ir.nodes import var
from softfuse.ir.program import Program, output_of
from softfuse.plan.sweep import Sweep


def can_split(sweep: Sweep) -> bool:
    return sweep.has_tiles and not (sweep.written or sweep.by_parts or sweep.split or sweep.needs_pytorch)


def split_columns(sweep: Sweep) -> tuple[Sweep, Sweep]:
    """One sweep that stores the state of each share, and one that joins those by `merge` and finishes."""
    split, recurrence = Axis(sympy.Dummy("splits"), 2), sweep.recurrence
    states = {}
    for node, state in recurrence.finish.items():
        axes = sorted(ordered(node.axes), key=lambda axis: 2 if axis in sweep.features else axis.long)
        states[state] = output_of(node, state.attr.name, ((axis,) for axis in (split, *axes)))
    shares = replace(sweep, batch=(*sweep.batch, split), owned=tuple(states.values()), split=split)

    given = {recurrence.other[state]: output.read() for state, output in states.items()}
    steps = dict(zip(recurrence.merge, transform.replace(recurrence.merge.values(), given), strict=True))
    ends = {node: var(state.attr.name, ordered(node.axes), node.dtype) for node, state in recurrence.finish.items()}
    finish = {ends[node]: state for node, state in recurrence.finish.items()}
    results = Program(sweep.owned).with_values(transform.replace((x.value for x in sweep.owned), ends))
    joining = Recurrence(frozenset({split}), recurrence.init, steps, recurrence.other, recurrence.merge, finish)
    streamed = (split, Axis(1, 1, long=True))
    return shares, replace(sweep, streamed=streamed, recurrence=joining, owned=results.outputs, merges=sweep)
