"""How far from 0 an integer can be, whatever the tensors hold."""

from __future__ import annotations

import math

import torch

from softfuse.ir.nodes import BOOL, DOUBLE, INT, Node, cast
from softfuse.ir.ops import SCRAMBLED_RANGE

_NO_LARGER_THAN_ARGUMENTS = ("neg", "abs", "sign", "where", "maximum", "minimum", "at_least", "at_most", "max")


def as_clamp(node: Node) -> tuple[Node, Node, Node] | None:
    """What is clamped, and the lower and the upper end."""
    if node.op not in ("minimum", "at_most") or node.args[0].op not in ("maximum", "at_least"):
        return None
    (x, low), high = node.args[0].args, node.args[1]
    return x, low, high


class Magnitudes:
    """Holds while no size exceeds `limit`, and no run-time integer exceeds `integers`, which is by default the same."""

    def __init__(self, limit: int, integers: int | None = None) -> None:
        self.limit, self.integers = limit, integers or limit
        self._magnitudes: dict[Node, float] = {}

    def magnitude(self, node: Node) -> float:
        if node not in self._magnitudes:
            self._magnitudes[node] = self._magnitude(node)
        return self._magnitudes[node]

    def _magnitude(self, node: Node) -> float:
        if clamp := as_clamp(node):
            return max(map(self.magnitude, clamp[1:]))
        if node.dtype.is_floating_point and node.number is not None:
            return abs(cast(node, DOUBLE).number)  # as its own dtype rounds it, which may be upwards
        if node.dtype != INT:
            return 1 if node.dtype == BOOL else math.inf
        if node.op == "const":
            return self.integers if node.number is None else abs(node.number)
        if node.op in ("index", "size"):
            return 2 * self.limit  # the last block may reach past the end
        if node.op in ("load", "narrow"):
            return torch.iinfo(node.attr.dtype if node.op == "load" else node.attr).max + 1
        if node.op in ("scramble", "mingle"):
            return SCRAMBLED_RANGE - 1
        args = [self.magnitude(arg) for arg in node.args]
        match node.op:
            case "add" | "sub":
                return sum(args)
            case "mul":
                return math.prod(args) if all(args) else 0
            case "floordiv" if node.args[1].number and args[0] < math.inf:
                return -(-args[0] // args[1])
            case "cast" | "floordiv" | "shift_right":
                return args[0]
            case "mod" | "argmax":
                return args[1]
            case "and" | "or" | "xor" | "not":
                return 2 * max(args) + 1
        return max(args) if node.op in _NO_LARGER_THAN_ARGUMENTS else math.inf
