"""A softmax subtracts its own maximum, so one that was subtracted earlier can go, and its sweep with it."""

from __future__ import annotations

import math
from collections.abc import Callable

from softfuse.algebra.detaching import attached
from softfuse.algebra.factors import as_matrix_product, factors, split
from softfuse.algebra.shifts import maximum_in
from softfuse.ir.axes import Dim
from softfuse.ir.nodes import Node, rebuild
from softfuse.ir.transform import walk

_ABSORBING = -1e30  # no shift of real scores brings them near such a mask


def unshifted(scores: Node, over: Dim) -> Node:
    """Any maximum can go if only masks of -inf have followed it."""

    def passing(node: Node) -> list[int]:
        return [0] if _is_shift(node, over) else _unmasked(node, -math.inf)

    return _under_last_masks(_without_shifts(scores, over, passing, lambda x: True), over)


def peaks_at_zero(scores: Node, over: Dim) -> bool:
    """Whether they are c * (s - max(s)) for a constant c > 0, from which a softmax would only subtract 0."""
    kept, numerator, denominator = split(scores, lambda x: x.number is not None)
    shift = maximum_in(attached(kept).apply("exp"), frozenset(over))
    return shift is not None and 1e-6 < (numerator / denominator).number < 1e6


def _under_last_masks(node: Node, over: Dim) -> Node:
    """Past anything else, it must be that of bare scores: it may have taken a finite mask off a row.

    A finite mask that follows must come last, or another might cancel it.
    """
    for at in _unmasked(node, _ABSORBING):
        return rebuild(node, (*node.args[:at], _under_last_masks(node.args[at], over), *node.args[at + 1 :]))
    return _without_shifts(node, over, lambda x: _passing_a_shift(x, over), _is_bare)


def _without_shifts(
    root: Node, over: Dim, passing: Callable[[Node], list[int]], may_go: Callable[[Node], bool]
) -> Node:
    """Looks into the arguments that `passing` names. `may_go` is asked about the scores that were shifted."""
    new: dict[Node, Node] = {}
    for node in walk([root], lambda x: bool(passing(x))):
        places = passing(node)
        args = [new[x] if at in places else x for at, x in enumerate(node.args)]
        new[node] = args[0] if _is_shift(node, over) and may_go(args[0]) else rebuild(node, args)
    return new[root]


def _passing_a_shift(node: Node, over: Dim) -> list[int]:
    """The arguments that move a whole row of the result by one amount when they move so themselves.

    A scale must not enlarge it, or a bias would lose the bits that subtracting first has kept.
    """
    varying = [at for at, x in enumerate(node.args) if not x.axes.isdisjoint(over)]
    numbers = [abs(x.number) for x in node.args if x.number]
    if node.op in ("mul", "div") and numbers and (node.op, varying) != ("div", [1]):
        return varying if (numbers[0] if node.op == "mul" else 1 / numbers[0]) <= 1 else []
    return varying if node.op in ("add", "sub", "neg") else _unmasked(node, -math.inf)


def _unmasked(node: Node, highest: float) -> list[int]:
    return [at for at in (1, 2) if node.op == "where" and (node.args[3 - at].number or 0) <= highest]


def _is_bare(scores: Node) -> bool:
    """Whether they are a scaled product, which has been rounded at its own size."""
    large = [x for x in factors(scores) if x.is_large]
    return len(large) == 1 and as_matrix_product(large[0]) is not None


def _is_shift(node: Node, over: Dim) -> bool:
    """Whether it subtracts the scores' maximum, or what a log-softmax subtracts after that."""
    if node.op != "sub":
        return False
    scores, shift = map(attached, node.args)
    if not shift.axes.isdisjoint(over):
        return False
    if shift.op == "log":
        total, weight = shift.args[0], scores.apply("exp")
        return total.op == "sum" and total.args[0] is weight and maximum_in(weight, total.over) is not None
    return shift.op in ("max", "pivot") and shift.args[0] is scores
