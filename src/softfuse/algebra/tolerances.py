"""How far each value may be off, before something that follows from it is off by much more."""

from __future__ import annotations

import enum
from collections.abc import Sequence

from softfuse.ir.nodes import Node
from softfuse.ir.ops import COMPARISONS
from softfuse.ir.ties import jumps
from softfuse.ir.transform import walk


class Tolerance(enum.IntEnum):
    NONE = 0  # it may be compared or rounded
    LAST_BIT = 1  # it may cancel
    RELATIVE = 2
    ABSOLUTE = 3  # it only ends in exponents, so an error need not shrink with it


_LINEAR = ("mul", "neg", "abs", "where", "maximum", "minimum", "at_least", "at_most", "cast", "narrow", "detach")
_SHRINKING = ("tanh", "erf", "atan", "asinh", "logsigmoid")  # they enlarge neither kind of error
_SATURATING = ("tanh", "erf", "expm1")


def tolerances(roots: Sequence[Node]) -> dict[Node, Tolerance]:
    found, nodes = dict.fromkeys(roots, Tolerance.RELATIVE), walk(roots)
    unsigned = _never_negative(nodes)
    for node in reversed(nodes):
        for at, arg in enumerate(node.args):
            found[arg] = min(found.get(arg, Tolerance.ABSOLUTE), _of_argument(node, at, found[node], unsigned))
    return found


def _of_argument(node: Node, at: int, own: Tolerance, unsigned: set[Node]) -> Tolerance:
    """Given that of the node itself."""
    if node.op == "pivot":  # no result depends on it
        return Tolerance.ABSOLUTE
    if node.op in COMPARISONS and node.args[1 - at].number == 0:
        return Tolerance.RELATIVE
    if jumps(node) or node.op in ("argmax", "rowwise", "ranking") or (node.op == "max" and not node.inexact):
        return Tolerance.NONE
    if node.op in ("max", "take") or (node.over and node.inexact and not node.is_large):
        return Tolerance.RELATIVE if own or node.op == "sum" else own  # the last bits of a sum are open anyway
    if own < Tolerance.RELATIVE:
        return own
    if node.op in (*_LINEAR, *_SHRINKING) or (node.op, at) == ("div", 0):
        return own
    if node.op in ("exp", "exp2", "sigmoid"):
        return Tolerance.ABSOLUTE
    if node.op in ("add", "sub", "sum", "scan") and own == Tolerance.ABSOLUTE:
        return own
    match node.op:
        case "log" | "log2":
            stays_relative = own == Tolerance.ABSOLUTE
        case "log1p":
            stays_relative = node.args[0] in unsigned
        case "add" | "sub":  # 1 + erf(x) cancels, but such a function is as good near its limit as float32 allows
            stays_relative = node in unsigned or (abs(node.args[1 - at].number or 0) == 1 and _saturates(node.args[at]))
        case _:
            stays_relative = node.op in ("div", "sqrt", "pow", "expm1")
    return Tolerance.RELATIVE if stays_relative else Tolerance.LAST_BIT


def _saturates(node: Node) -> bool:
    """An ELU does so on the side where it is negative."""
    if node.op != "where":
        return node.op in _SATURATING
    test, yes, no = node.args
    return test.op == "lt" and test.args[0].number == 0 and test.args[1] is yes and _saturates(no)


def _never_negative(nodes: Sequence[Node]) -> set[Node]:
    found: set[Node] = set()
    for node in nodes:
        known = [x in found for x in node.args]
        if (
            node.op in ("abs", "sqrt", "exp", "exp2", "sigmoid")
            or (node.number is not None and node.number >= 0)
            or (node.op in ("maximum", "at_least") and any(known))
            or (node.op in ("add", "mul", "div") and all(known))
            or (node.op in ("narrow", "cast", "pow") and known[0])
            or (node.op == "mul" and node.args[0] is node.args[1])
        ):
            found.add(node)
    return found
