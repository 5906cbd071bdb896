"""Seeds that choose or weigh the blocks of far larger scores, as the scores of pooled keys do.

Their table is small enough to store. It is not worth a warning, or chunks, or the loss of the region that it serves.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Sequence

from torch import fx

from softfuse.frontend.seeds import FARTHEST, Seed, kind, matrices, op_name, reached
from softfuse.frontend.sizes import example_of, hinted_shape, is_less, numel

_SMALLEST_BLOCK = 8


def with_selectors_in_doubt(seeds: Sequence[Seed]) -> list[Seed]:
    users, followers = functools.cache(reached), functools.cache(_followers)

    def serves(node: fx.Node, scores: fx.Node) -> bool:
        if not 0 < numel(node) * _SMALLEST_BLOCK <= numel(scores):
            return False
        if gathered := [x for x in matrices(scores) if x in followers(node)]:  # and so stored in any case
            return _is_far_smaller(node, gathered[-1])
        is_pooled = 2 * min(hinted_shape(node)[-2:]) <= hinted_shape(scores)[-1]  # and not just shared by heads
        return is_pooled and not followers(node).isdisjoint(users(scores)) and _is_far_smaller(node, scores)

    return [Seed(x.node, False, needs_kernel=True) if any(serves(x.node, y.node) for y in seeds) else x for x in seeds]


def _is_far_smaller(node: fx.Node, other: fx.Node) -> bool:
    """Dynamo traces again if the answer changes."""
    return not is_less(example_of(other).numel(), example_of(node).numel() * _SMALLEST_BLOCK)


def _followers(seed: fx.Node) -> set[fx.Node]:
    """Past a product, it is a layer's result. In a concatenation, it is a part of the scores."""
    found, waiting = set[fx.Node](), deque([seed])
    while waiting and len(found) < FARTHEST:
        for user in waiting.popleft().users:
            is_size = op_name(user).startswith("sym_")
            if user not in found and kind(user) != "product" and op_name(user) != "cat" and not is_size:
                found.add(user)
                waiting.append(user)
    return found
