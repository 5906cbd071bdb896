"""Reductions that start from different scores, as the two softmaxes of a difference do."""

from __future__ import annotations

from collections import Counter
from itertools import combinations
from typing import NamedTuple

import torch

from softfuse.algebra.factors import MatrixProduct, as_matrix_product, factors, score_products, split, stored_dtypes
from softfuse.algebra.sums import reductions_behind
from softfuse.ir.nodes import Node, const, rebuild
from softfuse.ir.program import Program, reads_a_cotangent
from softfuse.ir.transform import dependents, frontier, replace, use_counts, walk
from softfuse.plan.target import Target


def first_strand(ready: list[Node], later: list[Node], target: Target) -> list[Node]:
    """Those that are linked to the first by their scores, unless the others have no product.

    On a GPU, each strand has longer tiles in a sweep of its own.
    """
    scores = {x: _scores(x, target) for x in (*ready, *later)}
    reached = next(filter(None, map(scores.get, ready)), frozenset[Node]())
    while more := [own for own in scores.values() if own & reached and not own <= reached]:
        reached = reached.union(*more)
    leaves_a_product = any(as_matrix_product(x) and not own <= reached for x, own in scores.items())
    return [x for x in ready if scores[x] <= reached] if leaves_a_product else ready


def _scores(reduction: Node, target: Target) -> frozenset[Node]:
    """Where a sweep has room for one product with atomics, finding `dO @ v.T` again costs less than doing without."""
    return frozenset(x for x in score_products(reduction) if not (target.shares_products and reads_a_cotangent(x)))


class _Term(NamedTuple):
    """node = total * factor"""

    node: Node
    total: Node
    product: MatrixProduct
    factor: Node


def with_joined_products(program: Program, target: Target) -> Program:
    """sum_i(a * x) + sum_i(b * x) * c = sum_i((a + b * c) * x), where nothing else needs either sum."""
    while table := _first_joined(program, target):
        program = program.with_values(replace(program.values, table))
    return program


def _first_joined(program: Program, target: Target) -> dict[Node, Node]:
    nodes, uses = walk(program.values), use_counts(program.values)
    for node in (x for x in reversed(nodes) if x.op == "add" and not x.is_large):
        added = frontier(node.args, lambda x: x.op != "add" or uses[x] > 1)
        for a, b in combinations(filter(None, (_as_term(x, uses) for x in added)), 2):
            if _may_join(a, b, target):
                factor = a.factor if a.factor is b.factor else const(1, node.dtype)
                first, second = (x.product.left * (1 if x.factor is factor else x.factor) for x in (a, b))
                joined = rebuild(a.total, [(first + second) * a.product.right]) * factor
                return {a.node: joined, b.node: const(0, node.dtype)}
    return {}


def _as_term(node: Node, uses: Counter[Node]) -> _Term | None:
    """Only of a product that waits for no other sweep."""
    totals = [x for x in factors(node) if x.op == "sum" and x.reduces_large]
    if len(totals) != 1 or (product := as_matrix_product(total := totals[0])) is None or product.across:
        return None
    factor = replace([node], {total: const(1, node.dtype)})[0]
    is_own = all(uses[x] == 1 for x in dependents([node], lambda x: x is total))
    is_linear = split(node, lambda x: x is total).denominator.number == 1 and reductions_behind([node]) == {total}
    is_scaled = total not in walk(x for x in factors(node) if x is not total) and factor.axes <= product.left.axes
    return _Term(node, total, product, factor) if is_own and is_linear and is_scaled else None


def _may_join(a: _Term, b: _Term, target: Target) -> bool:
    if (a.total.over, a.total.axes, *a.product[1:]) != (b.total.over, b.total.axes, *b.product[1:]):
        return False
    if a.factor is not b.factor and torch.float16 in stored_dtypes(a.product.right, a.product.feature):
        return False  # the weights are in range without their factors
    return not target.shares_products or len(first_strand([a.total, b.total], [], target)) == 2
