"""Rules for weights that are set to 0 after their normaliser, which would otherwise need a sweep before them."""

from __future__ import annotations

import functools
import math
from collections.abc import Container

from softfuse.algebra.detaching import detached
from softfuse.algebra.factors import factors, split, unrounded, weight_factors
from softfuse.algebra.shifts import maximum_in
from softfuse.algebra.sums import reductions_behind
from softfuse.ir.axes import Axis
from softfuse.ir.nodes import FALSE, TRUE, Node, const, reduce, sum_over
from softfuse.ir.program import Program


def with_normalisers_outside_masks(program: Program) -> Program:
    """Only for the weights of products. A sum that picks one score out must keep its bits."""
    program = program.rewritten(_ask_the_denominator)
    masked = {x for x in weight_factors(program.values) if x.op == "where"}
    return program.rewritten(functools.partial(_lift_out_of_mask, masked)) if masked else program


def _ask_the_denominator(node: Node) -> Node | None:
    """A softmax is never infinite, and is NaN just where its denominator is not positive."""
    if node.op not in ("eq", "ne"):
        return None
    tested, other = node.args
    weight = unrounded(tested.args[0] if tested.op == "abs" else tested)
    term, total = weight.args if weight.op == "div" and weight.is_large else (weight, weight)
    if total.op != "sum" or total.args[0] is not term or not _is_at_most_one(term, total.over):
        return None
    is_equal = total > 0 if other is tested else FALSE if other.number in (math.inf, -math.inf) else None
    return is_equal and (is_equal if node.op == "eq" else ~is_equal)


def _lift_out_of_mask(masked: Container[Node], node: Node) -> Node | None:
    """sum_j(where(c, e * w / l, 0) * v) = where(a, sum_j(e * where(c, w, 0) / where(a, l, 1) * v), 0), a = any_j(c).

    `e`, if there is one, is an exponential about its pivot, which is NaN only in a row where all are. The last 0 is
    NaN if a factor of the row makes it so. Whether `l` may then leave the sum is for `sums.py` to say.
    """
    candidates = factors(node.args[0]) if node.op == "sum" and node.reduces_large else ()
    return next(filter(None, (_lifted(node, x) for x in candidates if x in masked)), None)


def _lifted(total: Node, weights: Node) -> Node | None:
    def is_of_row(node: Node) -> bool:
        return bool(node.axes) and node.axes.isdisjoint(total.over)

    outside = split(total.args[0], lambda x: x is weights)
    shown, inner = _without_masks(weights, total.over)
    normaliser = split(inner, lambda x: x.axes.isdisjoint(total.over) and bool(reductions_behind([x])))
    exponentials = split(normaliser.kept, lambda x: _is_at_most_one(x, total.over))
    only_multiply = outside.numerator is weights and outside.denominator.number == exponentials.denominator.number == 1
    if not only_multiply or shown is TRUE or exponentials.kept is inner:
        return None

    along, others = shown.axes & total.over, exponentials.kept
    shows_any = reduce("max", shown, along) if along else shown
    gate = others if others.number == 1 and not along else shown.where(others, const(0, total.dtype))
    of_row = split(outside.kept, is_of_row)
    term = exponentials.numerator * gate * of_row.kept
    for _, times, by in (normaliser, of_row):
        term = term * shows_any.where(times, 1) / shows_any.where(by, 1)
    return shows_any.where(sum_over(term, total.over), detached(of_row.numerator * 0 / of_row.denominator))


def _without_masks(weights: Node, over: frozenset[Axis]) -> tuple[Node, Node]:
    """(c, x), such that the weights are where(c, x, 0)."""
    shown = TRUE
    while (weights := unrounded(weights)).op == "where":
        condition, yes, no = weights.args
        if 0 not in (yes.number, no.number) or (reductions_behind([condition]) and not condition.axes.isdisjoint(over)):
            break
        shown, weights = (shown & condition, yes) if no.number == 0 else (shown & ~condition, no)
    return shown, weights


def _is_at_most_one(node: Node, over: frozenset[Axis]) -> bool:
    """Whether it is exp(s - pivot(s)) along these axes."""
    shift = maximum_in(node, over)
    return shift is not None and shift.op == "pivot"
