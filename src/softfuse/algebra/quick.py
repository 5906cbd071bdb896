"""Chooses the functions of large values that a GPU may find to 18 bits, beside products that have 8 or 11.

The library's routines branch, and its division calls a subroutine. Either keeps ptxas from finishing one score before
it starts the next, so every intermediate tile takes registers. `emit/triton/functions.py` has routines that do neither.
"""

from __future__ import annotations

import math

from softfuse.algebra.factors import as_matrix_product, stored_dtypes
from softfuse.algebra.inverses import INVERSES
from softfuse.algebra.tolerances import Tolerance, tolerances
from softfuse.ir.nodes import FINE, FLOAT, HALVES, OF_NORMAL, QUICK, Node, const, rebuild, with_precision
from softfuse.ir.program import Program, reads_a_cotangent
from softfuse.ir.transform import walk

_PERIODIC = ("sin", "cos")
_LOGARITHMS = ("log", "log2")
_OTHERS = ("div", "sqrt", "pow", "log1p", "expm1", "tanh", "logsigmoid", "erf", "atan")
_FUNCTIONS = frozenset({*_PERIODIC, *_LOGARITHMS, *_OTHERS, *INVERSES})


def multiplies_only_halves(program: Program) -> bool:
    products = [x for x in map(as_matrix_product, walk(program.values)) if x]
    sides = [(side, x.feature) for x in products for side in (x.left, x.right) if not side.is_large]
    stored = set().union(*(stored_dtypes(*side) for side in sides))
    return bool(stored) and stored <= {*HALVES}


def keep_needed_bits(program: Program) -> Program:
    """Marks the functions that may not be quick. That happens before differentiation, so that both passes agree."""
    allowed, new = tolerances(program.values), dict[Node, Node]()
    for node in walk(program.values):
        new[node] = rebuild(node, (new[x] for x in node.args))
        if _may_be_quick(node) and allowed[node] < _needed(node):
            new[node] = with_precision(new[node], FINE)
    return program.with_values([new[x] for x in program.values])


def _needed(node: Node) -> Tolerance:
    if node.op == "div" and node.args[0].number != 1:
        return Tolerance.LAST_BIT
    return Tolerance.ABSOLUTE if node.op in _LOGARITHMS else Tolerance.RELATIVE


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
    # A timestamp is huge, and every bit of it counts. So does every bit of its power, once another is subtracted.
    return node.inexact or not (node.op in _PERIODIC or (node.op == "pow" and node.args[0].is_large))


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
