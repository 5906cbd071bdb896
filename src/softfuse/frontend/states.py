"""Tells the state of a linear attention from scores.

Both are a product of two matrices that a third one reads. But a state is a running sum over steps or chunks, and a
kernel would compute all the earlier terms again for each, in quadratic time.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from torch import fx

from softfuse.frontend.seeds import Seed, is_normalised, kind, matrices, op_name, reached
from softfuse.frontend.sizes import example_of, hinted_shape, is_less, numel

_MOST_STEPS = 4
_MOST_HEADS = 16  # a longer batch dimension with a running sum is likelier to be time
_WIDEST_STATE = 512
_CHEAP_TO_STORE = 4  # times its operands


def without_states(seeds: Sequence[Seed]) -> list[Seed]:
    users = {seed.node: reached(seed.node, seed.large) for seed in seeds if numel(seed.node)}
    summed = _carried(users) | {x for x, own in users.items() if any(_sums_steps(y, x) for y in own)}
    states = {x for x in summed if _is_small(x) or _is_narrow(x, users[x])}
    return [seed for seed in seeds if seed.node not in states]


def _carried(users: dict[fx.Node, list[fx.Node]]) -> set[fx.Node]:
    """The terms of a sum that a loop adds to, and reads or collects, again and again."""
    used = {seed: [x for x in own if _is_use(x, seed)] for seed, own in users.items()}
    terms: dict[fx.Node, frozenset[fx.Node]] = defaultdict(frozenset)
    for seed, own in used.items():
        for use in own:
            terms[use] |= {seed}
    sums = ({terms[use] for use in own} for own in used.values())
    growing = (steps for steps in sums if len({*map(len, steps)}) > _MOST_STEPS)  # unlike a term that layers share
    return {seed for steps in growing for step in steps for seed in step}


def _is_use(node: fx.Node, seed: fx.Node) -> bool:
    is_collected = numel(node) == numel(seed) and any(op_name(x) in ("stack", "cat") for x in node.users)
    return is_collected or kind(node) in ("product", "reduction")


def _sums_steps(node: fx.Node, seed: fx.Node) -> bool:
    """Whether it is a running sum along a long batch dimension."""
    if op_name(node) != "cumsum" or not numel(node) or not (shape := hinted_shape(node)):
        return False
    dim = int(node.args[1]) % len(shape)  # type: ignore[arg-type]
    is_batch = math.prod(shape[dim + 1 :]) % math.prod(hinted_shape(seed)[-2:]) == 0
    return is_batch and is_less(_MOST_HEADS, example_of(node).shape[dim])


def _is_narrow(seed: fx.Node, users: list[fx.Node]) -> bool:
    return not is_normalised(users) and not any(is_less(_WIDEST_STATE, n) for n in example_of(seed).shape[-2:])


def _is_small(seed: fx.Node) -> bool:
    """Dynamo traces again if the answer changes."""
    if kind(seed) != "product":
        return False
    (rows, columns), depth = example_of(seed).shape[-2:], example_of(matrices(seed)[0]).shape[-1]
    return not is_less(_CHEAP_TO_STORE * (rows + columns) * depth, rows * columns)
