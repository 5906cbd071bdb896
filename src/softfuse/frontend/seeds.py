"""Finds the ops that expand small tensors into a large one. A region grows from each."""

from __future__ import annotations

import math
import operator
from collections import deque
from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from softfuse import compat
from softfuse.frontend.aten.table import lowering_of
from softfuse.frontend.opaque import STAND_IN

_SOFTMAXES = ("_softmax", "_safe_softmax")
_NORMALISERS = (*_SOFTMAXES, "_log_softmax", "logsumexp", "amax", "amin", "max", "min", "argmax", "argmin")
_OF_MASKS = ("any", "all", "sum", "amax", "amin")
# The hidden layer of an MLP is up to this many times as wide as its input, and is best left to a vendor's GEMM.
_WIDEST_MLP = 8
_WIDEST_HEAD = 128
# Shorter axes that meet by broadcasting are likelier to be heads or experts than points.
_FEWEST_PAIRED = 32
# Against fewer keys than this, one query for each head is done sooner than a kernel is called.
_LONG_CACHE = 1024
_LONG = _LONG_CACHE  # the greatest length that any rule here asks for
# A projection reaches every later layer along the residual stream. Scores are normalised within fewer ops than this.
_FARTHEST = 200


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


def _example(node: Any) -> Any:
    value = node.meta.get("val")
    return value[0] if isinstance(value, tuple | list) and value else value


def hinted_shape(node: Any) -> list[Any]:
    if "hinted_shape" not in node.meta:
        value = _example(node)
        node.meta["hinted_shape"] = [compat.hint(size) for size in value.shape] if isinstance(value, Tensor) else []
    return node.meta["hinted_shape"]


def _grown(node: Any, dim: int) -> int:
    """A dynamic size counts as long, because the graph will serve later calls too, whatever their size."""
    size = hinted_shape(node)[dim]
    return max(size, _LONG) if isinstance(_example(node).shape[dim], torch.SymInt) else size


def numel(node: fx.Node) -> int:
    return math.prod(size or 0 for size in hinted_shape(node))


def matrices(node: fx.Node) -> list[fx.Node]:
    return [arg for arg in node.args if isinstance(arg, fx.Node)][-2:]


def long_dims(seed: fx.Node) -> list[tuple[int, int]]:
    """The two arguments that a seed pairs up, each with the dimension that only it has. Empty if there are none."""
    at = [at for at, arg in enumerate(seed.args) if isinstance(arg, fx.Node) and hinted_shape(arg)][-2:]
    if kind(seed) == "reduction":
        return [(0, -2), (0, -1)]
    if kind(seed) == "product":
        return [(at[0], -2), (at[1], -2 if "dist" in op_name(seed) else -1)]
    shapes = [[1] * len(hinted_shape(seed)) + hinted_shape(seed.args[n]) for n in at]
    if len(shapes) < 2 or None in shapes[0] + shapes[1]:
        return []
    found = []
    for n, own, other in zip(at, shapes, reversed(shapes), strict=True):
        dims = [dim for dim in range(-len(hinted_shape(seed)), 0) if own[dim] > 1 and other[dim] == 1]
        found += [(n, max(reversed(dims), key=own.__getitem__))] if dims else []
    return found if len(found) == 2 else []


def _pair(seed: fx.Node) -> list[int]:
    return [hinted_shape(seed.args[at])[dim] for at, dim in long_dims(seed)]


def reached(seed: fx.Node) -> list[fx.Node]:
    """The ops that read the seed's result while it is still large."""
    least = numel(seed) / 2 if kind(seed) == "product" else math.prod(_pair(seed))
    found: dict[fx.Node, None] = {}
    waiting = deque([seed])
    while waiting and len(found) < _FARTHEST:
        source = waiting.popleft()
        for user in source.users:
            if user not in found and not _is_table(source, user):
                found[user] = None
                adds_bias = kind(user) == "product" and source not in matrices(user)
                if (adds_bias or kind(user) not in (None, "product")) and numel(user) >= least:
                    waiting.append(user)
    return list(found)


def _is_table(source: fx.Node, user: fx.Node) -> bool:
    """Scores may be looked up in a product of each query with a fixed number of positions."""
    if (
        kind(user) != "lookup"
        or op_name(user) == "index_select"
        or user.args[0] is not source
        or len(hinted_shape(user)) < 2
    ):
        return False
    (rows, columns), looked_up = [0, *hinted_shape(source)][-2:], hinted_shape(user)[-2:]
    return numel(user) > numel(source) or (rows != columns and looked_up == [rows, rows])


