"""Weights that are a sum, as of two softmaxes. No normaliser can leave their product until that is split."""

from __future__ import annotations

import functools
from collections.abc import Container

from softfuse.algebra.factors import factors, unrounded, weight_factors
from softfuse.algebra.online import followed_shifts
from softfuse.ir.nodes import FINE, Node, rebuild, sum_over, with_precision
from softfuse.ir.program import Program
from softfuse.ir.transform import dependents, frontier, replace, walk

# A third product would cost the forward pass more than the sweep that it saves.
_MOST_PRODUCTS = 2


def term_by_term(program: Program) -> Program:
    """Only for the weights of products, and their own sums. Other differences, as of logarithms, cancel badly."""
    weights = {x for x in weight_factors(program.values) if len(_terms(x)) > 1}
    return program.rewritten(functools.partial(_split_sum, weights)) if weights else program


def without_casts(side: Node) -> Node:
    """Moves the casts of a product's factors out of the way of its sum.

    Terms that were added before a cast may have cancelled, so they are marked never to be rounded apart.
    """
    casts = {x: bare for x in factors(side) if (bare := unrounded(x)) is not x}
    sums = {x for bare in casts.values() for x in factors(bare) if len(_terms(x)) > 1}
    return replace(replace([side], casts), {x: with_precision(x, FINE) for x in sums})[0]


def _split_sum(weights: Container[Node], node: Node) -> Node | None:
    """sum_j((a + b) * v) = sum_j(a * v) + sum_j(b * v)"""
    if node.op != "sum" or not node.reduces_large:
        return None
    summed = [x for x in factors(node.args[0]) if x in weights]
    if len(summed) != 1 or sum(x.is_large for x in _terms(summed[0])) > _MOST_PRODUCTS:
        return None
    terms = _terms(node.args[0])
    sums = (sum_over(without_casts(x), node.over) for x in terms)
    return functools.reduce(Node.__add__, sums) if len(terms) > 1 else None


def _terms(root: Node) -> list[Node]:
    """Those that add up to it. A row's statistic is none, since the scores may lie far closer to it than to 0."""
    found: dict[Node, list[Node]] = {}
    waiting = dependents([root], lambda x: x.reduces_large)
    for node in walk([root], lambda x: x.is_large and x in waiting):
        found[node] = [node]
        if not node.is_large or node not in waiting or node.attr == FINE:
            continue
        if node.op in ("add", "sub") and all(x.is_large or x not in waiting for x in node.args):
            first, second = (found[x] for x in node.args)
            found[node] = [*first, *(-x if node.op == "sub" else x for x in second)]
        elif len(places := [at for at in _linear_in(node) if len(found[node.args[at]]) > 1]) == 1:
            (at,) = places
            found[node] = [rebuild(node, (*node.args[:at], x, *node.args[at + 1 :])) for x in found[node.args[at]]]
        if len(found[node]) > 2 * _MOST_PRODUCTS:
            found[node] = [node]
    return found[root]


def _linear_in(node: Node) -> tuple[int, ...]:
    if node.op == "where":
        return tuple(at for at in (1, 2) if node.args[3 - at].number == 0)
    return {"mul": (0, 1), "div": (0,), "neg": (0,)}.get(node.op, ())


def sweeps_in_turn(program: Program) -> int:
    """How many sweeps must wait for one another. A moment is found in the sweep of its shifts."""
    turns: dict[Node, int] = {}
    for node in (x for x in walk(program.values) if x.reduces_large):
        shifts = followed_shifts(node)
        turns[node] = max((turns[x] + (x not in shifts) for x in frontier(node.args, turns.__contains__)), default=1)
    return max(turns.values(), default=0)
