"""The sweep: one pass over the tiles of a large value, and one kernel."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from softfuse.algebra.factors import MatrixProduct, as_matrix_product
from softfuse.algebra.online import Recurrence
from softfuse.ir.affine import affine
from softfuse.ir.axes import Axis, Dim, Size
from softfuse.ir.nodes import INT, Buffer, Node, const, index, make
from softfuse.ir.program import Output, Program
from softfuse.ir.transform import walk

# A running sum restarts in each block of this length, so tiles must have that length too.
SCAN_BLOCK = 64
FEW_ROWS = 8
_SHORTEST_TILE = 16
BY_ROWS = ("rowwise", "ranking")
BY_PYTORCH = (*BY_ROWS, "foreign")


@dataclass(frozen=True, eq=False)
class Sweep:
    """`batch` and blocks of `rows` are on the grid. `streamed`, which ends with `columns`, is looped over.

    Any other axis is resident. The outputs differ in who writes them:

    owned     by the one block that has their rows, when its loop ends
    written   tile by tile, being large
    shared    by many blocks, which add to zeros; the first axis is `part`, and blocks that run together
              use different parts or add atomically
    crossing  the states of `down`, a recurrence over rows; each part keeps its own, and every tile advances them

    With `split`, a batch axis, each position of that takes a share of the tiles. A sweep that `merges` has no tiles.
    Nor has one with `lanes`, which are the features of its outputs. If that has `pools`, it reduces each block of
    these long axes by itself, and the axes that they map to number the results.
    """

    batch: Dim
    rows: Axis
    streamed: Dim
    part: Axis
    recurrence: Recurrence
    owned: tuple[Output, ...]
    written: tuple[Output, ...]
    shared: tuple[Output, ...]
    crossing: tuple[Output, ...] = ()
    down: Recurrence | None = None
    split: Axis | None = None
    merges: Sweep | None = None
    lanes: Dim | None = None
    pools: Mapping[Axis, Axis] = field(default_factory=dict)
    keeps_ties: bool = False  # its scores must have the bits that those of the region's other sweeps have
    plain_weights: bool = False  # its exponentials may take shortcuts

    @property
    def columns(self) -> Axis:
        return self.streamed[-1]

    @property
    def by_parts(self) -> tuple[Output, ...]:
        return self.shared + self.crossing

    @property
    def has_tiles(self) -> bool:
        return self.merges is None and self.lanes is None

    @property
    def has_few_rows(self) -> bool:
        """As in decoding. Every other operand is then read only once."""
        return are_few(self.rows) and not self.has_numbered_blocks

    @property
    def longest_tile(self) -> int:
        """That is of use. Scores that the user views as a grid have only one line of it in a tile."""
        is_line = len(self.streamed) > 1 and isinstance(self.columns.size, int)
        return max(_SHORTEST_TILE, 1 << (self.columns.size - 1).bit_length()) if is_line else sys.maxsize

    @property
    def has_numbered_blocks(self) -> bool:
        """Running sums and bands depend on where their blocks begin."""
        return bool(self.block_numbers) or any(x.across for x in self.products)

    @property
    def loops_within_tiles(self) -> bool:
        """As where scores are summed over the batch."""
        around = {*self.batch, *self.streamed, self.rows}
        scores = (x for x in self.products if x.depth not in (self.rows, self.columns))
        return any(not x.left.axes | x.right.axes <= {*around, x.depth} for x in scores)

    @cached_property
    def owned_batch(self) -> Dim:
        """The batch axes along which no two blocks add to the same element."""
        return tuple(axis for axis in self.batch if all(axis in output.axes for output in self.by_parts))

    @cached_property
    def program(self) -> Program:
        return Program((*self.owned, *self.written, *self.by_parts))

    @cached_property
    def outputs(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(output.buffer for output in self.program.outputs))

    @cached_property
    def inputs(self) -> tuple[Buffer, ...]:
        loads = dict.fromkeys(node.attr for node in self.nodes if node.op == "load")
        return tuple(buffer for buffer in loads if buffer not in self.outputs)

    @cached_property
    def updated(self) -> set[Buffer]:
        """The owned outputs that are read too, and so change in place."""
        return set(Program(self.owned).inputs).intersection(self.outputs)

    @cached_property
    def integers(self) -> set[Size]:
        """The sizes and run-time constants that bound its positions."""
        constants = (x.attr for x in self.nodes if x.op == "const" and x.dtype == INT and x.number is None)
        return {*constants, *(x.attr.size for x in self.nodes if x.op == "index"), self.rows.size, self.columns.size}

    @cached_property
    def nodes(self) -> list[Node]:
        return walk([*self.program.values, *(self.recurrence.step.values() if self.merges else ())])

    @cached_property
    def block_numbers(self) -> dict[Axis, Node]:
        """The long axes that are cut into blocks of SCAN_BLOCK, with the node that numbers those."""
        numbers = {axis: block_number(axis) for axis in (self.rows, self.columns)}
        scanned = {node.attr.axis for node in self.nodes if node.op == "scan" and node.attr.block}
        return {axis: number for axis, number in numbers.items() if number in self.nodes or axis in scanned}

    @cached_property
    def needs_pytorch(self) -> bool:
        return any(node.op in BY_PYTORCH for node in self.nodes)

    @cached_property
    def products(self) -> list[MatrixProduct]:
        return [product for node in self.nodes if (product := as_matrix_product(node))]

    @cached_property
    def features(self) -> Dim:
        """The short axes that lie along a tile. A kernel is built for their sizes, and for no others."""
        reduced = (axis for node in self.nodes if is_row_reduction(node) for axis in node.over)
        merged = (x for x in (self.merges.features if self.merges else ()) if any(x in y.axes for y in self.nodes))
        return tuple(
            dict.fromkeys([*(product.feature for product in self.products), *reduced, *merged, *(self.lanes or ())])
        )


def block_number(axis: Axis) -> Node:
    """Marked, so that a mask's `j // 64` is not taken for it, and fixes no tile."""
    return make("floordiv", (index(axis), const(SCAN_BLOCK)), INT, "block")


def are_few(rows: Axis) -> bool:
    return isinstance(rows.size, int) and rows.size <= FEW_ROWS


def whole_axes(roots: list[Node]) -> frozenset[Axis]:
    """The axes along which PyTorch must see a large value all at once."""
    found = ([node.attr.axis] if node.op == "rowwise" else node.over for node in walk(roots) if node.op in BY_ROWS)
    return frozenset().union(*found)


def needs_whole(node: Node, axis: Axis) -> bool:
    """Whether it does so itself, and not only for some statistic that can be stored."""
    own = walk(node.args, lambda x: x.is_large)
    return any(x.op == "rowwise" and x.attr.axis is axis for x in own)


def is_row_reduction(node: Node) -> bool:
    """Whether this reduces a small value along one short axis."""
    short = len(node.over) == 1 and not any(axis.long for axis in node.over)
    return short and node.op in ("sum", "max") and not node.args[0].is_large


def is_row_lookup(node: Node) -> bool:
    """Whether a load finds a whole row of a table for each position of a long axis, as in a paged cache."""
    if (
        node.op != "load"
        or node.is_large
        or not node.args
        or not (last := affine(node.args[-1]))
        or len(last.steps) != 1
    ):
        return False
    (feature,), others = last.steps, node.args[:-1]
    return not feature.long and not all(map(affine, others)) and all(feature not in at.axes for at in others)
