"""Keeps the weights of a float16 product within that dtype's range.

Tensor cores round them to float16. Without a factor that eager applies first, they may overflow or vanish.
"""

from __future__ import annotations

import torch

from softfuse.algebra.factors import as_matrix_product, factors, split, stored_dtypes
from softfuse.algebra.moments import Moment, expansions
from softfuse.ir.nodes import FLOAT, Node, narrow, rebuild
from softfuse.ir.transform import frontier

# A constant that leaves the sum may cost this much of the range: a head's scale, or dropout's.
_LEAST_CONSTANT, _MOST_CONSTANT = 1 / 32, 4


def round_weights_as_eager(node: Node) -> Node | None:
    """sum_j(w_j * a * v_j) = sum_j(float16(w_j * a) * v_j), unless `w` is known to be in range without `a`."""
    product = as_matrix_product(node) if node.op == "sum" and node.dtype == FLOAT and not node.is_large else None
    if product is None or stored_dtypes(product.right, product.feature) != {torch.float16}:
        return None
    term, weights, matrix = node.args[0], product.left, product.right
    if term.op == "mul" and sum(product.width in x.axes for x in term.args) == 1:  # as eager groups them
        weights, matrix = sorted(term.args, key=lambda x: product.width in x.axes)
    if not weights.is_large or _peaks_at_one(node) or _loses_little(weights, node):
        return None
    return rebuild(node, [narrow(weights, torch.float16) * matrix])


def _peaks_at_one(total: Node) -> bool:
    """Whether the terms are exp(s - max(s)), times a matrix and what can leave the sum."""
    product = as_matrix_product(total)

    def is_bare(moment: Moment) -> bool:
        staying = (x for x in factors(moment.weight) if not x.axes.isdisjoint(total.over))
        return not moment.degree and all(product and product.width in x.axes for x in staying)

    return any(shift.op == "pivot" and all(map(is_bare, found)) for shift, found in expansions(total))


def _loses_little(weights: Node, total: Node) -> bool:
    """Whether nothing would leave the sum but a moderate constant and the denominators of softmaxes."""
    kept, numerator, denominator = split(weights, lambda x: x.number is not None)
    above, below = abs(numerator.number), abs(denominator.number)
    leaving = (x for x in factors(kept) if x.axes.isdisjoint(total.over) and x.number is None)
    return _LEAST_CONSTANT * below <= above <= _MOST_CONSTANT * below and all(map(_is_of_softmaxes, leaving))


def _is_of_softmaxes(factor: Node) -> bool:
    found = [x for x in frontier([factor], lambda x: x.reduces_large) if x.reduces_large]
    return bool(found) and all(x.op != "sum" or _peaks_at_one(x) for x in found)
