"""Keeps a softmax's mean of masked scores in range.

In a row that `finfo.min` hides whole, every exponential is 1. Eager divides each by their number before it adds them
up. We divide last, so the terms are scaled down by a power of two. That loses those below 1e-28, which only count if
something else has set the largest to 0.
"""

from __future__ import annotations

import torch

from softfuse.algebra.detaching import attached
from softfuse.algebra.factors import as_matrix_product, factors, split, stored_dtypes
from softfuse.algebra.moments import is_near_maximum
from softfuse.ir.axes import Axis
from softfuse.ir.nodes import Node, rebuild, sum_over
from softfuse.ir.transform import walk

_HEADROOM = 2.0**32  # more than any row's length
_HUGE = 1e28  # of which that many terms overflow
_JOINS = ("add", "sub", "where")
_KEEPS_HUGE = (*_JOINS, "mul", "div", "neg", "abs", "narrow", "cast")


def leave_headroom(node: Node) -> Node | None:
    """sum_j(p_j * s_j) = sum_j(p_j * (s_j / c)) * c, where p is a softmax and s may have a finite mask."""
    if node.op != "sum" or not node.dtype.is_floating_point or not node.reduces_large:
        return None
    product = as_matrix_product(node)
    if product and torch.float16 in stored_dtypes(product.right, product.feature):
        return None  # its weights would vanish, and that dtype has no huge mask
    varying = [x for x in factors(product.left if product else node.args[0]) if not x.axes.isdisjoint(node.over)]
    masked = [x for x in varying if x.inexact and _may_have_a_mask(x) and not _waits(x, node.over)]
    if len(varying) != 2 or len(masked) != 1 or not any(_is_softmax(x, node.over) for x in varying):
        return None
    others, scores, divisor = split(node.args[0], masked.__contains__, is_scaled_down)
    if scores not in (masked[0], -masked[0]) or divisor.number != 1:
        return None
    return rebuild(node, [others * (scores * (1 / _HEADROOM))]) * _HEADROOM


def is_scaled_down(node: Node) -> bool:
    """Its constant must stay in the sum."""
    return node.op == "mul" and node.args[1].number == 1 / _HEADROOM


def _is_softmax(weights: Node, over: frozenset[Axis]) -> bool:
    """Up to a divisor. Beside a clamped maximum or a sink, all of a row's weights may be tiny."""
    if weights.op != "exp":
        return False
    exponent = attached(weights).args[0]
    if exponent.op == "sub" and exponent.args[1] is sum_over(exponent.args[0].apply("exp"), over).apply("log"):
        exponent = exponent.args[0]
    is_shifted = exponent.op == "sub" and exponent.args[1].axes.isdisjoint(over)
    return is_shifted and is_near_maximum(exponent.args[1], exponent.args[0])


def _waits(node: Node, over: frozenset[Axis]) -> bool:
    return any(x.reduces_large and x.over <= over for x in walk([node]))


def _may_have_a_mask(scores: Node) -> bool:
    def may_be_huge(x: Node) -> bool:
        return x.dtype.is_floating_point and not x.inexact and (x.number is None or abs(x.number) > _HUGE)

    def passes(x: Node) -> bool:
        return x.op in _KEEPS_HUGE and x.inexact and x.is_large and all(y.number != 0 for y in x.args)

    return any(x.op in _JOINS and passes(x) and any(map(may_be_huge, x.args)) for x in walk([scores], passes))
