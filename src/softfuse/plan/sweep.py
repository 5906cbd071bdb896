"""The sweep: one pass over the tiles of a large value, and one kernel."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from softfuse.algebra.factors import MatrixProduct, as_matrix_product
from softfuse.algebra.online import Recurrence
from softfuse.ir.axes import Axis, Dim
from softfuse.ir.nodes import Buffer, Node
from softfuse.ir.program import Output, Program
from softfuse.ir.transform import walk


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
    def inputs(self) -> tuple[Buffer, ...]:
        return self.program.inputs

    @cached_property
    def nodes(self) -> list[Node]:
        return walk(self.program.values)

    @cached_property
    def products(self) -> list[MatrixProduct]:
        return [product for node in self.nodes if (product := as_matrix_product(node))]

    @cached_property
    def features(self) -> Dim:
        """The short axes that lie along a tile. A kernel is built for their sizes, and for no others."""
        reduced = (axis for node in self.nodes if is_row_reduction(node) for axis in node.over)
        return tuple(dict.fromkeys([*(product.feature for product in self.products), *reduced]))


def is_row_reduction(node: Node) -> bool:
    """Whether this reduces a small value along one short axis."""
    short = len(node.over) == 1 and not any(axis.long for axis in node.over)
    return short and node.op in ("sum", "max") and not node.args[0].is_large
