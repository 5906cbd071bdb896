"""Prints what a consumer does in its registers: where each number lies, and how it gets there and to memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from softfuse.emit.arguments import view_of
from softfuse.emit.gluon.layouts import Tile
from softfuse.emit.gluon.role import Role
from softfuse.emit.triton.spelling import spell, triton_type
from softfuse.ir.axes import Axis, Dim
from softfuse.ir.nodes import FLOAT, Node, make
from softfuse.ir.ops import COMPARISONS
from softfuse.plan.biases import is_by_offset
from softfuse.tile.integers import INT32
from softfuse.tile.lane_sums import LANES
from softfuse.tile.statements import Let, Store, layout


class Registers(Role):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        roles = self.roles
        self.blocks[self.rows] //= self.pipeline.groups
        self.blocks[LANES] = LANES.hint
        self.whole.add(LANES)
        self.scores: Dim = (self.rows, self.columns)
        self.whole_tile = self.tile(self.scores)
        widened = (x for x in roles.biases if x.target.dtype == FLOAT)
        self.unpacked = {x.target for x in widened if x.value.attr.dtype == torch.bfloat16}
        kept = (x for x in (*roles.resident, *roles.biases) if x.target not in self.unpacked)
        self.stored_as.update({x.target: x.value.attr.dtype for x in kept})
        self.for_memory: dict[Dim, str] = {}  # while a store is printed, the layout of its value
        self.column_sums: set[Node] = set()  # which have a layout of their own
        self.resident, self.biases = {x.target for x in roles.resident}, {x.target: x for x in roles.biases}
        self.is_finishing = False  # whether what follows a task's tiles is being printed
        self.sliced: set[Node] = set()  # while a slice is printed, the variables that it has for itself

    @property
    def is_in_slice(self) -> bool:
        return self.blocks[self.columns] < self.whole_tile.width

    @contextlib.contextmanager
    def each_slice(self, own: Iterable[Node]) -> Iterator[None]:
        """Within it, the tile is only as wide as a slice."""
        first, count = self.names.axis(self.columns), self.pipeline.slices
        self.sliced = {self.roles.aliases.get(x, x) for x in own if self.columns in x.axes}
        self.blocks[self.columns] //= count
        with self.out.block(f"for SLICE in gl.static_range({count}):"):
            yield
            self.out.add(f"{first} += {self.blocks[self.columns]}")
        self.blocks[self.columns] *= count
        self.out.add(f"{first} -= {self.blocks[self.columns]}")

    def finish(self) -> None:
        self.out.add("nought = (turn >> 30) * 16  # added to a stride, so that it is not widened earlier")
        self.is_finishing = True
        self.body(self.roles.after)
        self.is_finishing = False

    def tile(self, axes: Dim) -> Tile:
        return Tile(self.blocks[axes[0]], self.blocks[axes[1]], self.pipeline.warps)

    def layout(self, axes: Dim) -> str:
        if axes in self.for_memory:
            return self.for_memory[axes]
        if axes == (self.rows, LANES):
            return self.layouts.by_lane(self.whole_tile)
        if len(axes) == 2:
            return self.layouts.result(self.tile(axes))
        if axes == (self.rows,):  # such a vector outlives a slice
            return self.layouts.along(self.layouts.result(self.whole_tile), 0)
        return self.layout_along(axes[0], self.scores if axes[0].long else (self.rows, axes[0]))

    def positions(self, axis: Axis, axes: Dim) -> str:
        if axis is not self.columns or self.for_memory:
            return super().positions(axis, axes)
        return f"across({self.names.axis(axis)}, {self.lanes(axis, axes)}, 1)"

    def inside(self, axis: Axis, axes: Dim) -> str:
        if axis is not self.columns or self.for_memory:
            return super().inside(axis, axes)
        column, size = self.from_own_column(self.lanes(axis, axes), self.arguments.size(axis))
        return f"({column} < {size})"

    def expression(self, node: Node, axes: Dim) -> str:
        if node.op not in COMPARISONS or self.scalars or self.for_memory:
            return super().expression(node, axes)
        position, bounds = make("index", (), INT32, self.columns), [x for x in node.args if self.columns not in x.axes]
        if position not in node.args or not bounds:
            return super().expression(node, axes)
        lanes = self.spread(self.lanes(self.columns, axes), self.columns, axes)
        column, bound = self.from_own_column(lanes, self.expression(bounds[0], axes))
        return spell(node, [column if x is position else bound for x in node.args])

    def from_own_column(self, lanes: str, bound: str) -> tuple[str, str]:
        """The columns and a bound on them, both counted from a thread's first."""
        return f"({lanes} & ~6)", f"beyond_own({bound}, {self.names.axis(self.columns)}, {lanes})"

    def vector(self, text: str, axis: Axis, axes: Dim) -> str:
        wanted = self.layout_along(axis, axes)
        return text if wanted == self.layout((axis,)) else f"gl.convert_layout({text}, {wanted})"

    def let(self, let: Let) -> str:
        if let.value.over and LANES in let.target.axes:
            return f"sum_by_lane({self.terms(let.value, self.scores)}, {self.layout(layout(let.target))})"
        return self.column_sum(let, f"({self.pairs(let)},)") if self.sums_columns(let) else super().let(let)

    def sums_columns(self, let: Let) -> bool:
        return (let.value.op, let.value.over, layout(let.target)) == ("sum", {self.rows}, (self.columns,))

    def pairs(self, let: Let) -> str:
        return f"in_pairs({self.terms(let.value, self.scores)})"

    def column_sum(self, let: Let, pairs_by_slice: str) -> str:
        self.column_sums.add(let.target)
        return f"gl.sum(side_by_side({pairs_by_slice}, {self.layouts.for_column_sums(self.whole_tile)}), 0)"

    def reduction(self, value: Node, kept: Dim) -> str:
        text = super().reduction(value, kept)
        has_other_layout = kept and (self.is_in_slice or not all(axis.long for axis in value.over))
        return f"gl.convert_layout({text}, {self.layout(kept)})" if has_other_layout else text

    def name(self, variable: Node) -> str:
        """What lies in shared memory is read where it is used, so that it takes registers only then."""
        variable = self.roles.aliases.get(variable, variable)
        is_cut, width = self.is_in_slice and self.columns in variable.axes, self.blocks[self.columns]
        if variable in self.resident:
            return self.received(variable, f"{self.shared(variable)}.index(GROUP)")
        if variable in self.roles.staged:
            part = f".slice(SLICE * {width}, {width})" * is_cut
            return self.received(variable, f"{self.shared(variable)}.index(slot){part}")
        if is_cut and variable in self.sliced:
            return self.derived_name(variable, "slice")
        text = self.bias(variable) if variable in self.biases else super().name(variable)
        return f"slice_of({text}, SLICE, {self.pipeline.slices}, {self.layout(self.scores)})" if is_cut else text

    def bias(self, variable: Node) -> str:
        turn = ".permute((1, 0))" * (self.lines(self.biases[variable]) != layout(variable))
        memory = f"{self.shared(variable)}.index({self.share('GROUP')}){turn}"
        text = self.received(variable, memory, self.layouts.result(self.whole_tile))
        return f"unpacked({text})" if variable in self.unpacked else text

    def masked(self, tile: Node, summed: Dim) -> str:
        text, mask = self.filled(tile, self.scores), self.mask(summed, self.scores)
        return f"tl.where({mask}, {text}, 0.0)" if mask else text

    def corner_terms(self, place: Node, axes: Dim) -> list[str]:
        """Strides that were widened ahead of the loop over tasks would be kept in registers, and spill."""
        if not self.is_finishing:
            return super().corner_terms(place, axes)
        steps = (
            f"tl.cast({self.names.axis(x)}, tl.int64) * ({self.arguments.stride(place, x)} + nought)"
            for x in (*self.arguments.outer_axes(place), *axes)
        )
        return [*self.arguments.offset(place), *steps]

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
            self.for_memory[axes] = self.layouts.along(self.layouts.for_column_sums(self.whole_tile), 1)
        elif len(axes) == 2 and width in (2, 4) and not self.adds_in_runs(store):
            self.for_memory[axes] = self.layouts.for_memory(self.tile(axes))
            value = f"gl.convert_layout({value}.to({triton_type(store.place.attr.dtype)}), {self.for_memory[axes]})"
        self.write(store, value)
        self.for_memory.clear()
