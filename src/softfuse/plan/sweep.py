"""The sweep: one pass over the tiles of a large value, and one kernel."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from softfuse.algebra.factors import MatrixProduct, as_matrix_product
from softfuse.algebra.online import Recurrence
from softfuse.ir.axes import Axis, Dim
from softfuse.ir.nodes import Buffer, Node, index
from softfuse.ir.program import Output, Program
from softfuse.ir.transform import walk

# A running sum restarts in each block of this length, so tiles must have that length too.
SCAN_BLOCK = 64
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
    """

    batch: Dim
    rows: Axis
    streamed: Dim
    part: Axis
    recurrence: Recurrence
    owned: tuple[Output, ...]
    written: tuple[Output, ...]
    shared: tuple[Output, ...]

    @property
    def columns(self) -> Axis:
        return self.streamed[-1]

    @cached_property
    def owned_batch(self) -> Dim:
        """The batch axes along which no two blocks add to the same element."""
        return tuple(axis for axis in self.batch if all(axis in output.axes for output in self.shared))

    @cached_property
    def program(self) -> Program:
        return Program((*self.owned, *self.written, *self.shared))

    @cached_property
    def outputs(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(output.buffer for output in self.program.outputs))

    @cached_property
    def inputs(self) -> tuple[Buffer, ...]:
        return self.program.inputs

    @cached_property
    def nodes(self) -> list[Node]:
        return walk(self.program.values)

    @cached_property
    def block_numbers(self) -> dict[Axis, Node]:
        """The long axes that are cut into blocks of SCAN_BLOCK, with the node that numbers those."""
        numbers = {axis: index(axis).apply("floordiv", SCAN_BLOCK) for axis in (self.rows, self.columns)}
        return {axis: number for axis, number in numbers.items() if number in self.nodes}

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
        return tuple(dict.fromkeys([*(product.feature for product in self.products), *reduced]))


def whole_axes(roots: list[Node]) -> frozenset[Axis]:
    """The axes along which PyTorch must see a large value all at once."""
    found = ([node.attr.axis] if node.op == "rowwise" else node.over for node in walk(roots) if node.op in BY_ROWS)
    return frozenset().union(*found)


def is_row_reduction(node: Node) -> bool:
    """Whether this reduces a small value along one short axis."""
    short = len(node.over) == 1 and not any(axis.long for axis in node.over)
    return short and node.op in ("sum", "max") and not node.args[0].is_large
