"""Prints the warpgroups that multiply the tiles and work on the scores."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from softfuse.emit.arguments import view_of
from softfuse.emit.gluon.layouts import Tile
from softfuse.emit.gluon.role import END, MASKED, Role
from softfuse.emit.triton.spelling import triton_type
from softfuse.ir.axes import Axis, Dim
from softfuse.ir.nodes import FLOAT, Node, const
from softfuse.ir.transform import substitute
from softfuse.plan.biases import is_by_offset
from softfuse.tile.chains import in_chains
from softfuse.tile.roles import Work
from softfuse.tile.statements import Let, Product, Store, layout


class Sums(NamedTuple):
    """Products that take the same weights, such as the pieces of one."""

    weights: str
    products: list[Product]

    @property
    def first(self) -> Node:
        """The variable after which what they share is named."""
        return self.products[0].target


def _products(groups: Iterable[Sums]) -> list[Product]:
    return [product for sums in groups for product in sums.products]


class Consumer(Role):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        roles = self.roles
        self.blocks[self.rows] //= self.pipeline.groups
        self.scores: Dim = (self.rows, self.columns)
        self.stored_as.update({x.target: x.value.attr.dtype for x in (*roles.resident, *roles.biases)})
        self.for_memory: dict[Dim, str] = {}  # while a store is printed, the layout of its value
        self.column_sums: set[Node] = set()  # which have a layout of their own
        self.resident, self.biases = {x.target for x in roles.resident}, {x.target: x for x in roles.biases}
        # Sums that multiply the same weights in both kinds of tile are given them once.
        bodies = ([x.left for x in work.rest if isinstance(x, Product)] for work in (roles.partial, roles.full))
        lefts = list(zip(*bodies, strict=True))
        self.weights = [self.derived_name(roles.sums[lefts.index(pair)].target, "weights") for pair in lefts]
        self.accumulations, self.additions = (self.sums_over(axis) for axis in (self.columns, self.rows))

    def sums_over(self, depth: Axis) -> list[Sums]:
        found: dict[str, list[Product]] = {}
        for product, weights in zip(self.roles.sums, self.weights, strict=True):
            if product.depth is depth:
                found.setdefault(weights, []).append(product)
        return [Sums(*pair) for pair in found.items()]

    # ---- layouts --------------------------------------------------------------------------------

    def tile(self, axes: Dim) -> Tile:
        return Tile(self.blocks[axes[0]], self.blocks[axes[1]], self.pipeline.warps)

    def layout(self, axes: Dim) -> str:
        if axes in self.for_memory:
            return self.for_memory[axes]
        if len(axes) == 2:
            return self.layouts.result(self.tile(axes))
        return self.layout_along(axes[0], self.scores if axes[0].long else (self.rows, axes[0]))

    def positions(self, axis: Axis, axes: Dim) -> str:
        if axis is not self.columns or self.for_memory:
            return super().positions(axis, axes)
        return f"across({self.names.axis(axis)}, {self.lanes(axis, axes)}, 1)"

    def inside(self, axis: Axis, axes: Dim) -> str:
        if axis is not self.columns or self.for_memory:
            return super().inside(axis, axes)
        return f"({self.positions(axis, axes)} < {self.arguments.size(axis)})"

    def vector(self, text: str, axis: Axis, axes: Dim) -> str:
        wanted = self.layout_along(axis, axes)
        return text if wanted == self.layout((axis,)) else f"gl.convert_layout({text}, {wanted})"

    def let(self, let: Let) -> str:
        if (let.value.op, let.value.over, layout(let.target)) != ("sum", {self.rows}, (self.columns,)):
            return super().let(let)
        self.column_sums.add(let.target)
        terms = self.terms(let.value, self.scores)
        return f"sum_down({terms}, {self.layouts.for_column_sums(self.tile(self.scores))})"

    def reduction(self, value: Node, kept: Dim) -> str:
        text = super().reduction(value, kept)
        is_of_features = kept and not all(axis.long for axis in value.over)
        return f"gl.convert_layout({text}, {self.layout(kept)})" if is_of_features else text

    def name(self, variable: Node) -> str:
        """What lies in shared memory is read where it is used, so that it takes registers only then."""
        variable = self.roles.aliases.get(variable, variable)
        if variable in self.resident:
            return self.received(variable, f"{self.shared(variable)}.index(GROUP)")
        if variable in self.roles.staged:
            return self.received(variable, f"{self.shared(variable)}.index(slot)")
        if variable in self.biases:
            turn = ".permute((1, 0))" * (self.lines(self.biases[variable]) != layout(variable))
            return self.received(variable, f"{self.shared(variable)}.index({self.share('GROUP')}){turn}")
        return super().name(variable)

    def joined(self, offsets: list[str]) -> str:
        """Added to the pointer one by one, so that those along a line become constants of the instructions."""
        return " + ".join(offsets)

    def load(self, place: Node, axes: Dim) -> str:
        if not is_by_offset(place):
            return super().load(place, axes)
        (down, across), rest = (self.spread(self.lanes(x, axes), x, axes) for x in axes), "None, None"
        if self.mask(axes, axes):
            rest = self.remaining(axes)
            down += " + (own - GROUP) * 16"  # or every offset would be kept, and spill
        return f"load_by_offset({self.diagonals(place)}, {rest}, {down}, {across})"

    def diagonals(self, place: Node) -> str:
        """The address of the tile's main diagonal, and the stride to the one below."""
        # Triton makes a constant of a stride of 1, but not of -1.
        rising = self.rows if any(x.steps.get(self.rows) == 1 for x in view_of(place).forms.values()) else self.columns
        self.signature.aligned.add(stride := self.arguments.stride(place, rising))
        return f"{self.corner(place, self.scores)}, {'-' * (rising is self.columns)}{stride}"

    def store(self, store: Store) -> None:
        axes, width = layout(store.value), store.place.attr.dtype.itemsize
        if store.add and is_by_offset(store.place):
            given = self.diagonals(store.place), self.remaining(axes), self.masked(store.value, axes), "own - GROUP"
            return self.out.add(f"add_by_offset({', '.join(given)})")
        value = self.expression(store.value, axes)
        if store.value in self.column_sums:
            self.for_memory[axes] = self.layouts.along(self.layouts.for_column_sums(self.tile(self.scores)), 1)
        elif len(axes) == 2 and width in (2, 4):
            self.for_memory[axes] = self.layouts.for_memory(self.tile(axes))
            value = f"gl.convert_layout({value}.to({triton_type(store.place.attr.dtype)}), {self.for_memory[axes]})"
        self.write(store, value)
        self.for_memory.clear()

    # ---- the loop -------------------------------------------------------------------------------

    def print(self) -> str:
        roles = self.roles
        self.out.add(f"{self.names.axis(self.rows)} += GROUP * {self.blocks[self.rows]}")
        self.start()
        self.out.add("mbarrier.wait(loaded, 0)")
        self.body(roles.before)
        for sums in self.accumulations if self.late else ():
            zeros = f"gl.zeros({self.shape(self.scores)}, {triton_type(self.half)}, {self.operand_layout(sums)})"
            self.out.add(f"{self.operand(sums)} = {zeros}")
        with self.each_pass():
            self.one_pass()
        if self.late:
            self.out.add(f"slot = step % {self.pipeline.stages}")
            self.accumulate(self.accumulations)
            self.finish_sums(self.accumulations)
        self.body(roles.after)
        return str(self.out)

    def one_pass(self) -> None:
        roles = self.roles
        if roles.passes:
            with self.out.block(f"if {self.names.axis(roles.passes)} > 0:"):
                self.out.add(f"signal(free.index(step % {self.pipeline.stages}))")
                self.out.add("step += 1")
        height = self.blocks[self.rows]
        for variable in roles.published:
            self.send(variable, f"{self.shared(variable)}.slice(GROUP * {height}, {height})")
        if roles.published:
            self.out.add("signal(published)")
        self.take_ticket()
        with self.out.block(f"while ticket != {END}:"):
            self.one_tile()

    def take_ticket(self) -> None:
        self.out.add(f"ticket = take(ready, tickets, step, {self.pipeline.stages})")

    def next_ticket(self) -> None:
        self.out.add("step += 1")
        self.take_ticket()

    def one_tile(self) -> None:
        roles = self.roles
        self.out.add("# `own` is always GROUP. Were that known, addresses would be kept in registers, and spill.")
        self.out.add(f"slot, own = step % {self.pipeline.stages}, GROUP + (step >> 30)")
        for product in roles.scores:
            a, b = sorted((product.left, product.right), key=lambda side: self.rows not in side.axes)
            self.multiply(product, self.matrix(a), f"{self.matrix(b)}.permute((1, 0))")
        if self.late:
            self.accumulate(self.accumulations)
        self.out.add(f"{self.names.axis(self.columns)} = ticket & -{self.blocks[self.columns]}")
        self.out.add(f"{self.names.axis(self.rows)} += own - GROUP  # nor are the masks of the rows kept")
        for axis in roles.outer:
            self.out.add(f"{self.names.axis(axis)} = read({self.shared(axis)}.index(slot)).to(tl.int64)")
        whole = set(roles.edges)
        with self.out.block("if ticket & 3 == 0:  # a full tile"):
            self.elementwise(roles.full, whole)
        if roles.has_masks:
            with self.out.block(f"elif ticket & 3 == {MASKED}:  # under a mask"):
                self.elementwise(roles.partial, whole)
        with self.out.block("else:  # at an edge"):
            self.elementwise(roles.partial, set())
        if self.late:
            self.finish_sums(self.accumulations)
            self.out.add("signal(free.index(slot))")
            self.prepare_to_accumulate()
            self.next_ticket()
        else:
            self.prepare_to_accumulate()
            running = self.sums_at_once()
            self.next_ticket()  # during the last product
            self.finish_sums(running)
            self.out.add("signal(free.index(slot))")

    def elementwise(self, work: Work, whole: set[Axis]) -> None:
        outside, self.whole = self.whole, self.whole | whole
        scores, weights, given = [x.target for x in self.roles.scores], iter(self.weights), set()
        behind = len(_products(self.accumulations)) * bool(self.late)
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
        for statement in in_chains(work.rest):
            if not isinstance(statement, Product):
                self.statement(statement)
                continue
            if (keep := statement.keep) is not None and keep.op == "var":
                self.out.add(f"{self.derived_name(statement.target, 'factor')} = {self.expression(keep, layout(keep))}")
            if (name := next(weights)) not in given:
                given.add(name)
                # Rounded here, they free registers early. Late ones must wait for those of the tile before.
                rounding = "" if self.late else f".to({triton_type(self.half)})"
                summed = self.scores if self.additions else (self.columns,)
                self.out.add(f"{name} = {self.masked(statement.left, summed)}{rounding}")
        unread = self.roles.masks if work is self.roles.full else []
        if len(self.biases) > len(unread) and not self.additions:  # those have a fence already
            self.out.add("fence_async_shared()  # between reading a bias and the copy that replaces it")
        self.whole = outside

    def finish_scores(self, scores: list[Node], behind: int) -> None:
        self.wait(behind, {self.name(x): self.pending(x) for x in scores})

    def masked(self, tile: Node, summed: Dim) -> str:
        text, mask = self.filled(tile, self.scores), self.mask(summed, self.scores)
        return f"tl.where({mask}, {text}, 0.0)" if mask else text

    # ---- products -------------------------------------------------------------------------------

    def pending(self, target: Node) -> str:
        return self.derived_name(target, "pending")

    def operand(self, sums: Sums) -> str:
        return self.derived_name(sums.first, "operand")

    def operand_layout(self, sums: Sums) -> str:
        return self.layouts.operand(self.layout(layout(sums.first)))

    def matrix(self, variable: Node) -> str:
        return f"{self.shared(variable)}.index({'own' if variable in self.resident else 'slot'})"

    def multiply(self, product: Product, a: str, b: str) -> None:
        target = product.target
        start = f"{self.full(layout(target), '0.0', FLOAT)}, use_acc=False"
        if product.keep:  # a piece of the scores goes on from the one before, which is still running
            start = self.pending(target) if target.is_large else self.name(target)
        self.out.cite(product.label)
        self.out.add(f"{self.pending(target)} = warpgroup_mma({a}, {b}, {start}, is_async=True)")

    def wait(self, behind: int, results: dict[str, str]) -> None:
        """For all products but the last `behind`."""
        if results:
            self.out.add(f"{', '.join(results)} = warpgroup_mma_wait({behind}, deps=[{', '.join(results.values())}])")

    def prepare_to_accumulate(self) -> None:
        for sums in self.accumulations:
            rounded = f"{sums.weights}.to({triton_type(self.half)})" if self.late else sums.weights
            self.out.add(f"{self.operand(sums)} = gl.convert_layout({rounded}, {self.operand_layout(sums)})")
        for product in _products(self.accumulations):
            if product.keep is not None and product.keep.op == "var":
                factor, axes = self.derived_name(product.target, "factor"), layout(product.target)
                for axis in layout(product.keep):
                    factor = self.spread(self.vector(factor, axis, axes), axis, axes)
                self.out.add(f"{self.name(product.target)} *= {factor}")

    def accumulate(self, groups: list[Sums]) -> None:
        for sums in groups:
            for product in sums.products:
                self.multiply(product, self.operand(sums), self.matrix(product.right))

    def finish_sums(self, groups: list[Sums], behind: int = 0) -> None:
        """A wait must name the operands too, or their registers would be given away while they are read."""
        results = {self.name(x.target): self.pending(x.target) for x in _products(groups)}
        self.wait(behind, results | {self.operand(x): self.operand(x) for x in groups if x in self.accumulations})

    def sums_at_once(self) -> list[Sums]:
        """One accumulation hides the trip of the weights through shared memory. The last, which is left running, hides
        the atomics.
        """
        cut = -1 if self.additions else 0
        first, last = self.accumulations[:cut], self.accumulations[cut:]
        self.accumulate(first)
        for sums in self.additions:
            self.out.add(f"{self.shared(sums.first)}.index(own).store({sums.weights})")
            self.out.add("fence_async_shared()")
            self.out.add("barrier()")
            for product in sums.products:
                turned = f"{self.shared(sums.first)}.index(own).permute((1, 0))"
                self.multiply(product, turned, self.matrix(product.right))
        self.accumulate(last)
        self.finish_sums([*first, *self.additions], len(_products(last)))
        for store in self.roles.additions.values():
            self.add_fragments(store)
        return last

    def add_fragments(self, store: Store) -> None:
        """To a buffer that `plan/fragments.py` has laid out."""
        place, (lines, features), arguments = store.place, layout(store.value), self.arguments
        _, down = arguments.dimension(place.attr, len(place.args) - 2)
        piece = substitute(place.args[-1], {lines: const(0), features: const(0)}).number
        corner = [*arguments.start(place), f"({self.names.axis(lines)} >> 4).to(tl.int64) * {down}", str(piece)]
        self.note_alignment(place)
        self.signature.aligned.add(down)
        found_anew = f"{down} + (own - GROUP) * 16"  # or a thread's address would be kept, and spill
        given = " + ".join(corner), found_anew, self.name(store.value), arguments.size(features)
        self.out.add(f"add_fragments({', '.join(given)})")
