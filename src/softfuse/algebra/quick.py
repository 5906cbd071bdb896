"""Chooses the functions of scores that a GPU may find to 18 bits, where half precision has left eager 8 or 11.

The library's routines branch, and its division calls a subroutine. Either keeps ptxas from finishing one score before
it starts the next, so every intermediate tile takes registers. `emit/triton/functions.py` has routines that do neither.
"""

from __future__ import annotations

import math

from softfuse.algebra.factors import as_matrix_product, stored_dtypes
from softfuse.algebra.inverses import INVERSES
from softfuse.ir.nodes import FINE, FLOAT, HALVES, OF_NORMAL, QUICK, Node, const, rebuild, with_precision
from softfuse.ir.program import Program, reads_a_cotangent
from softfuse.ir.ties import jumps
from softfuse.ir.transform import walk

# These are exact on many whole numbers, which a product of whole numbers may rely on.
_OFTEN_EXACT = ("div", "sqrt", "pow", "log", "log2")
_PERIODIC = ("sin", "cos")
_FUNCTIONS = (*_OFTEN_EXACT, *_PERIODIC, *INVERSES, "expm1", "log1p", "tanh", "logsigmoid", "erf", "atan")


def multiplies_only_halves(program: Program) -> bool:
    products = [x for x in map(as_matrix_product, walk(program.values)) if x]
    sides = [(side, x.feature) for x in products for side in (x.left, x.right) if not side.is_large]
    return bool(sides) and all(stored_dtypes(*side) <= {*HALVES} for side in sides)


def fine_under_jumps(program: Program) -> Program:
    """A bucket such as `log(distance).long()` must be eager's. Marked before differentiation, for both passes."""
    nodes = walk(program.values)
    beneath = set(walk(x for x in nodes if jumps(x) or x.op in ("max", "argmax", "rowwise", "ranking")))
    new: dict[Node, Node] = {}
    for node in nodes:
        new[node] = rebuild(node, (new[x] for x in node.args))
        if node in beneath and _may_be_quick(node) and (node.op in _OFTEN_EXACT or not node.inexact):
            new[node] = with_precision(new[node], FINE)
    return program.with_values([new[x] for x in program.values])


def quicken(node: Node) -> Node | None:
    """A gradient has no last bit to keep, so it may also be multiplied by a reciprocal."""
    if not _may_be_quick(node):
        return None
    a, b = node.args[0], node.args[-1]
    if node.op == "div" and b.is_large and is_never_denormal(b) and reads_a_cotangent(a):
        return a * (1 / b)
    return _quick(node)


def _quick(node: Node) -> Node:
    return with_precision(node, OF_NORMAL if is_never_denormal(node.args[-1]) else QUICK) if node.args else node


def _may_be_quick(node: Node) -> bool:
    if node.op not in _FUNCTIONS or node.attr or node.dtype != FLOAT or not node.is_large:
        return False
    return node.inexact or node.op not in _PERIODIC  # a timestamp is huge, and every bit of it counts


def is_never_denormal(node: Node) -> bool:
    """Whether it is 0, or else above 2^-120 in size. A sum cannot cancel to less than its constant's last place."""
    if node.op in ("neg", "abs"):
        return is_never_denormal(node.args[0])
    if node.op == "cast":
        return not node.args[0].dtype.is_floating_point
    numbers = [x.number for x in node.args if x.number]
    if node.op in ("add", "sub"):
        return any(abs(x) > 1e-28 for x in numbers)
    if node.op in ("maximum", "at_least"):
        return any(x > 1e-28 for x in numbers)
    if node.op == "mul" and any(abs(x) >= 1 for x in numbers):
        return all(map(is_never_denormal, node.args))
    return node.op == "sqrt" or abs(node.number or 0) > 1e-28


def power_by_logarithm(node: Node) -> Node | None:
    """|a|^b = exp2(b * log2|a|). What depends on one side alone is then found once, and to full precision."""
    if node.op != "pow" or node.attr not in (QUICK, OF_NORMAL):
        return None
    a, b = node.args
    size, is_whole = a.apply("abs"), b.apply("eq", b.apply("floor"))
    logarithm = size.apply("log2")
    exponent = b * (_quick(logarithm) if a.is_large else logarithm)
    if not 0 < abs(b.number or 0) < math.inf:
        exponent = (b.apply("eq", 0) | size.apply("eq", 1)).where(0, exponent)
    sign = is_whole.where((b * 0.5).apply("floor").apply("eq", b * 0.5).where(const(1, FLOAT), -1), math.nan)
    return exponent.apply("exp2") * ((a < 0) & (is_whole | (a > -math.inf))).where(sign, 1)