def origin(node: fx.Node) -> fx.Node:
    while kind(node) in ("view", "move") or op_name(node) == "_to_copy":
        node = node.all_input_nodes[0]
    return node


def product_seeds(graph: fx.Graph, parameters: Container[fx.Node]) -> list[Seed]:
    seeds = []
    for node in graph.nodes:
        if kind(node) != "product" or len(shape := hinted_shape(node)) < 2 or None in shape:
            continue
        (rows, columns), depth = shape[-2:], hinted_shape(matrices(node)[0])[-1]
        is_grouped = len(shape) == 3 and numel(origin(matrices(node)[1])) < numel(matrices(node)[1])
        is_long_cache = len(shape) == 3 and _grown(node, -1) >= _LONG_CACHE
        if (
            columns < 2
            or (rows < 2 and not is_grouped and not (is_long_cache and _is_attended(reached(node))))
            or not depth
            or not numel(node)
            or not node.meta["val"].is_floating_point()
        ):
            continue
        users = reached(node)
        if any(_is_table(source, user) for source in (node, *users) for user in source.users):
            continue
        normalised = any(op_name(user) in _NORMALISERS for user in users)
        weights = [side for side in matrices(node) if origin(side) in parameters]
        if weights:  # a vocabulary or learned queries, not a projection
            width = columns if weights[-1] is matrices(node)[1] else rows
            if (normalised and width > 4 * depth) or (width >= _FEWEST_PAIRED and _is_attended(users)):
                seeds.append(Seed(node, False))
            continue
        widest, shorter = depth * (1 if len(shape) == 3 else _WIDEST_MLP), min(_grown(node, -2), _grown(node, -1))
        expands = min(rows, columns) > widest
        may_grow = shorter > widest or all(isinstance(size, torch.SymInt) for size in node.meta["val"].shape[-2:])
        unlike_mlp = len(shape) == 3 or depth < min(shorter, _WIDEST_HEAD + 1)
        if normalised or may_grow or (unlike_mlp and _is_contracted(users)):
            seeds.append(Seed(node, expands or (normalised and len(shape) == 3)))
    # A product that only feeds the operand of a seed is a projection, whatever its shape.
    evident = {seed.node for seed in seeds if seed.evident}
    return [
        seed
        for seed in seeds
        if seed.evident or not any(user in evident and _grows(seed.node, user) for user in reached(seed.node))
    ]


def broadcast_seeds(graph: fx.Graph, tracked: Container[fx.Node], inlined: Container[fx.Node]) -> list[Seed]:
    """Elementwise ops that pair every row with every column, and that are no mere bias of another region.

    A mask that a region recomputes must not be stored to count its entries either.
    """
    seeds = []
    for node in graph.nodes:
        if (
            op_name(node) in _OF_MASKS
            and node.args[0] in inlined
            and len(hinted_shape(node.args[0])) > 1
            and min(_grown(node.args[0], dim) for dim in (-2, -1)) >= _FEWEST_PAIRED
        ):
            seeds.append(Seed(node, False))
        if kind(node) != "pointwise" or node in tracked or node in inlined or not numel(node):
            continue
        shorter = min((_grown(node.args[at], dim) for at, dim in long_dims(node)), default=0)
        if not getattr(node.meta["val"], "is_floating_point", bool)() or shorter < _FEWEST_PAIRED:
            continue
        users = reached(node)
        is_operand = any(user in tracked for user in users)
        if not is_operand and any(kind(user) in ("reduction", "product") for user in users):
            seeds.append(Seed(node, any(op_name(user) in _NORMALISERS for user in users)))
    return seeds


def _is_contracted(users: list[fx.Node]) -> bool:
    return any(kind(user) == "product" for user in users)


def _is_attended(users: list[fx.Node]) -> bool:
    return any(op_name(user) in _SOFTMAXES for user in users) and _is_contracted(users)


def _grows(first: fx.Node, second: fx.Node) -> bool:
    """Dynamic sizes are compared as they are, so that Dynamo traces again if the answer changes."""
    is_normalised = any(op_name(user) in _NORMALISERS for user in reached(second))
    return is_normalised or bool(_example(second).numel() > _example(first).numel())
