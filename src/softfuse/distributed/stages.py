"""Cuts a program at its reductions over sharded axes. Each stage finds some of them block by block."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from softfuse.algebra.online import Recurrence, as_moment, derive_recurrence, followed_shifts
from softfuse.distributed.sharding import Sharding
from softfuse.ir.axes import Axis, extent
from softfuse.ir.nodes import Node, const, sum_over
from softfuse.ir.program import Output, Program, output_of
from softfuse.ir.transform import dependents, frontier, replace, walk
from softfuse.plan.grouping import needs_sweep


class States(NamedTuple):
    """Reductions over the same axes, whose values on two blocks are joined by the recurrence's `merge`."""

    recurrence: Recurrence
    outputs: tuple[Output, ...]

    @property
    def adds(self) -> bool:
        return all(output.value.op in ("sum", "scatter") for output in self.outputs)


class Stage(NamedTuple):
    """The `local` outputs need no other rank. With a `pair`, there are none, and shards travel."""

    states: tuple[States, ...]
    local: tuple[Output, ...]
    pair: tuple[Axis, ...] = ()

    @property
    def program(self) -> Program:
        return Program((*(output for states in self.states for output in states.outputs), *self.local))


def stages(program: Program, sharding: Sharding) -> Iterator[Stage]:
    def crosses(node: Node) -> bool:
        return not node.over.isdisjoint(sharding.axes)

    def mean(node: Node) -> Node | None:
        is_centre = node.op == "centre" and crosses(node)
        return sum_over(node.args[0], node.over) / const(extent(node.over), node.dtype) if is_centre else None

    program = program.rewritten(mean)
    while crossing := list(filter(crosses, walk(program.values))):
        stage = _next_stage(program, sharding, {node: frontier(node.args, crosses) for node in crossing})
        yield stage
        for output in stage.program.outputs:
            sharding.place(output)
        program = program.with_values(replace(program.values, {x.value: x.read() for x in stage.program.outputs}))
    yield Stage((), program.outputs)


def _stored(nodes: list[Node]) -> tuple[Output, ...]:
    return tuple(output_of(node, node.name_or(node.op)) for node in nodes)


def _next_stage(program: Program, sharding: Sharding, awaited: dict[Node, list[Node]]) -> Stage:
    pairs = {node: sharding.pair(node.axes | node.over) for node in awaited}
    pair = min((pairs[node] for node in awaited if not awaited[node]), key=len)
    ready = [node for node in awaited if not awaited[node] and pairs[node] == pair]
    # A statistic of each row is lighter to send than the rows that it is taken from.
    if pair and (small := frontier((x for y in ready for x in y.args), lambda x: bool(x.over) and not x.is_large)):
        return Stage((), _stored(small))
    shifted = (node for node, shifts in awaited.items() if shifts and set(shifts).issubset(ready))
    moments = {x: moment for x in shifted if (moment := as_moment(x)) and followed_shifts(x) == set(awaited[x])}
    groups: dict[frozenset[Axis], list[Node]] = defaultdict(list)
    for node in (*ready, *moments):
        groups[node.over].append(node)
    recurrences = (
        derive_recurrence(over, xs, {x: moments[x] for x in xs if x in moments}) for over, xs in groups.items()
    )
    states = tuple(States(recurrence, _stored(list(recurrence.finish))) for recurrence in recurrences)
    # What the same sweeps give besides is kept, or they would be run again for it.
    later = dependents(program.values, awaited.__contains__)
    beside = [] if pair else frontier(program.values, lambda x: x in ready or (needs_sweep(x) and x not in later))
    return Stage(states, _stored([node for node in beside if node not in ready]), pair)
