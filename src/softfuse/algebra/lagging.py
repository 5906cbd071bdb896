"""A running pivot that seldom moves, so that a pipeline seldom has to rescale its sums."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

from softfuse.algebra.exponents import as_shifted, in_base_two
from softfuse.algebra.factors import as_matrix_product, stored_dtypes
from softfuse.algebra.online import Recurrence
from softfuse.ir.nodes import Node, labelled
from softfuse.ir.transform import replace, walk

# A weight may reach 2 to this power. One that makes up over 8/9 of its row is then still exactly 1.
_LAG = 3.0
_SCALINGS = ("mul", "div", "where", "neg", "narrow", "detach")


def has_plain_weights(roots: Sequence[Node]) -> bool:
    """Whether exponentials of scores are only scaled, masked and summed, and a pivot serves one of them alone.

    Their last bits then count for nothing, and nor does it matter that the largest is 1.
    """
    nodes, weights = walk(roots), set[Node]()
    for node in nodes:
        if given := [x for x in node.args if x in weights]:
            is_scaled = node.op in _SCALINGS and len(given) == 1 and (node.op != "div" or given[0] is node.args[0])
            if not (is_scaled or node.op in ("sum", "scatter") or (node.op in ("add", "sub") and len(given) == 2)):
                return False
        if node.is_large and (given or (node.op in ("exp", "exp2") and node.inexact)):
            weights.add(node)
    users = _users(nodes)
    return all(_only_exponential(x, users) for x in nodes if x.op == "pivot" and x.reduces_large)


def with_lagging_pivots(recurrence: Recurrence) -> Recurrence:
    """For a region with plain weights. Each pivot ends at most a little below the maximum, and never above it."""
    steps = dict(recurrence.step)
    for old in (state for node, state in recurrence.finish.items() if node.op == "pivot"):
        new, nodes = steps[old], walk(steps.values())
        users = _users(nodes)
        weight = _only_exponential(new, users)
        shifted = as_shifted(in_base_two(weight) or weight, {}) if weight else None
        if weight is None or shifted is None or any(_may_overflow(x, weight) for x in nodes):
            continue
        lagging = labelled(((new - old) * shifted.scale <= _LAG).where(old, new), new.label)
        steps = dict(zip(steps, replace(steps.values(), {new: lagging}), strict=True))
    return dataclasses.replace(recurrence, step=steps)


def _users(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    found = defaultdict(list)
    for node in nodes:
        for arg in set(node.args):
            found[arg].append(node)
    return found


def _only_exponential(pivot: Node, users: dict[Node, list[Node]]) -> Node | None:
    """exp((s - pivot) * c), if the scores meet the pivot nowhere else."""
    node, *others = [x for x in users[pivot] if x.is_large] or [pivot]
    if others or node.op != "sub" or node.args[1] is not pivot:
        return None
    while len(users[node]) == 1:
        (node,) = users[node]
        if node.op not in ("mul", "div") or node.args[1].number is None:
            return node if node.op == "exp" else None
    return None


def _may_overflow(node: Node, weight: Node) -> bool:
    """Whether float16 must hold the weights times something more."""
    product = as_matrix_product(node)
    if product is None or product.left is weight or not product.depth.long:
        return False
    return torch.float16 in stored_dtypes(product.right, product.feature) and weight in walk([product.left])
