"""Rules that reassociate sums."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch

from softfuse.algebra.factors import DEEPEST_PRODUCT, as_matrix_product, factors, multiplied, split
from softfuse.algebra.headroom import is_scaled_down
from softfuse.ir.axes import Axis
from softfuse.ir.nodes import Node, rebuild, sum_over
from softfuse.ir.transform import frontier, walk


def pull_factor_out_of_sum(node: Node) -> Node | None:
    """sum_j(a * b_j / c) = sum_j(b_j) * a / c, where a and c do not vary with j."""
    if node.op != "sum" or not node.dtype.is_floating_point:
        return None
    kept, numerator, denominator = split(
        node.args[0], lambda x: x.axes.isdisjoint(node.over), lambda x: is_scaled_down(x) or _rebalances(x, node.over)
    )
    if kept is node.args[0] and node.over <= kept.axes:
        return None
    return sum_over(kept, node.over) * numerator / denominator


def _rebalances(product: Node, over: frozenset[Axis]) -> bool:
    """Whether a statistic that must stay in a sum makes up for one that could leave it, as in Sinkhorn's iteration.

    The two are in range only together.
    """
    staying = [x for x in product.args if not x.is_large and not x.axes.isdisjoint(over)]
    if not product.is_large or not (theirs := reductions_behind(staying)):
        return False
    others = (x for x in product.args if x not in staying)
    return not theirs.isdisjoint(reductions_behind(x for y in others for x in factors(y) if x.axes.isdisjoint(over)))


def reductions_behind(values: Iterable[Node]) -> set[Node]:
    return {x for x in walk(values) if x.reduces_large}


def merge_nested_sums(node: Node) -> Node | None:
    """sum_i(sum_b(x)) = sum_ib(x), where the inner sum would be a large value of its own."""
    inner = node.args[0] if node.op == "sum" else None
    if inner is None or inner.op != "sum" or not inner.is_large or node.is_large or as_matrix_product(inner):
        return None
    return rebuild(node, inner.args, node.over | inner.over) if node.over.isdisjoint(inner.over) else None


def divide_in_turn(node: Node) -> Node | None:
    """sum(x) / (a * b) = sum(x) / a / b, where a * b is out of range, as a normaliser's square may be in a gradient.

    Then a and b are both large or both small, so neither step overshoots. Elsewhere one might.
    """
    if node.op != "div" or node.is_large or sum(x.number is None for x in multiplied(node.args[1])) < 2:
        return None
    if split(node.args[0], lambda x: x.op == "sum" and x.reduces_large).numerator.number is not None:
        return None  # it may be a slice of scores, and must round as they do
    return functools.reduce(Node.__truediv__, _factors_in_range(node.args[1]), node.args[0])


def _factors_in_range(product: Node, depth: int = DEEPEST_PRODUCT) -> list[Node]:
    """The product and ones where it is in range, and else its factors."""
    if product.op != "mul" or not depth:
        return [product]
    size, least = product.apply("abs"), torch.finfo(product.dtype).tiny
    fits = (size >= least) & (size <= 1 / least)
    first, *others = (x for factor in product.args for x in _factors_in_range(factor, depth - 1))
    return [fits.where(product, first), *(fits.where(1, x) for x in others)]


def multiply_by_reciprocal(node: Node) -> Node | None:
    """a / b = a * (1 / b), where many a share one b and their last bit is open anyway."""
    if node.op != "div" or not node.args[0].inexact or node.args[1].is_large or not node.args[1].axes < node.axes:
        return None
    a, b = node.args
    return a * (1 / b) if b.number is None or 1e-30 < abs(b.number) < 1e30 else None


def pull_out_divisor(node: Node) -> Node | None:
    """(a / c + b * (1 / c)) * e = (a + b) * ((1 / c) * e). A softmax's gradient needs the last factor anyway."""
    if node.op != "mul" or node.args[0].op != "add" or not node.args[1].is_large:
        return None
    small, large = sorted(node.args[0].args, key=lambda x: x.is_large)
    if small.op != "div" or small.is_large or large.op != "mul" or not large.inexact or not large.is_large:
        return None
    (a, c), (b, reciprocal) = small.args, large.args
    return (a + b) * (reciprocal * node.args[1]) if c.axes and reciprocal is 1 / c else None


def split_scattered_products(node: Node) -> Node | None:
    """scatter(a + b) = scatter(a) + scatter(b), where those are banded products."""
    if node.op != "scatter" or node.args[0].op != "add":
        return None
    parts = [rebuild(node, (x, *node.args[1:])) for x in frontier(node.args[:1], lambda x: x.op != "add")]
    halves = (rebuild(node, (x, *node.args[1:])) for x in node.args[0].args)
    return Node.__add__(*halves) if any(map(as_matrix_product, parts)) else None
