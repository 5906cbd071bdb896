"""Seeds that are no sign of attention, but whose large values are made from small ones and only ever reduced.

They are such as a sigmoid loss over all pairs, a search for neighbours, or a count of the pairs that are in order.
"""

from __future__ import annotations

import bisect
from collections.abc import Container

from torch import fx

from softfuse.frontend.inlining import Inlining
from softfuse.frontend.seeds import FARTHEST, Seed, is_float, kind, matrices, op_name, paired_from, reached
from softfuse.frontend.sizes import FULL_GROWN, example_of, grown, hinted_shape, now_or_guarded, numel

_FEWEST_SCORES = 2**16  # fewer are not worth a kernel's build
_FOR_DISTANCES = 4  # they are found in float64, at twice eager's time, so they must spare more memory


def enclosed_seeds(graph: fx.Graph, taken: Container[fx.Node]) -> list[Seed]:
    lengths = {x: length for x in graph.nodes if x not in taken and (length := _large_from(x)) is not None}
    users_of = {node: reached(node) for node in lengths}
    users_of = {node: users for node, users in users_of.items() if _only_reduce(users)}
    born, inlining = {*users_of}.union(*users_of.values()), Inlining()

    def reads_nothing_large(node: fx.Node) -> bool:
        others = (x for user in users_of[node] for x in user.all_input_nodes if x not in born)
        return all(inlining.stored(x) * 8 < numel(node) for x in others)

    found = (x for x in users_of if reads_nothing_large(x))
    return [Seed(x, False) for x in found if now_or_guarded(lengths[x], example_of(x).shape)]


def _large_from(node: fx.Node) -> int | None:
    """The least length of its dynamic sizes for which an op expands enough, and 0 if it does now."""
    if kind(node) == "pointwise" and numel(node) and not is_float(node):
        return paired_from(node)
    if kind(node) != "product" or len(hinted_shape(node)) < 2 or not numel(node) or not is_float(node):
        return None

    def expands(length: int) -> bool:
        (rows, columns), depth = grown(node, length)[-2:], grown(matrices(node)[0], length)[-1]
        operands = (rows + columns) * depth * (_FOR_DISTANCES if "dist" in op_name(node) else 1)
        return bool(depth) and rows * columns > max(operands, _FEWEST_SCORES)

    return bisect.bisect_left(range(FULL_GROWN), True, key=expands) if expands(FULL_GROWN) else None


def _only_reduce(users: list[fx.Node]) -> bool:
    kinds = {kind(x) for x in users if not op_name(x).startswith("sym_")}
    return "reduction" in kinds and kinds.isdisjoint((None, "product")) and len(users) < FARTHEST
