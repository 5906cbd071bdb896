"""One-pass forms of reductions, including those that depend on a running shift.

When the shift moves so that u grows by D, the moments A_k of one weight and rate become
exp(rate * D) * sum_i(C(k, i) * D**(k - i) * A_i).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import torch

from softfuse.algebra.factors import as_matrix_product, factors, group_matrix_product
from softfuse.algebra.moments import SHIFTS, Moment, expansions
from softfuse.ir.axes import Axis
from softfuse.ir.nodes import BOOL, Node, const, lowest, rebuild, reduce, var, with_precision
from softfuse.ir.transform import frontier, replace

Values: TypeAlias = Mapping[Node, Node]
_MODERATE = 1e3  # which float16 holds too


def as_moment(node: Node) -> tuple[Node, Moment] | None:
    """The shift and the moment, if the node is exactly one moment."""
    for shift, expansion in expansions(node) if node.op == "sum" else ():
        if [c.number for c in expansion.values()] == [1]:
            return shift, next(iter(expansion))
    return None


def followed_shifts(node: Node) -> set[Node]:
    """If the node is a moment, those in whose sweep it can be found."""
    found = as_moment(node)
    return {found[0], *(x.args[1] for x in found[1].differences)} if found else set()


@dataclass(frozen=True)
class Recurrence:
    """How to reduce block by block. Every mapping is keyed by the state's variables.

    In `step`, a reduction over `over` covers one block only, and a variable is the state before that block.
    `merge` joins the state of two disjoint ranges; the second one's variables are in `other`.
    `finish` gives the variable that holds each reduction in the end.
    """

    over: frozenset[Axis]
    init: Values
    step: Values
    other: Values
    merge: Values
    finish: Values


def derive_recurrence(
    over: frozenset[Axis], reductions: Iterable[Node], moments: Mapping[Node, tuple[Node, Moment]]
) -> Recurrence:
    """The recurrence for reductions over the same axes, of which `moments` follow a shift among them."""
    states = _States(list(reductions), dict(moments))
    step = states.joined(None)
    # Moments are summed about the shift as it is after this block.
    moved = {node: step[node] for node in states.mine if node.op in SHIFTS}
    for node in states.moments:
        step[node] = states.rebased(node, states.mine, moved) + replace([node], moved)[0]
    merge = states.joined(states.theirs)
    moved = {node: merge[node] for node in moved}
    for node in states.moments:
        merge[node] = states.rebased(node, states.mine, moved) + states.rebased(node, states.theirs, moved)

    def by_variable(values: Values) -> Values:
        return {variable: values[node] for node, variable in states.mine.items()}

    init = {node: _identity(node) for node in states.mine}
    return Recurrence(
        over, by_variable(init), by_variable(step), by_variable(states.theirs), by_variable(merge), states.mine
    )


def _identity(node: Node) -> Node:
    if node.op == "pivot":
        return const(torch.finfo(node.dtype).min, node.dtype)
    # An argmax starts at 0, which it is for a row of -inf. So a block of -inf changes nothing, and can be skipped.
    return lowest(node.dtype) if node.op == "max" else const(0, node.dtype)


def companion(node: Node) -> Node | None:
    """The reduction that must be kept beside this one: an index needs its maximum, and a mean its count."""
    if node.op == "argmax":
        return reduce("max", node.args[0], node.over, node.args[1])
    return reduce("sum", const(1, node.dtype), node.over) if node.op == "centre" else None


def cleared(state: Node, factor: Node) -> Node:
    """0 where the factor is, since an infinite state times 0 would be NaN."""
    return factor.apply("eq", 0).where(0, state)


def _may_overflow(total: Node, moment: Moment) -> bool:
    """Whether the sum may be infinite while its row has met only scores under a finite mask.

    Their exponentials are then 1, and what those multiply may be huge, as in `p * s`.
    """
    product = as_matrix_product(total)

    def is_moderate(part: Node) -> bool:
        is_matrix = product is not None and product.width in part.axes
        return part.dtype == BOOL or is_matrix or (part.number is not None and abs(part.number) <= _MODERATE)

    parts = frontier(factors(moment.weight), lambda x: x.op not in ("where", "cast", "narrow"))
    return moment.base is not None or not all(map(is_moderate, parts))


class _States:
    def __init__(self, reductions: list[Node], moments: dict[Node, tuple[Node, Moment]]) -> None:
        self.moments = moments
        self.by_moment = {key: node for node, key in moments.items()}
        for node, (shift, moment) in list(moments.items()):
            for lower in map(moment.of_degree, range(moment.degree)):
                if (shift, lower) not in self.by_moment:
                    extra = reduce("sum", lower.term(shift.args[0] - shift), node.over)
                    if grouped := group_matrix_product(extra):
                        extra = rebuild(grouped, [with_precision(grouped.args[0], node.args[0].attr)])
                    self.by_moment[shift, lower] = extra
                    if lower.degree or lower.rate:
                        moments[extra] = (shift, lower)
        nodes = dict.fromkeys([*reductions, *filter(None, map(companion, reductions)), *self.by_moment.values()])
        self.mine = {node: self._variable(node, "") for node in nodes}
        self.theirs = {node: self._variable(node, "other_") for node in nodes}

    @staticmethod
    def _variable(node: Node, prefix: str) -> Node:
        name = node.label and node.label.name
        return var(prefix + (name or {"sum": "total", "max": "top"}.get(node.op, node.op)), node.axes, node.dtype)

    def joined(self, theirs: Values | None) -> dict[Node, Node]:
        """Each state but the moments, joined with another state or, given None, with one block."""
        result = {}
        for node, a in self.mine.items():
            b, beside = theirs[node] if theirs else self.in_block(node), companion(node)
            if beside is None:
                result[node] = a + b if node.op in ("sum", "scatter") else a.apply("maximum", b)
                continue
            x, y = self.mine[beside], theirs[beside] if theirs else beside
            if node.op == "argmax":
                x_nan, y_nan = x.apply("ne", x), y.apply("ne", y)
                tied = x.apply("eq", y) | (x_nan & y_nan)
                result[node] = tied.where(a.apply("minimum", b), ((y > x) | y_nan).where(b, a))
            else:
                gap = (b - a) * y if theirs else reduce("sum", node.args[0] - a, node.over)
                result[node] = a + gap / (x + y).apply("maximum", 1)
        return result

    def in_block(self, node: Node) -> Node:
        """A block's maximum serves as its pivot, where both are wanted."""
        if node.op != "pivot":
            return node
        maxima = (x for x in self.mine if x.op == "max" and (x.args[0], x.over) == (node.args[0], node.over))
        # A pivot may ignore a NaN among the scores, if a sum that is never cleared keeps it.
        are_cleared = [_may_overflow(x, moment) for x, (shift, moment) in self.moments.items() if shift is node]
        return next(maxima, reduce("max", node.args[0], node.over) if are_cleared and all(are_cleared) else node)

    def rebased(self, node: Node, state: Values, moved: Values) -> Node:
        shift, moment = self.moments[node]
        growth = state[shift] - moved[shift]
        factor = (growth * moment.rate).apply("exp") if moment.rate else const(1, node.dtype)
        lower = (self.by_moment[shift, moment.of_degree(degree)] for degree in range(moment.degree))
        by_degree = [state[x] for x in (*lower, node)]
        if _may_overflow(node, moment):
            by_degree = [cleared(x, factor) for x in by_degree]
        terms = [by_degree[-1] * factor]
        if moment.base:  # which is linear in its differences, and grows as they do
            lower_sum, bottom = by_degree[0] * factor, torch.finfo(node.dtype).min
            growths = {x: (state[x.args[1]] - moved[x.args[1]]).apply("maximum", bottom) for x in moment.differences}
            return terms[0] + replace([moment.base], {x: lower_sum * y for x, y in growths.items()})[0]
        for degree in reversed(range(moment.degree)):
            # The exponential comes first: where the growth is huge it is 0, and the product must be too.
            factor = factor * growth.apply("maximum", torch.finfo(node.dtype).min)
            terms.append(by_degree[degree] * (factor * math.comb(moment.degree, degree)))
        return functools.reduce(Node.__add__, terms)
