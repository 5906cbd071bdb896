"""A running pivot that seldom moves, so that a pipeline seldom has to rescale its sums."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch

from softfuse.algebra.exponents import as_shifted, in_base_two
from softfuse.algebra.factors import as_matrix_product, stored_dtypes
from softfuse.algebra.online import Recurrence
from softfuse.ir.nodes import Node, labelled
from softfuse.ir.transform import replace, users_of, walk

# A weight may reach 2 to this power. One that makes up over 8/9 of its row is then still exactly 1.
_LAG = 3.0
_SCALINGS = ("mul", "div", "where", "neg", "narrow", "detach")


def has_plain_weights(roots: Sequence[Node]) -> bool:
    """Whether nothing relies on the last bits of an exponential of scores, or on the largest being 1."""
    users = users_of(nodes := walk(roots))
    pivots = (x for x in nodes if x.op == "pivot" and x.reduces_large)
    return only_scales_exponentials(roots) and all(_only_exponential(x, users) for x in pivots)


def only_scales_exponentials(roots: Sequence[Node]) -> bool:
    """Whether exponentials of scores are only scaled, masked, added to each other and summed."""
    weights: set[Node] = set()
    for node in walk(roots):
        if given := [x for x in node.args if x in weights]:
            is_scaled = node.op in _SCALINGS and len(given) == 1 and (node.op != "div" or given[0] is node.args[0])
            if not (is_scaled or node.op in ("sum", "scatter") or (node.op in ("add", "sub") and len(given) == 2)):
                return False
        if node.is_large and (given or (node.op in ("exp", "exp2") and node.inexact)):
            weights.add(node)
    return True


def with_lagging_pivots(recurrence: Recurrence) -> Recurrence:
    """For a region with plain weights. Each pivot ends at most a little below the maximum, and never above it."""
    steps = dict(recurrence.step)
    for old in (state for node, state in recurrence.finish.items() if node.op == "pivot"):
        new, nodes = steps[old], walk(steps.values())
        weight = _only_exponential(new, users_of(nodes))
        if weight is None or (shifted := as_shifted(in_base_two(weight) or weight, {})) is None:
            continue
        products = [x for x in map(as_matrix_product, nodes) if x and weight in walk([x.left])]
        # Float16 may have no room for larger weights times something more.
        if products and all(
            x.left is weight or torch.float16 not in stored_dtypes(x.right, x.feature) for x in products
        ):
            lagging = labelled(((new - old) * shifted.scale <= _LAG).where(old, new), new.label)
            steps = dict(zip(steps, replace(steps.values(), {new: lagging}), strict=True))
    return dataclasses.replace(recurrence, step=steps)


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
