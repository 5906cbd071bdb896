"""Proves that index arithmetic fits 32 bits, which vector units and GPUs do far faster than 64."""

from __future__ import annotations

import math

import torch

from softfuse.ir.nodes import BOOL, FLOAT, INT, Node, apply, cast
from softfuse.ir.ops import SCRAMBLED_RANGE

INT32 = torch.int32
DIVISIONS = ("floordiv", "mod")
_NO_LARGER_THAN_ARGUMENTS = ("neg", "abs", "sign", "where", "maximum", "minimum", "at_least", "at_most", "max")


def power_of_two_divisor(node: Node) -> int | None:
    """If the node divides by one. Quotients round down, so a shift or a mask then serves for either sign."""
    n = node.args[1].number if node.op in DIVISIONS else None
    return n if n and n > 0 and n.bit_count() == 1 else None


class Widths:
    """Holds while no size and no run-time integer exceeds `limit`."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._magnitudes: dict[Node, float] = {}

    def dtype(self, node: Node) -> torch.dtype:
        return INT32 if node.dtype == INT and self.magnitude(node) < 2**31 else node.dtype

    def cast_by_lines(self, node: Node) -> Node | None:
        """float(j - i) = float(j) - float(i), where all three are exact. That converts each line, not each score."""
        if node.op != "cast" or node.dtype != FLOAT or not node.is_large:
            return None
        (x,) = node.args
        is_of_lines = x.dtype == INT and x.op in ("add", "sub") and not any(arg.is_large for arg in x.args)
        if not is_of_lines or self.magnitude(x) > 2**24:
            return None
        return apply(x.op, *(cast(arg, FLOAT) for arg in x.args))

    def magnitude(self, node: Node) -> float:
        if node not in self._magnitudes:
            self._magnitudes[node] = self._magnitude(node)
        return self._magnitudes[node]

    def _magnitude(self, node: Node) -> float:
        if node.op == "minimum" and node.args[0].op == "maximum":  # a clamp
            low, high = node.args[0].args[1].number, node.args[1].number
            if low is not None and high is not None:
                return max(abs(low), abs(high))
        if node.dtype != INT:
            return 1 if node.dtype == BOOL else math.inf
        if node.op == "const":
            return self.limit if node.number is None else abs(node.number)
        if node.op in ("index", "size"):
            return 2 * self.limit  # the last block may reach past the end
        if node.op in ("load", "narrow"):
            return torch.iinfo(node.attr.dtype if node.op == "load" else node.attr).max + 1
        if node.op == "scramble":
            return SCRAMBLED_RANGE - 1
        args = [self.magnitude(arg) for arg in node.args]
        match node.op:
            case "add" | "sub":
                return sum(args)
            case "mul":
                return math.prod(args)
            case "cast" | "floordiv" | "shift_right":
                return args[0]
            case "mod" | "argmax":
                return args[1]
            case "and" | "or" | "xor" | "not":
                return 2 * max(args) + 1
        return max(args) if node.op in _NO_LARGER_THAN_ARGUMENTS else math.inf
