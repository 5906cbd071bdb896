"""Proves that index arithmetic fits 32 bits, which vector units and GPUs do far faster than 64."""

from __future__ import annotations

import torch

from softfuse.algebra.magnitudes import Magnitudes
from softfuse.ir.nodes import FLOAT, INT, Node, apply, cast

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
