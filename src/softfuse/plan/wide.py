"""Plans a product that is thousands deep, such as one with a vocabulary, on batches of rows.

Each batch's scores are computed once and stored, and sums over rows add up from batch to batch. The products are the
vendor's GEMMs on a GPU, where a tile cannot hold such a width, and where a CPU multiplies half precision itself.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import sympy
import torch

from softfuse.algebra.factors import as_matrix_product, stored_dtypes
from softfuse.algebra.indices import simplify_indices
from softfuse.ir import transform
from softfuse.ir.axes import Axis, long_axes, ordered
from softfuse.ir.nodes import ALONG_AN_AXIS, FLOAT, HALVES, Buffer, Node, const, index, rebuild
from softfuse.ir.program import Output, Program, output_of
from softfuse.ir.transform import dependents, frontier, substitute, walk
from softfuse.plan.grouping import needs_sweep
from softfuse.plan.sweep import BY_PYTORCH
from softfuse.plan.target import Target

WIDE = 256
_TYPICAL_BATCH = 128


class Gemm(NamedTuple):
    """`result` has its dimensions in the order of `left` and then of `right`. A `left` that is large is stored."""

    left: Node | Output
    right: Node
    result: Output
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class RowBatches:
    """For each batch: `expansions`, `between`, `contractions`. Within it, `batch` from `start` stands for `rows`.

    `gathered` pairs the small results of `between` with the buffers that collect them for all rows. Without the
    vendor, `scoring` stands for the expansions, and `between` has the contractions.
    """

    rows: Axis
    batch: Axis
    start: sympy.Symbol
    expansions: tuple[Gemm, ...]
    scoring: Program | None
    between: Program
    contractions: tuple[Gemm, ...]
    gathered: tuple[tuple[Output, Output], ...]

    @cached_property
    def outputs(self) -> tuple[Output, ...]:
        return (*(x.result for x in self.contractions), *(whole for _, whole in self.gathered))

    @cached_property
    def inputs(self) -> tuple[Buffer, ...]:
        sides = (side for x in (*self.expansions, *self.contractions) for side in x[:2] if isinstance(side, Node))
        loads = (node.attr for node in walk([*sides, *self.between.values]) if node.op == "load")
        return tuple(x for x in dict.fromkeys(loads) if not x.inexact and all(x is not y.buffer for y in self.outputs))


def in_row_batches(program: Program, target: Target) -> list[Program | RowBatches] | None:
    nodes = walk(program.values)
    products = {node: product for node in nodes if (product := as_matrix_product(node))}
    expansions = [node for node in products if node.is_large]
    has_weights = (
        x.depth.hint >= WIDE and any(len(side.axes) == 2 for side in x[:2]) for x in map(products.get, expansions) if x
    )
    if not any(has_weights) or (target.keeps_partials and len(products) == len(expansions)):
        return None
    if target.keeps_ties:  # a GEMM would round a score in another way each time
        return None
    pairs = {long_axes(node.axes) for node in nodes if node.is_large}
    is_odd = any(x.op in (*BY_PYTORCH, *ALONG_AN_AXIS, "scatter") and x.args[0].is_large for x in nodes)
    if len(pairs) > 1 or is_odd or any(x.across for x in products.values()) or any(x.is_large for x in program.values):
        return None
    ends = frontier(program.values, needs_sweep)
    within = walk(arg for node in ends for arg in node.args)
    later = dependents(within, lambda node: node.is_large)
    if any(x in products and not x.is_large for x in within) or any(
        y in later for x in expansions for y in products[x][:2]
    ):
        return None
    for rows in sorted(pairs.pop(), key=lambda axis: -axis.hint):
        if all(rows not in x.over for x in later) and all(x.op == "sum" for x in ends if rows in x.over):
            return _batched(program, target, rows, expansions, ends)
    return None


def _batched(
    program: Program, target: Target, rows: Axis, expansions: list[Node], ends: list[Node]
) -> list[Program | RowBatches]:
    batch, start = (
        Axis(sympy.Dummy("count", integer=True), _TYPICAL_BATCH, long=True),
        sympy.Dummy("start", integer=True),
    )
    dtype = _operand_dtype(expansions, target)
    by_vendor = dtype in target.gemm_halves or not target.keeps_partials
    costly = dependents(ends, lambda node: node.is_large)
    fixed = frontier(ends, lambda node: rows not in node.axes and node not in costly)
    before = {x: output_of(x, "fixed") for x in fixed if any(y.over for y in walk([x]))}

    def batched(axes: tuple[Axis, ...]) -> list[tuple[Axis]]:
        return [(batch if axis is rows else axis,) for axis in axes]

    scores, table = [], {node: output.read() for node, output in before.items()}
    for node in expansions:
        left, right = sorted(_sides(node), key=lambda side: rows not in side.axes)
        result = output_of(node, node.name_or("scores"), batched(_product_axes(left, right, node)), dtype)
        scores.append(Gemm(left, right, replace(result, buffer=replace(result.buffer, inexact=True)), dtype))
        table[node] = substitute(scores[-1].result.read(), {batch: index(rows) - const(start)})

    def in_batch(node: Node, table: Mapping[Node, Node] = table) -> Node:
        (node,) = transform.replace([node], table)
        return transform.rewrite([substitute(node, {rows: index(batch) + const(start)})], simplify_indices)[0]

    lefts: dict[tuple[Node, torch.dtype], Output] = {}
    contractions, gathered, totals = [], [], {}
    for node in ends:
        if by_vendor and (product := as_matrix_product(node)):
            left, right = product[:2]
            own = FLOAT if dtype in HALVES and stored_dtypes(right, product.feature) != {dtype} else dtype
            axes = sorted(ordered(left.axes), key=lambda x: (x.long, x is not rows))
            weights = output_of(in_batch(left), left.name_or("left"), batched(tuple(axes)), own)
            totals[node] = output_of(node, node.name_or("total"), ((x,) for x in _product_axes(left, right, node)))
            contractions.append(Gemm(lefts.setdefault((left, own), weights), right, totals[node], own))
        else:
            over = frozenset(batch if axis is rows else axis for axis in node.over)
            piece = rebuild(node, map(in_batch, node.args), over)
            totals[node] = output_of(node, node.name_or(node.op))
            if (product := as_matrix_product(node)) and rows not in node.axes:  # too big to be copied for each batch
                totals[node] = output_of(node, "total", ((x,) for x in _product_axes(*product[:2], node)))
                gathered.append((replace(totals[node], value=totals[node].read() + piece), totals[node]))
            else:
                gathered.append((output_of(piece, "piece", batched(totals[node].axes)), totals[node]))
    between = Program((*lefts.values(), *(piece for piece, _ in gathered)))
    scoring = None if by_vendor else Program(tuple(replace(x, value=in_batch(x.value, {})) for _, _, x, _ in scores))
    loop = RowBatches(rows, batch, start, tuple(scores), scoring, between, tuple(contractions), tuple(gathered))
    after = program.with_values(transform.replace(program.values, {x: total.read() for x, total in totals.items()}))
    return [*[Program(tuple(before.values()))] * bool(before), loop, after]


def _sides(node: Node) -> tuple[Node, Node]:
    product = as_matrix_product(node)
    assert product
    return product.left, product.right


def _product_axes(left: Node, right: Node, node: Node) -> tuple[Axis, ...]:
    groups = (left.axes & right.axes, left.axes - right.axes, right.axes - left.axes)
    return tuple(axis for group in groups for axis in sorted(ordered(group & node.axes), key=lambda x: x.long))


def _operand_dtype(expansions: list[Node], target: Target) -> torch.dtype:
    sides = [side for node in expansions for side in _sides(node)]
    stored = {side.attr.dtype if side.op == "load" else side.dtype for side in sides}
    if len(stored) == 1 and stored <= {*target.gemm_halves}:
        return stored.pop()
    return torch.float64 if any(side.dtype != FLOAT for side in sides) else FLOAT
