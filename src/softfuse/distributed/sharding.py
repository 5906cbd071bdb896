"""Which axes of a program are sharded, and the program that one block of them runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import sympy

from softfuse.ir import transform
from softfuse.ir.affine import factors_of
from softfuse.ir.axes import Axis, Dim, Symbols, evaluate, extent, ordered
from softfuse.ir.nodes import ALONG_AN_AXIS, Buffer, Node, const, index, make
from softfuse.ir.program import Output, Program
from softfuse.ir.transform import walk
from softfuse.plan.grouping import needs_sweep

# For each dimension of the mesh, the tensor's dimension that it shards.
Layout: TypeAlias = tuple[int | None, ...]


class CannotSplit(Exception):
    """The `inputs` must be whole along this dimension of the mesh. The message begins with a verb."""

    def __init__(self, cause: str, mesh_dim: int, inputs: Iterable[Buffer]) -> None:
        super().__init__(cause)
        self.mesh_dim, self.inputs = mesh_dim, frozenset(inputs)


def shard(size: int, ranks: int, rank: int) -> range:
    """As `torch.chunk` cuts it."""
    step = -(-size // ranks)
    return range(min(rank * step, size), min((rank + 1) * step, size))


class Sharding:
    """`axes` has the mesh's dimension for each sharded axis. It grows with each program that is `admitted`."""

    def __init__(self, layouts: Mapping[Buffer, Layout], ranks: Sequence[int], symbols: Symbols) -> None:
        self.layouts, self.ranks, self.symbols = dict(layouts), ranks, symbols
        self.axes: dict[Axis, int] = {}
        self.origins: dict[Axis | tuple[Buffer, int], set[Buffer]] = defaultdict(set)
        self.origins |= {(buffer, mesh_dim): {buffer} for buffer in layouts for mesh_dim in range(len(ranks))}

    def span(self, axis: Axis, rank: int) -> range:
        return shard(evaluate(axis.size, self.symbols), self.ranks[self.axes[axis]], rank)

    def refuse(self, cause: str, axis: Axis) -> CannotSplit:
        return CannotSplit(cause, self.axes[axis], self.origins[axis])

    def admit(self, program: Program) -> None:
        nodes = walk(program.values)
        for node in nodes:
            if node.op == "load":
                self.follow(node)
        within = set(walk(arg for node in nodes if needs_sweep(node) for arg in node.args))
        for node in nodes:
            self.pair(node.axes | node.over)
            along = [node.attr.axis] if node.op in ALONG_AN_AXIS else ordered(node.over) if node.op in _WHOLE else ()
            for axis in (axis for axis in along if axis in self.axes):
                raise self.refuse("takes a running sum or a ranking along the sharded dimension", axis)
            for axis in (axis for axis in ordered(node.over) if axis in self.axes and node.is_large and node in within):
                raise self.refuse("mixes scores across the sharded dimension", axis)
        for output in program.outputs:
            self.place(output)

    def follow(self, load: Node) -> None:
        for mesh_dim, at in enumerate(self.layouts.get(load.attr, ())):
            if at is None:
                continue
            dim, inputs = factors_of(load.args[at], load.attr.shape[at]), self.origins[load.attr, mesh_dim]
            if not dim or self.axes.setdefault(dim[0], mesh_dim) != mesh_dim:
                raise CannotSplit("reads the sharded dimension out of order, or in parts", mesh_dim, inputs)
            self.origins[dim[0]] |= inputs
            self.require_even(dim)

    def require_even(self, dim: Dim) -> None:
        ranks, inner = self.ranks[self.axes[dim[0]]], evaluate(extent(dim[1:]), self.symbols)
        first, last = self.span(dim[0], 0), self.span(dim[0], ranks - 1)
        if not last or len(first) * inner != len(shard(last.stop * inner, ranks, 0)):
            raise self.refuse("has a shard that is empty, or that cuts through a group", dim[0])

    def place(self, output: Output) -> None:
        """A result is sharded as its axes are."""
        if pair := self.pair(output.axes):
            raise self.refuse("returns a value that has the sharded dimension twice", pair[1])
        layout: list[int | None] = [None] * len(self.ranks)
        for at, dim in enumerate(output.dims):
            for axis in (axis for axis in dim if axis in self.axes):
                if axis is not dim[0]:
                    raise self.refuse("merges the sharded dimension into another", axis)
                self.require_even(dim)
                layout[self.axes[axis]] = at
                self.origins[output.buffer, self.axes[axis]] = self.origins[axis]
        self.layouts[output.buffer] = tuple(layout)

    def like(self, buffer: Buffer, other: Buffer) -> None:
        self.layouts[buffer] = self.layouts[other]
        self.origins |= {(buffer, at): self.origins[other, at] for at in range(len(self.ranks))}

    def pair(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        """Two long axes that the same ranks share out. Each shard of one must meet each of the other."""
        sharded = ordered(axis for axis in axes if axis in self.axes)
        together = [x for x in sharded if any(y is not x and self.axes[y] == self.axes[x] for y in sharded)]
        if together and (len(together) > 2 or not all(axis.long for axis in together)):
            raise self.refuse("pairs up operands that are sharded along different dimensions", together[-1])
        return tuple(together)


_WHOLE = ("ranking", "take")


class Source(NamedTuple):
    """What a block reads of a buffer: `axes` has the sharded axis of each dimension that has one."""

    buffer: Buffer
    axes: tuple[tuple[int, Axis], ...]


class Block:
    """A program on a range of each sharded axis. Masks and biases go on seeing global positions."""

    def __init__(self, program: Program, sharding: Sharding) -> None:
        used = {x for node in walk(program.values) for x in node.axes | node.over}
        used.update(axis for output in program.outputs for axis in output.axes)
        self.local = {
            axis: Axis(sympy.Dummy("count", integer=True), len(sharding.span(axis, 0)), axis.long)
            for axis in ordered(used & sharding.axes.keys())
        }
        self.starts = {axis: sympy.Dummy("start", integer=True) for axis in self.local}
        self.sharding, self.buffers = sharding, dict[Source, Buffer]()
        table = {axis: (index(new) + const(self.starts[axis]), (new,)) for axis, new in self.local.items()}
        values = (transform.expand_axes(value, table) for value in transform.rewrite(program.values, self.local_load))
        self.program = Program(tuple(map(self.local_output, program.outputs, values)))
        self.sources = {new: source for source, new in self.buffers.items()}

    def local_load(self, node: Node) -> Node | None:
        if node.op != "load" or node.attr in self.buffers.values():
            return None
        places, shape, axes = list(node.args), list(node.attr.shape), []
        for at in (at for at in self.sharding.layouts[node.attr] if at is not None):
            outer, *inner = factors_of(places[at], shape[at]) or ()
            places[at] = transform.substitute(places[at], {outer: index(self.local[outer])})
            shape[at] = extent([self.local[outer], *inner])
            axes.append((at, outer))
        buffer = self.buffers.setdefault(Source(node.attr, tuple(axes)), replace(node.attr, shape=tuple(shape)))
        return make("load", tuple(places), node.dtype, buffer)

    def local_output(self, output: Output, value: Node) -> Output:
        dims = tuple(tuple(self.local.get(axis, axis) for axis in dim) for dim in output.dims)
        return Output(replace(output.buffer, shape=tuple(map(extent, dims))), dims, value)

    def symbols(self, spans: Mapping[Axis, range]) -> dict:
        sizes = {new.size: len(spans[axis]) for axis, new in self.local.items()}
        return {**self.sharding.symbols, **sizes, **{start: spans[axis].start for axis, start in self.starts.items()}}
