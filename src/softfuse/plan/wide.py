"""Plans a product that is thousands deep, such as one with a vocabulary, on batches of rows.

Each batch's scores are computed once and stored, and sums over rows add up from batch to batch. The products are the
vendor's GEMMs on a GPU, where a tile cannot hold such a width, and where a CPU multiplies half precision itself.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from softfuse.algebra.factors import as_matrix_product, stored_dtypes
from softfuse.ir.axes import long_axes, ordered
from softfuse.ir.nodes import ALONG_AN_AXIS, FLOAT, HALVES, Node
from softfuse.ir.program import Output, Program, output_of
from softfuse.ir.transform import dependents, walk
from softfuse.plan.batches import Batching, Gemm, RowBatches, Stage, as_scores, ends_of, product_axes, separable_rows
from softfuse.plan.sweep import BY_PYTORCH
from softfuse.plan.target import Target

WIDE = 256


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
    ends = ends_of(program)
    within = walk(arg for node in ends for arg in node.args)
    later = dependents(within, lambda node: node.is_large)
    if any(x in products and not x.is_large for x in within) or any(
        y in later for x in expansions for y in products[x][:2]
    ):
        return None
    if (rows := separable_rows(ends)) is None:
        return None
    batching = Batching(rows, ends)
    return batching.steps(program, _stages(batching, expansions, target), has_weights=True)


def _stages(batching: Batching, expansions: list[Node], target: Target) -> list[Stage]:
    """The expansions, all that lies between, and the contractions. Without the vendor, those are programs too."""
    dtype, rows = _operand_dtype(expansions, target), batching.rows
    by_vendor = dtype in target.gemm_halves or not target.keeps_partials
    scores = []
    for node in expansions:
        left, right = sorted(_sides(node), key=lambda side: rows not in side.axes)
        result = output_of(node, node.name_or("scores"), batching.dims(product_axes(left, right, node)), dtype)
        scores.append(Gemm(left, right, as_scores(result), dtype))
        batching.store(node, scores[-1].result)

    lefts: dict[tuple[Node, torch.dtype], Output] = {}
    contractions = []
    for node in batching.ends:
        if by_vendor and (product := as_matrix_product(node)):
            left, right = product[:2]
            own = FLOAT if dtype in HALVES and stored_dtypes(right, product.feature) != {dtype} else dtype
            axes = sorted(ordered(left.axes), key=lambda x: (x.long, x is not rows))
            weights = output_of(batching.in_batch(left), left.name_or("left"), batching.dims(axes), own)
            total = output_of(node, node.name_or("total"), ((x,) for x in product_axes(left, right, node)))
            contractions.append(Gemm(lefts.setdefault((left, own), weights), right, total, own, adds=True))
            batching.totals[node] = total
        else:
            batching.gather(node)
    between = Program((*lefts.values(), *(piece for piece, _ in batching.gathered)))
    if by_vendor:
        return [*scores, between, *contractions]
    return [Program(tuple(replace(x.result, value=batching.in_batch(x.result.value, {})) for x in scores)), between]


def _sides(node: Node) -> tuple[Node, Node]:
    product = as_matrix_product(node)
    assert product
    return product.left, product.right


def _operand_dtype(expansions: list[Node], target: Target) -> torch.dtype:
    sides = [side for node in expansions for side in _sides(node)]
    stored = {side.attr.dtype if side.op == "load" else side.dtype for side in sides}
    if len(stored) == 1 and stored <= {*target.gemm_halves}:
        return stored.pop()
    return torch.float64 if any(side.dtype != FLOAT for side in sides) else FLOAT
