"""Writes sums that wait for another reduction as moments, which do not.

With u = s - shift, a moment is the sum of `weight * u**degree * exp(rate * u)`. `online.py` shows how moments
follow a shift that moves.

Nothing is multiplied out unless it is near 0 where its weight counts, since the parts would be large and cancel. So
other scores stay beside their own pivot, and the difference of two logarithms of softmaxes stays in one sum.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from softfuse.algebra.detaching import attached
from softfuse.algebra.factors import as_matrix_product, factors
from softfuse.ir.axes import Axis
from softfuse.ir.nodes import Node, const, reduce, sum_over
from softfuse.ir.transform import dependents, frontier, walk

SHIFTS = ("pivot", "centre")
_MOST_MOMENTS = 6


class Moment(NamedTuple):
    """One of degree 1 may have a `base` in place of u: a sum of some scores, each less its pivot and times a number."""

    weight: Node
    degree: int = 0
    rate: float = 0.0
    base: Node | None = None

    def term(self, u: Node) -> Node:
        """The exponential comes first: where a mask makes it 0, a power of `u` may overflow."""
        exponential = (u * self.rate).apply("exp") if self.rate else const(1, u.dtype)
        return functools.reduce(Node.__mul__, [self.base or u] * self.degree, exponential) * self.weight

    def of_degree(self, degree: int) -> Moment:
        return Moment(self.weight, degree, self.rate)

    @property
    def differences(self) -> list[Node]:
        """Those that make up its base."""
        return frontier([self.base], lambda x: x.op == "sub" and x.args[1].op == "pivot") if self.base else []


# A term as a sum of moments' terms, each times a coefficient that is constant along the summed axes.
Expansion: TypeAlias = dict[Moment, Node]


def _sum(pairs: Iterable[tuple[Moment, Node]]) -> Expansion:
    total: Expansion = {}
    for moment, coefficient in pairs:
        total[moment] = total[moment] + coefficient if moment in total else coefficient
    return total


def expand(term: Node, over: frozenset[Axis], difference: Node, shift: Node) -> Expansion | None:
    """Expand about `shift`, given the node `difference` = s - something. None where there is no safe way."""
    one = const(1, term.dtype)
    waiting = dependents([term], lambda node: node.reduces_large and node.over == over)
    found: dict[Node, Expansion | None] = {}
    for node in walk([term], lambda node: node in waiting and not node.axes.isdisjoint(over)):
        if node.dtype != term.dtype:
            found[node] = None
        elif node.axes.isdisjoint(over):
            found[node] = {Moment(one): node}
        elif node is difference:
            found[node] = _about(shift, node.args[1], one)
        elif shift.op == "pivot" and (own := _about_a_pivot(node, over, shift)):
            found[node] = own
        elif node not in waiting:
            found[node] = {Moment(node): one}
        elif node.op in ("add", "sub") and all((x in waiting) == x.axes.isdisjoint(over) for x in node.args):
            found[node] = None  # less a statistic that may be far from their pivot
        else:
            args = [expansion for arg in node.args if (expansion := found[arg])]
            combined = _combine(node.op, args, one) if len(args) == len(node.args) else None
            found[node] = combined and _with_one_base(combined, shift.args[0] - shift)
    return found[term]


def _about(shift: Node, statistic: Node, sign: Node, base: Node | None = None) -> Expansion:
    """s - statistic = (s - shift) + (shift - statistic), times the sign."""
    one = const(1, sign.dtype)
    offset = {} if statistic is shift else {Moment(one): (shift - statistic) * sign}
    return {Moment(one, 1, base=base): sign, **offset}


def _about_a_pivot(node: Node, over: frozenset[Axis], shift: Node) -> Expansion | None:
    """For some scores less their maximum or their log-sum-exp, or the other way round."""
    if node.op != "sub":
        return None
    one = const(1, node.dtype)
    for (scores, statistic), sign in ((node.args, one), (node.args[::-1], -one)):
        pivot = _shift_for(scores, statistic, over)
        if pivot and is_near_maximum(attached(statistic), attached(scores)):
            return _about(pivot, statistic, sign, base=None if pivot is shift else scores - pivot)
    return None


def is_near_maximum(statistic: Node, scores: Node) -> bool:
    if statistic.op == "where":
        return all(is_near_maximum(x, scores) for x in statistic.args[1:])
    if statistic.op == "add":
        other, logarithm = sorted(statistic.args, key=lambda x: x.op == "log")
        return logarithm.op == "log" and is_near_maximum(other, scores)
    return statistic.op in ("max", "pivot") and statistic.args[0] is scores


def _with_one_base(expansion: Expansion, u: Node) -> Expansion:
    """Scores that are nearly equal cancel before they are summed, as in eager."""
    linear = {x: c for x, c in expansion.items() if (x.weight.number, x.degree, x.rate) == (1, 1, 0) and c.number}
    if len(linear) < 2:
        return expansion
    base, *others = ((x.base or u) * c for x, c in linear.items())
    for term in others:
        base = base - term.args[0] if term.op == "mul" and term.args[1].number == -1 else base + term
    one = const(1, u.dtype)
    return {Moment(one, 1, base=base): one, **{x: c for x, c in expansion.items() if x not in linear}}


def _combine(op: str, args: list[Expansion], one: Node) -> Expansion | None:
    a, b = args[0], args[-1]
    unweighted = all(moment.weight is one for moment in (*a, *b))
    match op:
        case "add":
            return _sum([*a.items(), *b.items()])
        case "sub" | "neg":
            return _sum([*(a.items() if op == "sub" else ()), *((moment, -c) for moment, c in b.items())])
        # Multiplying out two differences cancels badly unless both are about the shift.
        case "mul" if unweighted or min(len(a), len(b)) == 1:
            product = _sum(
                (Moment(x.weight * y.weight, x.degree + y.degree, x.rate + y.rate, x.base or y.base), a[x] * b[y])
                for x, y in itertools.product(a, b)
            )
            return None if any(x.base and x.degree > 1 for x in product) else product
        case "div" if len(b) == 1 and (y := next(iter(b))) == Moment(y.weight):
            return {x._replace(weight=x.weight / y.weight): c / b[y] for x, c in a.items()}
        case "exp" | "exp2" if set(a) <= {Moment(one), Moment(one, 1)} and Moment(one, 1) in a:
            slope = a[Moment(one, 1)].number
            if slope is not None and slope > 0:
                rate = slope * (1 if op == "exp" else math.log(2))
                return {Moment(one, 0, rate): a[Moment(one)].apply(op) if Moment(one) in a else one}
    return None


def _shift_for(scores: Node, subtracted: Node, over: frozenset[Axis]) -> Node | None:
    """For s - f(max(s)) a pivot of s, and for s - f(sum(s)) a centre."""
    if not scores.is_large or not subtracted.axes.isdisjoint(over):
        return None
    if subtracted.op in SHIFTS and subtracted.args[0] is scores and subtracted.over == over:
        return subtracted
    plain = attached(scores)
    reductions = [x for x in walk([attached(subtracted)]) if x.over == over]
    if any(x.op in ("max", "pivot") and x.args[0] is plain for x in reductions):
        return reduce("pivot", scores, over)
    if any(x.op == "sum" and x.args[0] in (plain, *factors(plain)) for x in reductions):
        return reduce("centre", scores, over)
    return None


def expansions(node: Node) -> Iterable[tuple[Node, Expansion]]:
    """Each shift about which a sum is made of moments."""
    for difference in (x for x in walk(node.args, lambda x: not x.axes.isdisjoint(node.over)) if x.op == "sub"):
        shift = _shift_for(difference.args[0], difference.args[1], node.over)
        expansion = shift and expand(node.args[0], node.over, difference, shift)
        if not shift or not expansion or len(expansion) > _MOST_MOMENTS:
            continue
        # About a pivot, only an exponential forgets the masked scores that came before a real one.
        # A centre is the mean of all scores, and may lie far from those that a weight picks out.
        if all(
            moment.rate if shift.op == "pivot" else not moment.rate and moment.weight.number == 1
            for moment in expansion
        ):
            yield shift, expansion


def write_as_moments(node: Node) -> Node | None:
    """sum_j(f(s_j - g(max s, ...))) = the sum of c_k * moment_k, where f is a polynomial times an exponential."""
    if node.op != "sum" or not node.dtype.is_floating_point or not node.reduces_large:
        return None
    for shift, expansion in expansions(node):
        if [c.number for c in expansion.values()] == [1]:
            return None
        if len(expansion) == 1 or not as_matrix_product(node):  # a second pass costs less than more products
            u = shift.args[0] - shift
            terms = (sum_over(moment.term(u), node.over) * c for moment, c in expansion.items())
            return functools.reduce(Node.__add__, terms)
    return None
