"""What the producer and the consumers have in common: the ring between them, and layouts."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Hashable, Iterable

import torch

from softfuse.emit.gluon.layouts import Layouts
from softfuse.emit.triton.signature import Signature
from softfuse.emit.triton.spelling import triton_type
from softfuse.emit.triton.values import Values
from softfuse.ir.axes import Axis, Dim
from softfuse.ir.nodes import BOOL, Node
from softfuse.plan.hopper import OVERLAPPED, Pipeline
from softfuse.tile.chains import Chain, in_chains
from softfuse.tile.roles import Roles
from softfuse.tile.statements import Kernel, Let, Statement, Store, layout

# A ticket is a tile's first column plus these flags, or else the end of a pass, which may have had no tile.
MASKED, AT_EDGE, END, EMPTY = 1, 2, -1, -2


def held_as(variable: Node) -> torch.dtype:
    """Its dtype in shared memory."""
    return torch.int32 if variable.dtype == BOOL else variable.dtype


class Role(Values):
    language = "gl"

    def __init__(
        self, kernel: Kernel, signature: Signature, roles: Roles, pipeline: Pipeline, layouts: Layouts
    ) -> None:
        super().__init__(kernel, signature)
        self.roles, self.pipeline, self.layouts = roles, pipeline, layouts
        self.rows, self.columns = roles.rows, roles.columns
        self.task_axes = (self.rows, *kernel.batch)
        self.half = roles.streamed[0].value.attr.dtype
        # A slot holds these for the tile before its own, which is when they are multiplied.
        self.late = {x.right for x in roles.sums} if pipeline.skeleton == OVERLAPPED else set()

    @abc.abstractmethod
    def layout(self, axes: Dim) -> str:
        """Of a variable."""

    def layout_along(self, axis: Axis, axes: Dim) -> str:
        return self.layouts.along(self.layout(axes), axes.index(axis)) if len(axes) == 2 else self.layout((axis,))

    def lanes(self, axis: Axis, axes: Dim) -> str:
        return f"gl.arange(0, {self.blocks[axis]}, {self.layout_along(axis, axes)})"

    def inside(self, axis: Axis, axes: Dim) -> str:
        return f"({self.lanes(axis, axes)} < {self.arguments.size(axis)} - {self.names.axis(axis)})"

    def full(self, axes: Dim, number: str, dtype: torch.dtype) -> str:
        return f"gl.full({self.shape(axes)}, {number}, {triton_type(dtype)}{f', {self.layout(axes)}' if axes else ''})"

    def name(self, variable: Node) -> str:
        return super().name(self.roles.aliases.get(variable, variable))

    def derived_name(self, variable: Node, suffix: str) -> str:
        variable = self.roles.aliases.get(variable, variable)
        return self.names.of((variable, suffix), f"{self.names.of(variable, variable.attr.name)}_{suffix}")

    def shared(self, thing: Node | Axis) -> str:
        """The shared memory for a variable, or for the position along a streamed axis."""
        if isinstance(thing, Node):
            return self.derived_name(thing, "shared")
        return self.of_axis(thing, "shared")

    def of_axis(self, axis: Axis, suffix: Hashable) -> str:
        return self.names.of((axis, suffix), f"{self.names.axis(axis)}_{suffix}")

    def lines(self, let: Let) -> Dim:
        """The axes of what TMA loads, as it lies in shared memory."""
        return self.roles.biases.get(let, layout(let.target))[-2:]

    def share(self, group: str) -> str:
        """Where the slot has a consumer's part of a bias."""
        return f"slot * {self.pipeline.groups} + {group}" if self.pipeline.groups > 1 else "slot"

    def received(self, variable: Node, memory: str, arrangement: str | None = None) -> str:
        text = f"{memory}.load({arrangement or self.layout(layout(variable))})"
        return f"(singly({text}) != 0)" if variable.dtype == BOOL else text

    def send(self, variable: Node, memory: str) -> None:
        text = self.expression(variable, layout(variable))
        self.out.add(f"{memory}.store({text}{'.to(tl.int32)' * (variable.dtype == BOOL)})")

    def body(self, statements: Iterable[Statement]) -> None:
        for statement in in_chains(statements):
            self.statement(statement)

    def statement(self, statement: Statement | Chain) -> None:
        if isinstance(statement, Store):
            self.store(statement)
        elif isinstance(statement, Chain):
            self.chain(statement)
        else:
            assert isinstance(statement, Let)
            self.assign(statement)

    def start(self) -> None:
        self.out.add("part = 0")
        for axis in self.kernel.sizes:
            self.out.add(f"{self.names.axis(axis)} = 0")
        self.out.add("step, turn = 0, 0  # the slots and the tasks so far")

    def next_turn(self) -> None:
        """`step` must stay small, and above 0. It keeps its slot and its phase."""
        self.out.add(f"step, turn = step % {2 * self.pipeline.stages} + {2 * self.pipeline.stages}, turn + 1")

    def each_pass(self) -> contextlib.AbstractContextManager:
        if (axis := self.roles.passes) is None:
            return contextlib.nullcontext()
        return self.out.block(f"for {self.names.axis(axis)} in range({axis.size}):")
