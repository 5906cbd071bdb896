"""Takes the masks out of the formulas for a full tile."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from softfuse.algebra.factors import as_matrix_product
from softfuse.ir.nodes import Node, const, rebuild
from softfuse.ir.transform import walk


def without_masks(roots: Iterable[Node], when_full: Mapping[Node, Node], has_bands: bool) -> list[Node]:
    """A reduction keeps its masks if they give it its shape, as in `tril(a_i * b_j) @ v`. Its plan relies on that."""
    roots, new = list(roots), dict(when_full)
    for node in walk(roots, lambda x: x not in when_full):
        if node not in new:
            bare = rebuild(node, (new[arg] for arg in node.args))
            new[node] = const(0, node.dtype) if _is_zero(bare, has_bands) else bare if _is_alike(bare, node) else node
    return [new[root] for root in roots]


def _is_zero(node: Node, has_bands: bool) -> bool:
    """No gradient reaches the part of a shift that wraps around, and none of that part is multiplied."""
    if node.op == "mul":
        return has_bands and any(arg.number == 0 for arg in node.args)
    return node.op in ("take", "sum", "scatter") and node.args[0].number == 0


def _is_alike(bare: Node, masked: Node) -> bool:
    if bare is masked or not (masked.over or masked.op == "scan"):
        return True
    sides = [(product := as_matrix_product(x)) and product._replace(left=product.right) for x in (bare, masked)]
    return bare.args[0].axes == masked.args[0].axes and sides[0] == sides[1]
