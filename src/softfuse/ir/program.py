"""A program: buffers computed from other buffers."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from softfuse.ir.axes import Dim, extent, flatten, ordered
from softfuse.ir.nodes import Buffer, Node, load, position
from softfuse.ir.transform import Rule, rewrite, walk


@dataclass(frozen=True)
class Output:
    """`buffer[dims] = value`. The value is repeated along any axis that it lacks.

    A sum that a sweep adds to may lie in another order. `places` are then its subscripts, distinct for each element.
    """

    buffer: Buffer
    dims: tuple[Dim, ...]
    value: Node
    places: tuple[Node, ...] = ()

    @property
    def axes(self) -> Dim:
        return flatten(self.dims)

    def read(self, buffer: Buffer | None = None) -> Node:
        """The stored value, or that of another buffer of the same shape."""
        return load(buffer or self.buffer, self.places or map(position, self.dims))


def output_of(value: Node, name: str, dims: Iterable[Dim] | None = None, dtype: torch.dtype | None = None) -> Output:
    """Give a value a new buffer, by default with one dimension per axis."""
    dims = tuple(dims) if dims is not None else tuple((axis,) for axis in ordered(value.axes))
    shape = tuple(extent(dim) for dim in dims)
    return Output(Buffer(name, shape, dtype or value.dtype, cotangent=reads_a_cotangent(value)), dims, value)


def reads_a_cotangent(value: Node) -> bool:
    return any(x.op == "load" and x.attr.cotangent for x in walk([value]))


def cotangent_for(buffer: Buffer) -> Buffer:
    return Buffer(f"d_{buffer.name}", buffer.shape, buffer.dtype, cotangent=True)


@dataclass(frozen=True)
class Program:
    outputs: tuple[Output, ...]

    @property
    def values(self) -> list[Node]:
        return [output.value for output in self.outputs]

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(node.attr for node in walk(self.values) if node.op == "load"))

    def with_values(self, values: Iterable[Node]) -> Program:
        return Program(tuple(replace(o, value=value) for o, value in zip(self.outputs, values, strict=True)))

    def rewritten(self, *rules: Rule) -> Program:
        return self.with_values(rewrite(self.values, *rules))
