"""Where the last bit of a score can decide a result.

Every sweep computes the scores anew. If one of them is compared with itself, as a row's maximum or its threshold, all
sweeps of both passes must round alike.
"""

from __future__ import annotations

from collections.abc import Sequence

from softfuse.ir.nodes import Node
from softfuse.ir.ops import OPS
from softfuse.ir.transform import dependents, walk


def ties(roots: Sequence[Node]) -> list[Node]:
    """The nodes whose value or gradient jumps where a score equals something that may be that very score."""
    shifted = dependents(roots, lambda x: x.op in ("pivot", "centre"))

    def picks_a_score(node: Node) -> bool:
        # A sum may have one term. Those of a softmax have more, unless a mask picks one out.
        is_sum = node.op in ("sum", "scatter") and not node.is_large  # a large one is found by the tile that uses it
        has_one_term = is_sum and (node not in shifted or node.args[0].op == "where")
        return (has_one_term or node.op in ("max", "take", "rowwise")) and _holds_scores(node.args[0])

    picked, within_scores = dependents(roots, picks_a_score), set(walk(x for x in walk(roots) if x.is_large))

    def is_tie(node: Node) -> bool:
        if node.op == "max" and len(node.args) == 1:  # its gradient goes to the scores that equal it
            return node in within_scores or not is_detached(node)
        if not (jumps(node) or has_a_kink(node)):
            return False
        has_two_sides = node.is_stepwise or (has_a_kink(node) and len(node.args) > 1)
        # An input may be a score too, from another region.
        return node in picked or (has_two_sides and all(x.op != "const" for x in node.args))

    return [node for node in walk(roots) if any(map(_holds_scores, node.args)) and is_tie(node)]


def jumps(node: Node) -> bool:
    """Whether the last bit of an argument can change the value by more than that. `x != x` only asks for a NaN."""
    if node.op == "cast":
        return node.args[0].dtype.is_floating_point and not node.dtype.is_floating_point
    return node.op == "foreign" or (node.is_stepwise and len(set(node.args)) == len(node.args))


def has_a_kink(node: Node) -> bool:
    return node.op in OPS and OPS[node.op].kinked


def compares_ratios(roots: Sequence[Node]) -> bool:
    """A score over itself is 1, which it need not be times its reciprocal. And a scalar is always truly divided."""
    quotients = (x for x in walk(ties(roots)) if x.op == "div" and x.args[0].inexact)
    return any(not x.axes or (_holds_scores(x.args[0]) and x.args[1].op != "const") for x in quotients)


def is_loose(node: Node) -> bool:
    """Whether this is a large value whose last bits a kernel and PyTorch need not agree on, given its arguments."""
    is_sum = node.op in ("sum", "scan") and node.dtype.is_floating_point
    return node.is_large and (is_sum or node.is_approximate)


def is_detached(node: Node) -> bool:
    return not any(x.op == "load" and x.dtype.is_floating_point for x in walk([node], lambda x: x.op != "detach"))


def _holds_scores(node: Node) -> bool:
    return node.is_large and node.inexact and node.dtype.is_floating_point
