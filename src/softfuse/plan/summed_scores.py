"""Scores that are a sum of products, as of a latent and a rotary part, or of words and of positions."""

from __future__ import annotations

from softfuse.algebra.factors import as_matrix_product, score_products, stored_dtypes
from softfuse.ir.nodes import HALVES, IN_PLACE, Node, rebuild, with_precision
from softfuse.ir.transform import rebind


def add_in_place(node: Node) -> Node | None:
    """Each product goes on from the one before, which spares a tile of registers and an addition for each score.

    That rounds otherwise, so it is marked here: a mask that vanishes from a full tile must not bring it about.
    """
    if node.op != "add" or node.attr or not node.is_large:
        return None
    marked = with_precision(node, IN_PLACE)
    return marked if terms_in_place(marked) else None


def terms_in_place(node: Node) -> list[Node]:
    """The products that share this node's accumulator, if it is such a sum."""
    if node.attr != IN_PLACE:
        return []
    first, last = node.args
    terms = [*(terms_in_place(first) or [first]), last]
    return terms if all(map(_gives_scores_of_halves, terms)) else []


def _gives_scores_of_halves(node: Node) -> bool:
    product = as_matrix_product(node)
    if not product or not node.is_large or product.across or node.over != {product.depth}:
        return False
    return any(all(stored_dtypes(side, product.depth) == {half} for side in product[:2]) for half in HALVES)


def sum_over_batch_last(node: Node) -> Node | None:
    """sum_j(sum_b(x) * k) = sum_jb(x * k), as in the gradient of scores that the batch shares.

    The sweep of each `x` can then take it along. That does not pay where heads are mixed, and so found many times.
    """
    product = as_matrix_product(node) if node.op == "sum" and node.reduces_large else None
    if not product or product.across or (inner := product.left).op != "sum" or as_matrix_product(inner):
        return None
    scores = score_products(inner)
    if not scores or not all(inner.axes <= x.axes for x in scores):
        return None
    inner = rebind(inner, node.over | product.right.axes)
    return rebuild(node, [inner.args[0] * product.right], node.over | inner.over)
