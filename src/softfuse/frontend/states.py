"""Tells the state of a linear attention from scores.

Both are a product of two matrices that a third one reads. But a state is a running sum over steps or chunks, and a
kernel would compute all the earlier terms again for each, in quadratic time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from torch import fx

from softfuse.frontend.seeds import Seed, is_normalised, kind, matrices, op_name, reached
from softfuse.frontend.sizes import example_of, hinted_shape, is_less

_MOST_STEPS = 4
_MOST_HEADS = 16  # a longer batch dimension with a running sum is likelier to be time
_WIDEST_STATE = 512
_CHEAP_TO_STORE = 4  # times its operands


def without_states(seeds: Sequence[Seed]) -> list[Seed]:
    users = {seed.node: reached(seed.node) for seed in seeds}
    states = {x for x in _carried(users) if _is_small(x) or _may_be_a_state(x, users[x])}
    states |= {x for x, own in users.items() if any(_sums_steps(y, x) for y in own) and _may_be_a_state(x, own)}
    return [seed for seed in seeds if seed.node not in states]


def _carried(users: dict[fx.Node, list[fx.Node]]) -> set[fx.Node]:
    """The terms of a sum that a loop adds to, and reads, again and again."""
    readers = {seed: [x for x in own if kind(x) in ("product", "reduction")] for seed, own in users.items()}
    terms: dict[fx.Node, frozenset[fx.Node]] = defaultdict(frozenset)
    for seed, own in readers.items():
        for reader in own:
            terms[reader] |= {seed}
    sums = ({terms[reader] for reader in own} for own in readers.values())
    growing = (steps for steps in sums if len({*map(len, steps)}) > _MOST_STEPS)  # unlike a term that layers share
    return {seed for steps in growing for step in steps for seed in step}


def _may_be_a_state(seed: fx.Node, users: list[fx.Node]) -> bool:
    if is_normalised(users) or None in hinted_shape(seed):
        return False
    return not any(is_less(_WIDEST_STATE, size) for size in example_of(seed).shape[-2:])


def _sums_steps(node: fx.Node, seed: fx.Node) -> bool:
    """Whether it is a running sum along a batch dimension that is long, or of what is cheap to store."""
    if op_name(node) != "cumsum" or hinted_shape(node)[-2:] != hinted_shape(seed)[-2:]:
        return False
    shape = example_of(node).shape
    dim = int(node.args[1]) % len(shape)  # type: ignore[arg-type]
    return dim < len(shape) - 2 and (_is_small(seed) or is_less(_MOST_HEADS, shape[dim]))


def _is_small(seed: fx.Node) -> bool:
    """Dynamo traces again if the answer changes."""
    if kind(seed) != "product" or None in hinted_shape(seed):
        return False
    (rows, columns), depth = example_of(seed).shape[-2:], example_of(matrices(seed)[0]).shape[-1]
    return not is_less(_CHEAP_TO_STORE * (rows + columns) * depth, rows * columns)
