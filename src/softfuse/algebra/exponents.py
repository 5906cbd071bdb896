"""Rules that make the exponential of a score cheap: one subtraction, one product, and the hardware's base 2."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from softfuse.ir.nodes import DOUBLE, FINE, FLOAT, ROUGH, Node, const, labelled, rebuild, reduce, with_precision
from softfuse.ir.program import Program
from softfuse.ir.transform import walk

LOG2E = 1 / math.log(2)
# Below this an exponential is exactly 0.
UNDERFLOW = {FLOAT: -104.0, DOUBLE: -746.0}


class Shifted(NamedTuple):
    """exp2((scores - shift) * scale), for a positive constant scale."""

    scores: Node
    shift: Node
    scale: Node


def as_shifted(node: Node, values: Mapping[Node, Node]) -> Shifted | None:
    """`values` has what some variables hold."""
    if node.op != "exp2" or node.dtype != FLOAT or node.attr:
        return None
    x, scale = node.args[0], 1.0
    while factor := _scale(x := values.get(x, x)):
        x, scale = x.args[0], scale * factor
    is_shifted = x.op == "sub" and x.args[0].is_large and 1e-30 < scale < 1e30
    return Shifted(x.args[0], x.args[1], const(scale, FLOAT)) if is_shifted else None


def in_base_two(node: Node, keeps_ties: bool = False) -> Node | None:
    """exp(x) = exp2(x * log2(e)), where x comes from a product and so has been rounded many times already.

    A scale in x joins that constant, but not with ties: a mask may lie between them in some tiles and not in others.
    """
    if node.op != "exp" or node.dtype != FLOAT or node.attr == FINE or not (node.is_large and node.inexact):
        return None
    x = node.args[0]
    if not keeps_ties and x.op == "mul" and 1e-30 < abs(x.args[1].number or 0) < 1e30:
        return (x.args[0] * (x.args[1].number * LOG2E)).apply("exp2")
    return (x * LOG2E).apply("exp2")


def fold_rough_scales(node: Node) -> Node | None:
    """f(x * a * b) = f(x * (a * b)), where f needs so few bits that nothing can rely on the last."""
    if node.attr != ROUGH or not (outer := _scale(node.args[0])) or not (inner := _scale(node.args[0].args[0])):
        return None
    x = node.args[0].args[0].args[0]
    is_ordinary = x.op == "sum" and all(1e-6 < abs(scale) < 1e6 for scale in (inner, outer))
    return rebuild(node, [x * (inner * outer)]) if is_ordinary else None


def _scale(node: Node) -> float | None:
    """The constant by which this multiplies its first argument."""
    number = node.args[1].number if node.op in ("mul", "div") else None
    return 1 / number if number and node.op == "div" else number


def keep_cancellations(program: Program) -> Program:
    """exp(a) - exp(b) is 0 where a = b only if both are found in one way. So if two meet, all keep base e."""
    if not _do_exponentials_meet(program):
        return program
    return program.rewritten(lambda node: with_precision(node, FINE) if node.op == "exp" and not node.attr else None)


def _do_exponentials_meet(program: Program) -> bool:
    """Neither a product of two nor a reassociated sum of many has a last bit to rely on."""
    beneath: dict[Node, frozenset[Node]] = {}
    for node in walk(program.values):
        sides = {beneath[arg] for arg in node.args if beneath[arg] and node.op != "sum"}
        beneath[node] = frozenset([node]) if node.op == "exp" else frozenset().union(*sides)
        if len(sides) > 1 and node.op != "mul" and any(map(in_base_two, beneath[node])):
            return True
    return False


def scales_after_pivots(program: Program) -> dict[Node, Node]:
    """x * c - pivot(x * c) = (x - pivot(x)) * c for a constant c > 0, which then costs nothing beside log2(e).

    The subtraction stays first. Fused with the scaling, it would not give 0 for the largest of huge scores.
    """
    nodes = walk(program.values)
    table: dict[Node, Node] = {}
    for difference in (x for x in nodes if x.op == "sub" and x.args[1].op == "pivot"):
        scores, pivot = difference.args
        plain, scale = _unscaled(scores)
        users = {x for x in nodes if scores in x.args or pivot in x.args}
        is_alone = (
            users == {difference, pivot} and pivot.args[0] is scores and {scores, pivot}.isdisjoint(program.values)
        )
        if (
            is_alone
            and scores.is_large
            and plain is not scores
            and 1e-6 < scale < 1e6
            and not table.keys() & walk([scores])
        ):
            shift = labelled(reduce("pivot", plain, pivot.over), pivot.label)
            table[difference] = labelled((plain - shift) * scale, difference.label)
    return table


def _unscaled(node: Node) -> tuple[Node, float]:
    """Looks through masks of -inf, which any scale leaves as they are."""
    if scale := _scale(node):
        # A finite mask in it could overflow with the scale and not without, or the other way round.
        if node.args[0].op not in ("sum", "tanh"):
            return node, 1
        return node.args[0], scale
    hidden = [x.number == -math.inf for x in node.args[1:]]
    if node.op != "where" or not any(hidden):
        return node, 1
    plain, scale = _unscaled(node.args[1 + hidden[0]])
    branches = (x if is_hidden else plain for x, is_hidden in zip(node.args[1:], hidden, strict=True))
    return rebuild(node, (node.args[0], *branches)), scale
