"""Proves that index arithmetic fits 32 bits, which vector units and GPUs do far faster than 64."""

from __future__ import annotations

import torch

from softfuse.algebra.magnitudes import Magnitudes, as_clamp
from softfuse.ir.axes import Axis, long_axes
from softfuse.ir.nodes import FLOAT, INT, Node, apply, cast, const
from softfuse.ir.transform import walk

INT32 = torch.int32
DIVISIONS = ("floordiv", "mod")


def power_of_two_divisor(node: Node) -> int | None:
    """If the node divides by one. Quotients round down, so a shift or a mask then serves for either sign."""
    n = node.args[1].number if node.op in DIVISIONS else None
    return n if n and n > 0 and n.bit_count() == 1 else None


class Widths(Magnitudes):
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

    def clamp_before_cast(self, node: Node) -> Node | None:
        """clamp(int(x)) = clamp(int(clamp(x))), which converts to 32 bits. The outer clamp is still there for a NaN."""
        if not (clamp := as_clamp(node)) or not node.is_large or self.dtype(clamp[0]) != INT:
            return None
        whole, low, high = clamp
        if whole.op != "cast" or not whole.args[0].dtype.is_floating_point or self.magnitude(node) > 2**24:
            return None
        if low.number is None or high.number is None:
            return None
        x = whole.args[0].apply("maximum", low.number).apply("minimum", high.number)
        return cast(x, INT).apply("maximum", low).apply("minimum", high)


def sum_by_lines(node: Node, columns: Axis) -> Node | None:
    """(i - j + 1) * n = (i + 1) * n - j * n: one addition for each score. Wrapping around does not change that."""
    if not _is_linear(node) or not any(x.is_large for x in node.args):
        return None
    parts: dict[Node, tuple[Node, ...]] = {}  # what is the same in every column, and the rest
    for x in walk([node], _is_linear):
        if not x.is_large:
            parts[x] = (const(0), x) if columns in x.axes else (x, const(0))
        elif not _is_linear(x):
            return None
        elif x.op == "mul":
            factor, term = sorted(x.args, key=lambda arg: arg.is_large)
            parts[x] = tuple(part * factor for part in parts[term])
        else:
            parts[x] = tuple(apply(x.op, *own) for own in zip(*map(parts.__getitem__, x.args), strict=True))
    return None if any(x.is_large for x in parts[node]) else apply("add", *parts[node])


def _is_linear(node: Node) -> bool:
    is_scaled = node.op == "mul" and not all(long_axes(x.axes) for x in node.args)
    return node.dtype == INT and node.is_large and (is_scaled or node.op in ("add", "sub", "neg"))
