"""Products that eager takes in float32, of matrices that were upcast from half precision."""

from __future__ import annotations

import torch

from softfuse.algebra.factors import as_matrix_product, stored_dtypes
from softfuse.ir.nodes import FLOAT, IN_LIMBS, Node, narrow, rebuild, with_precision
from softfuse.plan.target import Target


def _before_upcast(side: Node, target: Target) -> Node | None:
    if side.op == "widen":
        return side.args[0]
    is_worth_a_copy = target.multiplies_halves and side.op == "load" and side.attr.upcast and side.dtype == FLOAT
    return narrow(side, torch.bfloat16) if is_worth_a_copy else None


def scores_of_halves(target: Target, node: Node) -> Node | None:
    """The product of two halves is exact in float32, so their scores lose nothing on a unit for half precision."""
    product = as_matrix_product(node) if node.op == "sum" and node.is_large else None
    if product is None or product.across:
        return None
    left, right = (_before_upcast(side, target) for side in product[:2])
    is_alike = left and right and stored_dtypes(left, product.feature) == stored_dtypes(right, product.feature)
    return rebuild(node, [left * right]) if left and right and is_alike else None


def weights_in_limbs(target: Target, node: Node) -> Node | None:
    """w @ v = hi @ v + (w - hi) @ v, where hi is w in bfloat16. That keeps 16 bits, for a third of TF32's three passes.

    Float16 has too little range for weights that eager has not rounded.
    """
    product = as_matrix_product(node) if target.multiplies_halves and node.op == "sum" and not node.is_large else None
    if product is None or product.across or (matrix := _before_upcast(product.right, target)) is None:
        return None
    is_bfloat16 = stored_dtypes(matrix, product.feature) == {torch.bfloat16}
    return rebuild(node, [with_precision(product.left * matrix, IN_LIMBS)]) if is_bfloat16 else None
