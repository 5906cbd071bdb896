"""Prints the loops of the warpgroups that multiply the tiles and work on the scores, and the order of their steps."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from softfuse.emit.gluon.products import Products, Sums, instruction_count
from softfuse.emit.gluon.role import AT_EDGE, END, MASKED
from softfuse.emit.triton.spelling import triton_type
from softfuse.ir.axes import Axis
from softfuse.ir.nodes import Node
from softfuse.tile.chains import in_chains
from softfuse.tile.roles import Work
from softfuse.tile.statements import Let, Product, Statement, downstream, reads, writes


class Consumer(Products):
    def print(self) -> str:
        self.start()
        self.take_task()
        with self.out.block(f"while {self.names.axis(self.rows)} != {END}:"):
            self.one_task()
            self.next_turn()
            self.take_task()
        return str(self.out)

    def take_task(self) -> None:
        self.out.add("mbarrier.wait(loaded, turn & 1)")
        self.out.add(f"{self.names.axis(self.rows)} = read(place.index(0))")

    def read_place(self) -> None:
        rows, *batch = map(self.names.axis, self.task_axes)
        self.out.add(f"{rows} = (read(place.index(0)) * {self.pipeline.groups} + GROUP) * {self.blocks[self.rows]}")
        for at, name in enumerate(batch, 1):
            self.out.add(f"{name} = read(place.index({at})).to(tl.int64)")

    def one_task(self) -> None:
        roles = self.roles
        self.read_place()
        self.body(roles.before)
        if not roles.looks_blindly:
            self.publish()
        with self.each_pass():
            self.take_ticket()
            if self.late:
                self.first_tile()
            with self.out.block("while ticket >= 0:"):
                self.one_tile()
            if roles.passes:
                with self.out.block(f"if {self.names.axis(roles.passes)} == 0:"):
                    self.publish()
                self.end_pass()
        self.out.add("# Read again, so that it takes no registers in between.")
        self.read_place()
        self.release_task()
        if not roles.passes:
            self.end_pass()
        self.finish()

    def first_tile(self) -> None:
        """It has no weights of a tile before to multiply. With a branch for that, ptxas would serialise the loop."""
        for sums in self.accumulations:
            zeros = f"gl.zeros({self.shape(self.scores)}, {triton_type(self.half)}, {self.operand_layout(sums)})"
            for limb in sums.limbs:
                self.out.add(f"{self.operand(sums, limb)} = {zeros}  # not used")
        with self.out.block("if ticket >= 0:  # the first tile"):
            self.one_tile(is_first=True)

    def publish(self) -> None:
        height = self.blocks[self.rows]
        for variable in self.roles.published:
            self.send(variable, f"{self.shared(variable)}.slice(GROUP * {height}, {height})")
        if self.roles.published:
            self.out.add("signal(published)")

    def end_pass(self) -> None:
        self.out.add(f"slot = step % {self.pipeline.stages}")
        self.release_keys()
        if self.late:
            with self.out.block(f"if ticket == {END}:  # there was a tile"):
                self.accumulate(self.accumulations)
                self.finish_sums(self.accumulations)
        self.release()
        self.out.add("step += 1")

    def release_task(self) -> None:
        """Its place, and the matrices that stay for all its tiles."""
        if not self.resident.isdisjoint(self.roles.in_registers):
            self.out.add("fence_async_shared()  # between reading a matrix and the copy that replaces it")
        self.out.add("signal(spent)")

    def release(self) -> None:
        """Each step gives one slot back: its own, or that of the step before."""
        if self.pipeline.releases_late:
            self.out.add(f"signal(free.index((step + {self.pipeline.stages - 1}) % {self.pipeline.stages}), step > 0)")
        else:
            self.out.add("signal(free.index(slot))")

    def release_keys(self) -> None:
        if self.pipeline.releases_keys:
            self.out.add("signal(scored.index(slot))")

    def take_ticket(self) -> None:
        self.out.add(f"ticket = take(ready, tickets, step, {self.pipeline.stages})")

    def next_ticket(self) -> None:
        self.out.add("step += 1")
        self.take_ticket()

    def one_tile(self, is_first: bool = False) -> None:
        overdue = self.accumulations if self.late and not is_first else []  # the products of the tile before
        roles, behind = self.roles, instruction_count(overdue)
        self.out.add("# `own` is always GROUP. Were that known, addresses would be kept in registers, and spill.")
        count = "turn" if is_first else "step"  # as a task begins, the compiler knows that `step` is small
        self.out.add(f"slot, own = step % {self.pipeline.stages}, GROUP + ({count} >> 30)")
        for product in roles.scores:
            a, b = sorted((product.left, product.right), key=lambda side: self.rows not in side.axes)
            self.multiply(product, self.matrix(a), f"{self.matrix(b)}.permute((1, 0))")
        self.accumulate(overdue)
        self.out.add(f"{self.names.axis(self.columns)} = ticket & -{self.blocks[self.columns]}")
        self.out.add(f"{self.names.axis(self.rows)} += own - GROUP  # nor are the masks of the rows kept")
        for axis in roles.outer:
            self.out.add(f"{self.names.axis(axis)} = read({self.shared(axis)}.index(slot)).to(tl.int64)")
        whole = set(roles.edges)
        with self.out.block("if ticket & 3 == 0:  # a full tile"):
            self.elementwise(roles.works.full, whole, 0, behind)
        if roles.has_masks:  # tested on another value than the first, or ptxas may make a table of jumps
            with self.out.block(f"elif ticket & {AT_EDGE} == 0:  # under a mask"):
                self.elementwise(roles.works.masked, whole, MASKED, behind)
        with self.out.block("else:  # at an edge"):
            self.elementwise(roles.works.at_edge, set(), AT_EDGE, behind)
        if self.late:
            self.finish_sums(overdue)
            self.release()
            self.prepare_to_accumulate()
            self.next_ticket()
        else:
            self.prepare_to_accumulate()
            running = self.sums_at_once()
            self.next_ticket()  # during the last product
            self.finish_sums(running)
            if not self.pipeline.releases_late:
                self.release()

    def elementwise(self, work: Work, whole: set[Axis], kind: int, behind: int) -> None:
        outside, self.whole = self.whole, self.whole | whole
        scores = [x.target for x in self.roles.scores]
        if self.pipeline.slices > 1:
            self.out.add(f"untraced(gl.full([], {kind}, tl.float32))  # or work that the branches share would go first")
        self.body(work.loads)
        if work.carried:
            first = scores[0]
            scores = [x for x in scores if x is not first]
            self.finish_scores([first], behind + len(scores))
            self.out.add(f"{self.name(work.carried)} = {self.name(first)}")
            with self.out.block("if own == GROUP:  # a branch keeps this work above the next wait"):
                self.body(work.early)
            anew = f"{self.names.axis(self.columns)} += (own - GROUP) * {self.blocks[self.columns]}"
            self.out.add(f"{anew}  # so that positions are found anew, not kept")
        self.finish_scores(scores, behind)
        self.release_keys()
        if self.pipeline.slices > 1:
            self.in_slices(work.rest)
        else:
            for name, text in self.work_on(work.rest):
                self.out.add(f"{name} = {text}")
        unread = self.roles.masks if kind == 0 else []
        if len(self.biases) > len(unread) and not self.additions:  # those have a fence already
            self.out.add("fence_async_shared()  # between reading a bias and the copy that replaces it")
        self.whole = outside

    def work_on(self, body: list[Statement]) -> Iterator[tuple[str, str]]:
        """Prints the statements, but for the tiles that a product or a slice passes on. It yields those by name."""
        weights, given = iter(self.weights), set()
        selected = {x.target for x in body if isinstance(x, Let) and x.value.op == "where"}
        for statement in in_chains(body):
            if self.is_in_slice and isinstance(statement, Let) and self.sums_columns(statement):
                yield self.derived_name(statement.target, "pairs"), self.pairs(statement)
            elif not isinstance(statement, Product):
                self.statement(statement)
            else:
                if factor := statement.factor:
                    self.out.add(f"{self.derived_name(statement.target, 'factor')} = {self.name(factor)}")
                if (name := next(weights)) not in given:
                    given.add(name)
                    is_selected = statement.left in selected
                    for limb in range(1 if self.late else statement.limbs):
                        yield self.name_of_limb(name, limb), self.weights_of(statement, limb, is_selected)

    def in_slices(self, body: list[Statement]) -> None:
        """Each slice is finished before the next begins. Columns are summed once for all, since that takes barriers."""
        sums = [x for x in body if isinstance(x, Let) and self.sums_columns(x)]
        summed = downstream(body, {x.target for x in sums})
        last = [x for x in body if not summed.isdisjoint(reads(x))]
        limbs = ((name, limb) for name, x in zip(self.weights, self.roles.sums, strict=True) for limb in range(x.limbs))
        weights = [self.name_of_limb(name, limb) for name, limb in dict.fromkeys(limbs) if not (limb and self.late)]
        pairs = {self.derived_name(x.target, "pairs"): x for x in sums}
        for name in (*weights, *pairs):
            self.out.add(f"{name} = ()")
        with self.each_slice(x for statement in body for x in writes(statement)):
            for name, text in self.work_on([x for x in body if x not in last]):
                self.out.add(f"{name} += ({text},)")
        for name in weights:
            self.out.add(f"{name} = side_by_side({name}, {self.layout(self.scores)})")
        for name, let in pairs.items():
            self.out.add(f"{self.name(let.target)} = {self.column_sum(let, name)}")
        self.body(last)

    def finish_scores(self, scores: list[Node], behind: int) -> None:
        self.wait(behind, {self.name(x): self.pending(x) for x in scores})

    def sums_at_once(self) -> list[Sums]:
        """One accumulation hides the trip of the weights through shared memory. The last, which is left running, hides
        the atomics.
        """
        cut = -1 if self.additions else 0
        first, last = self.accumulations[:cut], self.accumulations[cut:]
        self.accumulate(first)
        if self.pipeline.releases_late:  # whose barrier also ends the reading of the last tile's weights
            self.release()
        for sums in self.additions:
            places = [f"{self.shared(sums.first)}.index(own{' + 1' * limb})" for limb in sums.limbs]
            for limb, place in enumerate(places):
                self.out.add(f"{place}.store({self.name_of_limb(sums.weights, limb)})")
            self.out.add("fence_async_shared()")
            self.out.add("barrier()")
            for product, limb in itertools.product(sums.products, sums.limbs):
                self.multiply(product, f"{places[limb]}.permute((1, 0))", self.matrix(product.right), limb)
        self.accumulate(last)
        self.finish_sums([*first, *self.additions], instruction_count(last))
        for store in self.roles.additions.values():
            self.add_fragments(store)
        return last
