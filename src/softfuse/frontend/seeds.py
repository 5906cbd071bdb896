"""Finds the ops that expand small tensors into a large one. A region grows from each."""

from __future__ import annotations

import math
import operator
from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from softfuse.frontend import compat
from softfuse.frontend.aten.table import lowering_of
from softfuse.frontend.opaque import STAND_IN

_NORMALISERS = {
    "_softmax",
    "_log_softmax",
    "_safe_softmax",
    "logsumexp",
    "amax",
    "amin",
    "max",
    "min",
    "argmax",
    "argmin",
}
# The hidden layer of an MLP is up to this many times as wide as its input, and is best left to a vendor's GEMM.
_WIDEST_MLP = 8


class Seed(NamedTuple):
    """`evident` seeds are worth a warning if they cannot be fused. The others are only worth a try."""

    node: fx.Node
    evident: bool


def kind(node: fx.Node) -> str | None:
    if node.target is operator.getitem:
        return "view" if kind(node.all_input_nodes[0]) else None
    lowering = lowering_of(node.target)
    return lowering.kind if lowering else None


def op_name(node: fx.Node) -> str:
    node = node.meta["source"] if node.target is STAND_IN else node
    return getattr(node.target, "__name__", str(node.target)).partition(".")[0]


def hinted_shape(node: Any) -> list[Any]:
    value = node.meta.get("val")
    value = value[0] if isinstance(value, tuple | list) and value else value
    return [compat.hint(size) for size in value.shape] if isinstance(value, Tensor) else []


def numel(node: fx.Node) -> int:
    return math.prod(size or 0 for size in hinted_shape(node))


def matrices(node: fx.Node) -> list[fx.Node]:
    return [arg for arg in node.args if isinstance(arg, fx.Node)][-2:]


def reached(seed: fx.Node) -> list[fx.Node]:
    """The ops that read the seed's result while it is still as large as it began."""
    found: dict[fx.Node, None] = {}
    waiting = [seed]
    while waiting:
        source = waiting.pop()
        for user in source.users:
            is_table = kind(user) == "lookup" and user.args[0] is source and numel(user) > numel(source)
            if user not in found and not is_table:
                found[user] = None
                adds_bias = kind(user) == "product" and source not in matrices(user)
                if (adds_bias or kind(user) not in (None, "product")) and 2 * numel(user) >= numel(seed):
                    waiting.append(user)
    return list(found)


def _origin(node: fx.Node) -> fx.Node:
    while kind(node) in ("view", "move") or op_name(node) == "_to_copy":
        node = node.all_input_nodes[0]
    return node


def product_seeds(graph: fx.Graph, parameters: Container[fx.Node]) -> list[Seed]:
    seeds = []
    for node in graph.nodes:
        if kind(node) != "product" or len(shape := hinted_shape(node)) < 2 or None in shape:
            continue
        (rows, columns), depth = shape[-2:], hinted_shape(matrices(node)[0])[-1]
        if min(rows, columns) < 2 or not depth or not numel(node) or not node.meta["val"].is_floating_point():
            continue
        normalised = any(op_name(user) in _NORMALISERS for user in reached(node))
        weights = [side for side in matrices(node) if _origin(side) in parameters]
        if weights:  # a vocabulary, not a projection
            width = columns if weights[-1] is matrices(node)[1] else rows
            seeds += [Seed(node, False)] if normalised and width > 4 * depth else []
            continue
        expands = min(rows, columns) > depth * (1 if len(shape) == 3 else _WIDEST_MLP)
        may_grow = all(isinstance(size, torch.SymInt) for size in node.meta["val"].shape[-2:])
        if normalised or expands or may_grow or (len(shape) == 3 and _is_contracted(node)):
            seeds.append(Seed(node, expands or (normalised and len(shape) == 3)))
    # A product that only feeds the operand of a seed is a projection, whatever its shape.
    evident = {seed.node for seed in seeds if seed.evident}
    return [
        seed
        for seed in seeds
        if seed.evident or not any(user in evident and _grows(seed.node, user) for user in reached(seed.node))
    ]


def _is_contracted(node: fx.Node) -> bool:
    return any(kind(user) == "product" and len(hinted_shape(user)) == 3 for user in reached(node))


def _grows(first: fx.Node, second: fx.Node) -> bool:
    return any(op_name(user) in _NORMALISERS for user in reached(second)) or numel(second) > numel(first)
