"""Prints the warp that finds the live tiles and loads them."""

from __future__ import annotations

import contextlib
import math

from softfuse.emit.gluon.role import AT_EDGE, EMPTY, END, Role
from softfuse.emit.gluon.tasks import CLAIMED, locate_task, task_count
from softfuse.ir.axes import Axis, Dim
from softfuse.plan.skipping import DEAD, FULL
from softfuse.tile.roles import Level
from softfuse.tile.statements import Let, layout


class Producer(Role):
    def layout(self, axes: Dim) -> str:
        return self.layouts.in_warp(self.blocks[axes[0]])

    @property
    def last_tiles_first(self) -> bool:
        """Under a causal mask those are the nearest, which a bias favours. A running maximum then soon settles."""
        return any(x.factor for x in self.roles.sums)

    def print(self) -> str:
        self.start()
        # The first is claimed too, or a block that finds no free multiprocessor would hold a long task back.
        claimed, tasks = self.arguments.pointer(CLAIMED), task_count(self)
        self.out.add(f"task = claim({claimed}, {tasks}, tl.program_id(0))")
        with self.out.block(f"while task < {tasks}:"):
            locate_task(self)
            self.one_task()
            self.out.add(f"task = claim({claimed}, {tasks}, tl.cast({tasks}, tl.int32))")
            self.next_turn()
        self.out.add("mbarrier.wait(spent, turn & 1 ^ 1)")
        self.out.add("mbarrier.arrive(loaded)")
        self.out.add(f"write(place.index(0), {END})")
        self.out.add("signal(loaded)")
        return str(self.out)

    def one_task(self) -> None:
        roles = self.roles
        if roles.looks_blindly:  # so the first tile is loaded while the consumers are still on the task before
            self.out.add("is_new = (turn > 0).to(tl.int32)")
            with self.out.block("if is_new == 0:"):
                self.announce()
        else:
            self.announce()
        with self.each_pass():
            if self.late:
                self.out.add(f"{self.of_axis(self.columns, 'before')} = -1")
                for axis in roles.outer:
                    self.out.add(f"{self.of_axis(axis, 'before')} = 0")
            self.hear_of_rows()
            self.body(roles.survey)
            self.loops(roles.levels)
            self.end_pass()

    def hear_of_rows(self) -> None:
        roles = self.roles
        if not roles.published:
            return
        number = roles.passes and self.names.axis(roles.passes)
        for variable in roles.published if roles.looks_blindly else ():
            self.out.add(f"{self.name(variable)} = {self.full(layout(variable), '0', variable.dtype)}  # not used")
        with self.out.block(f"if {number} > 0:") if roles.looks_blindly else contextlib.nullcontext():
            self.out.add(f"mbarrier.wait(published, {number if number and not roles.looks_blindly else 'turn & 1'})")
            for variable in roles.published:
                self.out.add(f"{self.name(variable)} = {self.received(variable, self.shared(variable))}")

    def announce(self) -> None:
        self.out.add("mbarrier.wait(spent, turn & 1 ^ 1)")
        self.out.add(f"mbarrier.expect(loaded, {self.bytes(self.roles.resident)})")
        for group, first in enumerate(self.first_rows()):
            for let in self.roles.resident:
                self.copy(let, {self.rows: first}, "loaded", str(group))
        rows, *batch = map(self.names.axis, self.task_axes)
        for at, position in enumerate((f"{rows} // {self.blocks[self.rows]}", *batch)):
            self.out.add(f"write(place.index({at}), {position})")
        self.out.add("signal(loaded)")

    def end_pass(self) -> None:
        """Its slot has the matrices that the last tile's weights still wait for."""
        self.await_slot()
        self.fill([x for x in self.roles.streamed if x.target in self.late])
        self.hand_over(f"tl.where({self.had_a_tile}, {END}, {EMPTY})" if self.late else str(END))

    @property
    def had_a_tile(self) -> str:
        return f"{self.of_axis(self.columns, 'before')} >= 0"

    def first_rows(self) -> list[str]:
        """Of each consumer."""
        rows, block = self.names.axis(self.rows), self.blocks[self.rows]
        return [f"{rows} + {first}" if first else rows for first in range(0, block, block // self.pipeline.groups)]

    def loops(self, levels: list[Level]) -> None:
        if not levels:
            return self.live_tiles() if self.roles.kind else self.every_tile()
        (axis, statements), *inner = levels
        name, size = self.names.axis(axis), self.arguments.size(axis)
        count = name if axis in self.blocks else self.of_axis(axis, "count")
        step, is_reversed = self.blocks.get(axis, 1), self.last_tiles_first and axis in self.blocks
        bounds = f"({size} - 1) & -{step}, -1, -{step}" if is_reversed else f"0, {size}, {step}"
        with self.out.block(f"for {count} in range({bounds}):"):
            if count != name:
                self.out.add(f"{name} = tl.cast({count}, tl.int64)")
            self.body(statements)
            self.loops(inner)

    def every_tile(self) -> None:
        name, size, block = self.names.axis(self.columns), self.arguments.size(self.columns), self.blocks[self.columns]
        with self.out.block(f"for {name} in range(0, {size}, {block}):"):
            self.tile()

    def live_tiles(self) -> None:
        assert self.roles.kind
        kind, (tiles,) = self.name(self.roles.kind), (axes := layout(self.roles.kind))
        none, live = 2 * self.blocks[tiles], f"({kind} != {DEAD}) & {self.inside(tiles, axes)}"
        order = f"({self.blocks[tiles] - 1} - {{}})" if self.last_tiles_first else "{}"
        turn = order.format(self.lanes(tiles, axes))
        self.out.add("# Twice the turn of each live tile, and 1 more if it is partial.")
        self.out.add(f"queue = tl.where({live}, 2 * {turn} + ({kind} != {FULL}).to(tl.int32), {none})")
        self.out.add("first = tl.min(queue, 0)")
        with self.out.block(f"while first < {none}:"):
            start = f"({self.names.axis(tiles)} + {order.format('first // 2')}) * {self.blocks[self.columns]}"
            self.out.add(f"{self.names.axis(self.columns)} = {start}")
            self.tile("first % 2" if self.roles.has_masks else None)
            self.out.add(f"first = tl.min(tl.where(queue > first, queue, {none}), 0)")

    def tile(self, is_masked: str | None = None) -> None:
        roles, columns = self.roles, self.names.axis(self.columns)
        for axis in self.arguments.batch if roles.staged else ():
            self.out.add(f"{self.names.axis(axis)} += step >> 30  # 0, but addresses are then not kept in registers")
        past = (f"({self.names.axis(x)} + {self.blocks[x]} > {self.arguments.size(x)})" for x in roles.edges)
        is_inaccurate = roles.inaccurate and f"tl.max({self.name(roles.inaccurate)}.to(tl.int32), 0) * {AT_EDGE}"
        at_edge = f"tl.where({' | '.join(past)}, {AT_EDGE}, {is_inaccurate or 0})"
        ticket = " + ".join(filter(None, [columns, is_masked, at_edge]))
        # Copies start first, unless the ticket decides on them.
        before, after = (roles.staging, []) if roles.masks and roles.inaccurate else ([], roles.staging)
        self.body(before)
        self.await_slot()
        if roles.masks:
            with self.out.block(f"if ({ticket}) & 3 == 0:  # a full tile"):
                self.fill([x for x in (*roles.streamed, *roles.biases) if x not in roles.masks])
        with self.out.block("else:") if roles.masks else contextlib.nullcontext():
            self.fill([*roles.streamed, *roles.biases])
        self.body(after)
        for variable in roles.staged:
            self.send(variable, f"{self.shared(variable)}.index(slot)")
        for axis in roles.outer:
            self.out.add(f"write({self.shared(axis)}.index(slot), {self.of_axis(axis, 'count')})")
            if self.late:
                self.out.add(f"{self.of_axis(axis, 'before')} = {self.of_axis(axis, 'count')}")
        if self.late:
            self.out.add(f"{self.of_axis(self.columns, 'before')} = {columns}")
        self.hand_over(ticket)

    def await_slot(self) -> None:
        self.out.add(f"slot = step % {self.pipeline.stages}")
        self.await_release("scored" if self.pipeline.releases_keys else "free")

    def await_release(self, barriers: str) -> None:
        self.out.add(f"mbarrier.wait({barriers}.index(slot), step // {self.pipeline.stages} & 1 ^ 1)")

    def fill(self, matrices: list[Let]) -> None:
        if not self.late:
            return self.start_copies(matrices)
        with self.out.block(f"if {self.had_a_tile}:"):
            self.start_copies(matrices)
        with self.out.block("else:"):
            self.start_copies([x for x in matrices if x.target not in self.late])

    def start_copies(self, matrices: list[Let]) -> None:
        """With `releases_keys`, only the keys' room is free yet."""
        if matrices:
            self.out.add(f"mbarrier.expect(ready.index(slot), {self.bytes(matrices)})")
        else:
            self.out.add("mbarrier.arrive(ready.index(slot))")
        keys = [x for x in matrices if x in self.roles.streamed and x.target not in self.late]
        self.copy_to_slot(keys)
        if self.pipeline.releases_keys:
            self.await_release("free")
        self.copy_to_slot([x for x in matrices if x not in keys])

    def copy_to_slot(self, matrices: list[Let]) -> None:
        for let in matrices:
            if let in self.roles.biases:
                for group, first in enumerate(self.first_rows()):
                    self.copy(let, {self.rows: first}, "ready.index(slot)", self.share(str(group)))
            else:
                moving = (*self.roles.outer, self.columns) if let.target in self.late else ()
                self.copy(let, {axis: self.of_axis(axis, "before") for axis in moving}, "ready.index(slot)", "slot")

    def hand_over(self, ticket: str) -> None:
        self.out.add(f"write(tickets.index(slot), {ticket})")
        self.out.add("signal(ready.index(slot))")
        self.out.add("step += 1")
        if self.roles.looks_blindly:
            with self.out.block("if is_new == 1:"):
                self.announce()
                self.out.add("is_new = 0")

    def bytes(self, matrices: list[Let]) -> int:
        return sum(math.prod(self.blocks[y] for y in self.lines(x)) * x.value.attr.dtype.itemsize for x in matrices)

    def copy(self, let: Let, positions: dict[Axis, str], barrier: str, slot: str) -> None:
        name, _, axes = self.signature.descriptor(let)
        at = (
            positions.get(x) or (self.names.axis(x) if x in self.blocks else f"tl.cast({self.names.axis(x)}, tl.int32)")
            for x in axes
        )
        self.out.cite(let.label)
        self.out.add(f"load_tile({name}, [{', '.join(at)}], {barrier}, {self.shared(let.target)}.index({slot}))")
