"""Seeds that choose or weigh the blocks of far larger scores, as the scores of pooled keys do.

Their table is small enough to store. It is not worth a warning, or chunks, or the loss of the region that it serves.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Sequence

from torch import fx

from softfuse.frontend.seeds import FARTHEST, Seed, kind, matrices, op_name, reached
from softfuse.frontend.sizes import example_of, is_less, numel

_SMALLEST_BLOCK = 8


def with_selectors_in_doubt(seeds: Sequence[Seed]) -> list[Seed]:
    users, followers = functools.cache(reached), functools.cache(_followers)

    def serves(node: fx.Node, scores: fx.Node) -> bool:
        if not 0 < numel(node) * _SMALLEST_BLOCK <= numel(scores):
            return False
        if followers(node).isdisjoint((*users(scores), *matrices(scores))):  # a mask, or the keys that it gathers
            return False
        return not is_less(example_of(scores).numel(), example_of(node).numel() * _SMALLEST_BLOCK)  # which is guarded

    return [Seed(x.node, False, needs_kernel=True) if any(serves(x.node, y.node) for y in seeds) else x for x in seeds]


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
