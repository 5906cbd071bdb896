"""Exponentials of scores in base 2, which is the one that hardware has."""

from __future__ import annotations

import math

from softfuse.ir.nodes import FLOAT, Node

LOG2E = 1 / math.log(2)


def in_base_two(node: Node) -> Node | None:
    """exp(x) = exp2(x * log2(e)), where x comes from a product and so has been rounded many times already."""
    if node.op != "exp" or node.dtype != FLOAT or not (node.is_large and node.inexact):
        return None
    return (node.args[0] * LOG2E).apply("exp2")
