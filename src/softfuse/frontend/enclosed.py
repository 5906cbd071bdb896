"""Seeds that are no sign of attention, but whose large values are made from small ones and only ever reduced.

They are such as a sigmoid loss over all pairs, a search for neighbours, or a count of the pairs that are in order.
"""

from __future__ import annotations

from collections.abc import Container

import torch
from torch import fx

from softfuse.frontend.inlining import Inlining
from softfuse.frontend.seeds import FARTHEST, WIDEST_HEAD, Seed, is_float, kind, matrices, op_name, paired_from, reached
from softfuse.frontend.sizes import example_of, hinted_shape, is_less, now_or_guarded, numel

FEWEST_SCORES = 2**16  # fewer are not worth a kernel's build
# Distances and deep products train in up to twice eager's time, so they must be this much larger than their operands.
_FOR_SLOW_PRODUCTS = 3


def enclosed_seeds(graph: fx.Graph, taken: Container[fx.Node]) -> list[Seed]:
    users_of = {node: reached(node) for node in graph.nodes if node not in taken and _may_expand(node)}
    users_of = {node: users for node, users in users_of.items() if _only_reduce(users)}
    born, inlining = {*users_of}.union(*users_of.values()), Inlining()

    def reads_nothing_large(node: fx.Node) -> bool:
        others = (x for user in users_of[node] for x in user.all_input_nodes if x not in born)
        return all(inlining.stored(x) * 8 < numel(node) for x in others)

    found = (node for node in users_of if reads_nothing_large(node) and _is_large(node))
    return [Seed(node, False, needs_kernel=True, only_reduced=True) for node in found]


def _may_expand(node: fx.Node) -> bool:
    if kind(node) == "pointwise":
        return bool(numel(node)) and not is_float(node) and paired_from(node) is not None
    return kind(node) == "product" and len(hinted_shape(node)) > 1 and bool(numel(matrices(node)[0])) and is_float(node)


def _is_large(node: fx.Node) -> bool:
    """Dynamo traces again if the answer changes."""
    shape = example_of(node).shape
    if kind(node) == "pointwise":
        return is_less(FEWEST_SCORES, shape.numel()) and now_or_guarded(paired_from(node) or 0, shape)
    (rows, columns), left = shape[-2:], matrices(node)[0]
    is_slow = "dist" in op_name(node) or hinted_shape(left)[-1] > WIDEST_HEAD
    operands = (rows + columns) * example_of(left).shape[-1] * (_FOR_SLOW_PRODUCTS if is_slow else 1)
    return bool(numel(node)) and is_less(torch.sym_max(operands, FEWEST_SCORES), rows * columns)


def _only_reduce(users: list[fx.Node]) -> bool:
    kinds = {kind(x) for x in users if not op_name(x).startswith("sym_")}
    return "reduction" in kinds and kinds.isdisjoint((None, "product")) and len(users) < FARTHEST
