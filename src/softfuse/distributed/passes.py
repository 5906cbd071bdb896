"""Runs a program on shards, stage by stage."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from softfuse import compat
from softfuse.distributed.liveness import Liveness
from softfuse.distributed.mesh import Mesh
from softfuse.distributed.sharding import Block, Sharding, Source
from softfuse.distributed.stages import Stage, States, stages
from softfuse.distributed.tasks import Task, rounds
from softfuse.ir.axes import Axis, hinted_extent
from softfuse.ir.interpret import allocate
from softfuse.ir.nodes import Buffer
from softfuse.ir.program import Program
from softfuse.runtime.executable import Executable
from softfuse.runtime.launch import Setting
from softfuse.runtime.merging import merged

Spans = Mapping[Axis, range]
Totals = list[list[Tensor]]


class Pass:
    def __init__(self, program: Program, sharding: Sharding, mesh: Mesh, setting: Setting) -> None:
        self.program = program
        self.stages = [(_Ring if x.pair else _Local)(x, sharding, mesh, setting) for x in stages(program, sharding)]
        self.communicates = any(runner.stage.states for runner in self.stages)

    def __call__(self, buffers: dict[Buffer, Tensor]) -> list[Tensor]:
        buffers.update({buffer: compat.in_memory(x) for buffer, x in buffers.items()})
        for runner in self.stages:
            outputs = (output.buffer for output in runner.stage.program.outputs)
            buffers.update(zip(outputs, runner(buffers), strict=True))
        return [buffers[output.buffer] for output in self.program.outputs]


class _Local:
    """Each rank computes its own block."""

    def __init__(self, stage: Stage, sharding: Sharding, mesh: Mesh, setting: Setting) -> None:
        self.stage, self.sharding, self.mesh, self.device = stage, sharding, mesh, setting.device
        self.block = Block(stage.program, sharding)
        self.executable = Executable(self.block.program, setting)
        self.own = {axis: sharding.span(axis, mesh.place[sharding.axes[axis]]) for axis in self.block.local}

    def compute(self, spans: Spans, fetch: Callable[[Source], Tensor]) -> list[Tensor]:
        buffers = {buffer: fetch(source) for buffer, source in self.block.sources.items()}
        return self.executable(buffers, self.block.symbols(spans))

    def by_states(self, items: Iterable[Any]) -> list[list[Any]]:
        given = iter(items)
        return [list(itertools.islice(given, len(states.outputs))) for states in self.stage.states]

    def join(self, states: States, first: Sequence[Tensor], second: Sequence[Tensor]) -> list[Tensor]:
        return merged(states.recurrence, [x.axes for x in states.outputs], first, second, self.sharding.symbols)

    def across_ranks(self, states: States, tensors: list[Tensor]) -> list[Tensor]:
        """Merges along each dimension of the mesh that shards a reduced axis, and none that is kept."""
        reduced, kept = (
            {self.sharding.axes.get(x) for x in axes} for axes in (states.recurrence.over, states.outputs[0].axes)
        )
        for mesh_dim in sorted(x for x in reduced - kept if x is not None):
            if states.adds:
                tensors = [self.mesh.summed(x, mesh_dim) for x in tensors]
                continue
            first, *others = zip(*(self.mesh.gathered(x, mesh_dim) for x in tensors), strict=True)
            tensors = list(first)
            for other in others:
                tensors = self.join(states, tensors, other)
        return tensors

    def __call__(self, buffers: Mapping[Buffer, Tensor]) -> list[Tensor]:
        results = self.compute(self.own, lambda source: buffers[source.buffer])
        joined = [
            x for pair in zip(self.stage.states, self.by_states(results), strict=True) for x in self.across_ranks(*pair)
        ]
        return [*joined, *results[len(joined) :]]


class _Ring(_Local):
    """One side of each block travels to the other's rank while that computes, and its states travel back."""

    def __init__(self, stage: Stage, sharding: Sharding, mesh: Mesh, setting: Setting) -> None:
        super().__init__(stage, sharding, mesh, setting)
        self.pair, self.mesh_dim = sorted(stage.pair, key=self.weight, reverse=True), sharding.axes[stage.pair[0]]
        self.rank = mesh.place[self.mesh_dim]
        self.liveness = Liveness(stage.program, stage.pair, sharding, self.device)
        self.fixed = None if self.liveness.inputs else self.plan({})

    def weight(self, axis: Axis) -> int:
        """How many numbers would travel with each position."""
        read = (x.buffer for x in self.sources(axis))
        sizes = [allocate(x, self.sharding.symbols, torch.device("meta")).numel() for x in read]
        return (
            sum(sizes) + sum(hinted_extent(x.axes) for x in self.stage.program.outputs if axis in x.axes)
        ) // axis.hint

    def sources(self, axis: Axis) -> list[Source]:
        return [source for source in self.block.buffers if any(own is axis for _, own in source.axes)]

    def plan(self, buffers: Mapping[Buffer, Tensor]) -> tuple[bool, list[list[Task]]]:
        """Whether this rank's own block is live, and the rounds."""
        cost = self.liveness.cost({x: self.mesh.whole(buffers[x], x, self.sharding) for x in self.liveness.inputs})
        oriented = cost if self.pair[0] is self.stage.pair[0] else lambda first, second: cost(second, first)
        first, second = ([self.sharding.span(x, at) for at in range(self.mesh.shape[self.mesh_dim])] for x in self.pair)
        spans = list(zip(first, second, strict=True))
        return bool(oriented(*spans[self.rank])), rounds(spans, oriented)

    def spans(self, task: Task) -> Spans:
        return {**self.own, **dict(zip(self.pair, task.spans, strict=True))}

    def part(self, tensor: Tensor, axes: Iterable[tuple[int, Axis]], spans: Spans) -> Tensor:
        """Of a tensor that this rank holds."""
        for dim, axis in (x for x in axes if x[1] in self.pair):
            unit = tensor.shape[dim] // len(self.own[axis])
            tensor = tensor.narrow(dim, (spans[axis].start - self.own[axis].start) * unit, len(spans[axis]) * unit)
        return tensor

    def blank(self, buffer: Buffer, spans: Spans) -> Tensor:
        like = allocate(buffer, self.block.symbols(spans), torch.device("meta"))
        return torch.empty(like.shape, dtype=like.dtype, device=self.device)

    def absorb(self, totals: Totals, found: Mapping[int, list[Tensor]], spans: Spans) -> None:
        for at, tensors in found.items():
            states = self.stage.states[at]
            places = [self.part(x, enumerate(y.axes), spans) for x, y in zip(totals[at], states.outputs, strict=True)]
            for place, x in zip(places, tensors if states.adds else self.join(states, places, tensors), strict=True):
                (place.add_ if states.adds else place.copy_)(x)

    def travelling(self, task: Task) -> list[int]:
        return [at for at, x in enumerate(self.stage.states) if self.pair[task.away] in x.outputs[0].axes]

    def exchange(
        self, buffers: Mapping, coming: list[Task], done: list[Task], results: Mapping
    ) -> tuple[Any, dict, list]:
        """Starts to move the operands of the `coming` tasks, and the results of those that are `done`."""
        moves, operands, returns = list[tuple[Callable, Tensor, int]](), {}, []
        blanks = self.by_states(output.buffer for output in self.block.program.outputs)
        for task in coming:
            owner, spans = task.owners[task.away], self.spans(task)
            for source in self.sources(self.pair[task.away]):
                if self.rank == owner:
                    moves.append((dist.isend, self.part(buffers[source.buffer], source.axes, spans), task.worker))
                elif self.rank == task.worker:
                    operands[source] = self.blank(self.block.buffers[source], spans)
                    moves.append((dist.irecv, operands[source], owner))
        for task in done:
            owner, spans = task.owners[task.away], self.spans(task)
            if self.rank == task.worker:
                moves += [(dist.isend, x, owner) for at in self.travelling(task) for x in results[at]]
            elif self.rank == owner:
                returns.append(
                    ({at: [self.blank(x, spans) for x in blanks[at]] for at in self.travelling(task)}, spans)
                )
                moves += [(dist.irecv, x, task.worker) for tensors in returns[-1][0].values() for x in tensors]
        return self.mesh.start(moves, self.mesh_dim), operands, returns

    def work(self, task: Task, buffers: Mapping, operands: Mapping, totals: Totals) -> dict[int, list[Tensor]]:
        """Returns the states that belong to the other rank."""
        spans, leaving = self.spans(task), self.travelling(task)

        def fetch(source: Source) -> Tensor:
            return operands[source] if source in operands else self.part(buffers[source.buffer], source.axes, spans)

        found = dict(enumerate(self.by_states(self.compute(spans, fetch))))
        self.absorb(totals, {at: x for at, x in found.items() if at not in leaving}, spans)
        return {at: found[at] for at in leaving}

    def at_home(self, buffers: Mapping[Buffer, Tensor], is_live: bool) -> Totals:
        """The states of this rank's own block, which every other then joins."""
        if is_live:
            return self.by_states(self.compute(self.own, lambda source: buffers[source.buffer]))
        starts = (start.number for states in self.stage.states for start in states.recurrence.init.values())
        blanks = (self.blank(output.buffer, self.own) for output in self.block.program.outputs)
        return self.by_states(map(Tensor.fill_, blanks, starts))

    def __call__(self, buffers: Mapping[Buffer, Tensor]) -> list[Tensor]:
        is_live, plan = self.fixed or self.plan(buffers)
        totals: Totals = []
        task, operands, results = None, dict[Source, Tensor](), dict[int, list[Tensor]]()
        for coming, done in zip([*plan, [], []], [[], [], *plan], strict=True):
            wait, arriving, returns = self.exchange(buffers, coming, done, results)
            totals = totals or self.at_home(buffers, is_live)
            results = self.work(task, buffers, operands, totals) if task else {}
            wait()
            while returns:
                self.absorb(totals, *returns.pop(0))
            task, operands = next((x for x in coming if x.worker == self.rank), None), arriving
        return [x for pair in zip(self.stage.states, totals, strict=True) for x in self.across_ranks(*pair)]
