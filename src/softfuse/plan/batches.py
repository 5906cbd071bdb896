"""Plans that take a batch of rows at a time, and can so afford to store its large values for a GEMM."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

import sympy
import torch

from softfuse.algebra.factors import as_matrix_product
from softfuse.algebra.indices import simplify_indices
from softfuse.ir import transform
from softfuse.ir.axes import Axis, Dim, long_axes, ordered
from softfuse.ir.nodes import ALONG_AN_AXIS, Buffer, Node, const, index
from softfuse.ir.program import Output, Program, output_of
from softfuse.ir.transform import dependents, frontier, reduced_along, substitute, walk
from softfuse.plan.grouping import needs_sweep

_TYPICAL_BATCH = 128


class Gemm(NamedTuple):
    """A side that is large is stored. With `adds`, the result is added to a buffer for all rows."""

    left: Node | Output
    right: Node | Output
    result: Output
    dtype: torch.dtype
    adds: bool = False

    @property
    def outputs(self) -> tuple[Output, ...]:
        return (self.result,)

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        sides = (side.read() if isinstance(side, Output) else side for side in (self.left, self.right))
        return tuple(node.attr for node in walk(sides) if node.op == "load")


Stage: TypeAlias = Gemm | Program


@dataclass(frozen=True, eq=False)
class RowBatches:
    """Runs `stages` for each batch. Within it, `batch` from `start` stands for `rows`.

    `gathered` pairs results of the last program with the buffers that collect them for all rows. With `has_weights`,
    a GEMM reads a big matrix for each batch.
    """

    rows: Axis
    batch: Axis
    start: sympy.Symbol
    stages: tuple[Stage, ...]
    gathered: tuple[tuple[Output, Output], ...]
    has_weights: bool

    @cached_property
    def outputs(self) -> tuple[Output, ...]:
        added = (x.result for x in self.stages if isinstance(x, Gemm) and x.adds)
        return (*added, *(whole for _, whole in self.gathered))

    @cached_property
    def inputs(self) -> tuple[Buffer, ...]:
        made = {output.buffer for stage in self.stages for output in stage.outputs}
        return tuple(dict.fromkeys(x for stage in self.stages for x in stage.inputs if x not in made))

    @cached_property
    def beside(self) -> Dim:
        """The short axes of the first large value that is stored."""
        stored = next(x for stage in self.stages for x in stage.outputs if x.read().is_large)
        return tuple(axis for axis in stored.axes if not axis.long)


def ends_of(program: Program) -> list[Node]:
    """The last values that are made of large ones: the outermost reductions, and outputs that are large."""
    large = [x for x in program.values if x.is_large]
    return list(dict.fromkeys([*frontier((x for x in program.values if not x.is_large), needs_sweep), *large]))


def separable_rows(ends: Sequence[Node]) -> Axis | None:
    """The longest axis of all large values whose positions meet only in the last sums."""
    inner = [*(arg for node in ends if not node.is_large for arg in node.args), *(x for x in ends if x.is_large)]
    later = dependents(inner, lambda node: node.is_large)
    for rows in sorted(long_axes(frozenset().union(*(x.axes for x in later))), key=lambda axis: -axis.hint):
        is_crossed = any(rows in x.over or (x.op in ALONG_AN_AXIS and x.attr.axis is rows) for x in later)
        is_everywhere = all(rows in x.axes for x in later if x.is_large)
        if is_everywhere and not is_crossed and all(x.op in ("sum", "scatter") for x in ends if rows in x.over):
            return rows
    return None


@dataclass
class Batching:
    """Rewrites a program's `ends` for one batch. `totals` has the buffer in which each is then found."""

    rows: Axis
    ends: list[Node]
    totals: dict[Node, Output] = field(default_factory=dict)
    gathered: list[tuple[Output, Output]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.batch = Axis(sympy.Dummy("count", integer=True), _TYPICAL_BATCH, long=True)
        self.start = sympy.Dummy("start", integer=True)
        costly = dependents(self.ends, lambda node: node.is_large)
        fixed = frontier(self.ends, lambda x: x not in costly and (self.rows not in x.axes or x.op in ALONG_AN_AXIS))
        self.before = {x: output_of(x, "fixed") for x in fixed if not all(y.is_elementwise for y in walk([x]))}
        self.stored = {node: output.read() for node, output in self.before.items()}

    def dims(self, axes: Sequence[Axis]) -> list[tuple[Axis]]:
        return [(self.batch if axis is self.rows else axis,) for axis in axes]

    def store(self, node: Node, output: Output) -> None:
        self.stored[node] = substitute(output.read(), {self.batch: index(self.rows) - const(self.start)})

    def in_batch(self, node: Node, stored: Mapping[Node, Node] | None = None) -> Node:
        (node,) = transform.replace([node], self.stored if stored is None else stored)
        moved = substitute(node, {self.rows: index(self.batch) + const(self.start)})
        return transform.rewrite([moved], simplify_indices)[0]

    def gather(self, end: Node) -> None:
        """A product over the rows is too big to be copied for each batch, so it is added in place."""
        if self.rows in end.over:
            piece = reduced_along(end, list(map(self.in_batch, end.args)), {self.rows: (self.batch,)})
        else:
            piece = self.in_batch(end)
        if end.op == "sum" and self.rows in end.over and (product := as_matrix_product(end)):
            total = output_of(end, "total", ((x,) for x in product_axes(product.left, product.right, end)))
            self.gathered.append((replace(total, value=total.read() + piece), total))
        else:
            total = output_of(end, end.name_or(end.op))
            self.gathered.append((output_of(piece, "piece", self.dims(total.axes)), total))
        self.totals[end] = total

    def steps(self, program: Program, stages: Sequence[Stage], has_weights: bool) -> list[Program | RowBatches]:
        loop = RowBatches(self.rows, self.batch, self.start, tuple(stages), tuple(self.gathered), has_weights)
        after = transform.replace(program.values, {x: total.read() for x, total in self.totals.items()})
        return [*[Program(tuple(self.before.values()))] * bool(self.before), loop, program.with_values(after)]


def product_axes(left: Node, right: Node, node: Node) -> tuple[Axis, ...]:
    groups = (left.axes & right.axes, left.axes - right.axes, right.axes - left.axes)
    return tuple(axis for group in groups for axis in sorted(ordered(group & node.axes), key=lambda x: x.long))


def as_scores(output: Output) -> Output:
    return replace(output, buffer=replace(output.buffer, inexact=True))
