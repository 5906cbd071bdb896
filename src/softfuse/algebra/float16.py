"""Keeps the weights of a float16 product within that dtype's range.

Tensor cores round them to float16. Without a factor that eager applies first, they may overflow or vanish.
"""

from __future__ import annotations

import torch

from softfuse.algebra.factors import as_matrix_product, factors, split, stored_dtypes
from softfuse.algebra.moments import Moment, expansions
from softfuse.ir.nodes import BOOL, FLOAT, Node, narrow, rebuild
from softfuse.ir.transform import frontier

# A constant that leaves the sum may cost this much of the range: a head's scale, or dropout's.
_LEAST_CONSTANT, _MOST_CONSTANT = 1 / 32, 4


def keep_weights_in_range(node: Node) -> Node | None:
    """sum_j(w_j * a * v_j) = sum_j(float16(w_j * a) * v_j), unless `w` is known to be in range without `a`."""
    product = as_matrix_product(node) if node.op == "sum" and node.dtype == FLOAT and not node.is_large else None
    if product is None or stored_dtypes(product.right, product.feature) != {torch.float16}:
        return None
    for side in node.args[0].args if node.args[0].op == "mul" else ():
        matrix, numerator, denominator = split(side, _is_constant)
        if not side.is_large and product.width in side.axes and matrix is not side:  # as in a scaled cotangent
            terms = [matrix if x is side else x for x in node.args[0].args]
            return rebuild(node, [Node.__mul__(*terms)]) * numerator / denominator
    # An offset in an exponent is a factor too. In the backward pass, only a divisor's constant stays with the weights.
    scaled = [product.left, *(x for _, found in expansions(node) for x in found.values())]
    if all(map(_has_moderate_constants, scaled)) and (_peaks_at_one(node) or _loses_little(product.left, node)):
        return None
    return rebuild(node, [narrow(product.left, torch.float16) * product.right])


def _is_constant(node: Node) -> bool:
    return node.number is not None


def _has_moderate_constants(node: Node) -> bool:
    above, below = (abs(x.number) for x in split(node, _is_constant)[1:])
    pairs = (above, 1), (1, below), (above, below)
    return all(_LEAST_CONSTANT * y <= x <= _MOST_CONSTANT * y for x, y in pairs)


def _peaks_at_one(total: Node) -> bool:
    """Whether the terms are exp(s - max(s)), times a matrix and what can leave the sum."""
    product = as_matrix_product(total)

    def is_bare(moment: Moment) -> bool:
        staying = (x for x in factors(moment.weight) if not x.axes.isdisjoint(total.over))
        return not moment.degree and all(product and product.width in x.axes for x in staying)

    return any(shift.op == "pivot" and all(map(is_bare, found)) for shift, found in expansions(total))


def _loses_little(weights: Node, total: Node) -> bool:
    """Whether nothing would leave the sum but constants, masks and the denominators of softmaxes."""
    return all(_is_mild(x) for x in factors(weights) if x.axes.isdisjoint(total.over))


def has_mild_factors(node: Node, total: Node) -> bool:
    """Whether a cast to float16 may move across all that multiplies a sum in `node`."""
    return _has_moderate_constants(node) and all(_is_mild(x) for x in factors(node) if x is not total)


def _is_mild(factor: Node) -> bool:
    return _is_constant(factor) or _is_denominator(factor) or (factor.op == "cast" and factor.args[0].dtype == BOOL)


def _is_denominator(node: Node) -> bool:
    """That of a softmax, perhaps with a sink, an epsilon or a stand-in for an empty row, but with no other sum."""
    terms = frontier([node], lambda x: x.op not in ("add", "where", "maximum", "at_least"))
    sums = [x for x in frontier([node], lambda x: x.reduces_large) if x.op == "sum"]
    return not set(terms).isdisjoint(sums) and all(not as_matrix_product(x) and _peaks_at_one(x) for x in sums)
