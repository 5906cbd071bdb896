"""Rules that make the exponential of a score cheap: one subtraction, one product, and the hardware's base 2."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from softfuse.ir.nodes import DOUBLE, FINE, FLOAT, ROUGH, Node, const, rebuild, with_precision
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
    while factor := scale_of(x := values.get(x, x)):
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
    if node.attr != ROUGH or not (outer := scale_of(node.args[0])) or not (inner := scale_of(node.args[0].args[0])):
        return None
    x = node.args[0].args[0].args[0]
    is_ordinary = x.op == "sum" and all(1e-6 < abs(scale) < 1e6 for scale in (inner, outer))
    return rebuild(node, [x * (inner * outer)]) if is_ordinary else None


def scale_of(node: Node) -> float | None:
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
