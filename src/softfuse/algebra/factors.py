"""Taking products apart."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from softfuse.ir.affine import cancels
from softfuse.ir.axes import Axis, largest, long_axes, ordered
from softfuse.ir.nodes import HALVES, IN_LIMBS, Node, const, labelled, rebuild
from softfuse.ir.transform import frontier, replace, walk

_MULTIPLICATIVE = ("mul", "div", "neg")
DEEPEST_PRODUCT = 3  # that is taken apart: each squaring doubles the factors


def factors(node: Node) -> list[Node]:
    return frontier([node], lambda part: part.op not in _MULTIPLICATIVE)


def multiplied(node: Node, depth: int = DEEPEST_PRODUCT) -> list[Node]:
    """The factors of a product, each as often as it counts."""
    return [y for x in node.args for y in multiplied(x, depth - 1)] if node.op == "mul" and depth else [node]


def unrounded(node: Node) -> Node:
    """Without a cast to half precision that the contract lets move across a row factor."""
    return node.args[0] if node.op == "narrow" and node.attr in HALVES and node.inexact else node


class Split(NamedTuple):
    """node = kept * numerator / denominator"""

    kept: Node
    numerator: Node
    denominator: Node


def split(node: Node, take: Callable[[Node], bool], is_whole: Callable[[Node], bool] | None = None) -> Split:
    """Take out the factors that satisfy `take`. What is kept stays grouped as it was, and so stays shared."""
    one = const(1, node.dtype)
    done: dict[Node, Split] = {}

    def visit(part: Node) -> Split:
        if part not in done:
            done[part] = divide(part)
        return done[part]

    def divide(part: Node) -> Split:
        if take(part):
            return Split(one, part, one)
        if part.op not in _MULTIPLICATIVE or (is_whole and is_whole(part)):
            return Split(part, one, one)
        a, b = visit(part.args[0]), visit(part.args[-1])
        if part.op == "neg":
            return Split(-a.kept, one, one) if a.kept is part.args[0] else a._replace(numerator=-a.numerator)
        if (a.kept, b.kept) == part.args:
            return Split(part, one, one)
        if part.op == "div":
            return Split(a.kept / b.kept, a.numerator * b.denominator, a.denominator * b.numerator)
        return Split(a.kept * b.kept, a.numerator * b.numerator, a.denominator * b.denominator)

    return visit(node)


class MatrixProduct(NamedTuple):
    """A sum of `left * right` along `depth`, where only `right` has the axis `width`.

    Either both sides are small and the product is large, or `left` is large and the product is small.

    A banded product has a matrix with one row for each diagonal of the large value: `right`, or the result if that
    is a scatter. `across` is then the long axis that a band of diagonals takes the place of.

    With several `limbs`, the weights in `left` are a sum of so many halves, each of which is multiplied.
    """

    left: Node
    right: Node
    depth: Axis
    width: Axis
    across: Axis | None = None
    limbs: int = 1

    @property
    def feature(self) -> Axis:
        """The one axis of the three that is not long."""
        return self.width if self.depth.long else self.depth


def stored_dtypes(side: Node, feature: Axis) -> set[torch.dtype]:
    """Those of the matrices that one side of a product is made of."""
    return set(map(_stored_dtype, _matrices(side, feature)))


def widened(root: Node, feature: Axis) -> Node:
    """The same value, for a product that may not round its other side to half precision."""
    halves = (x for x in _matrices(root, feature) if _stored_dtype(x) in HALVES)
    return replace([root], {x: x.apply("widen") for x in halves})[0]


def _stored_dtype(matrix: Node) -> torch.dtype:
    return matrix.attr.dtype if matrix.op == "load" else matrix.attr if matrix.op == "narrow" else matrix.dtype


def _matrices(root: Node, feature: Axis) -> list[Node]:
    def is_matrix(node: Node) -> bool:
        return node.op in ("load", "widen") or (node.op == "narrow" and node.attr in HALVES)

    return [x for x in walk([root], lambda x: not is_matrix(x) and not x.over) if is_matrix(x) and feature in x.axes]


def by_offset(roots: Iterable[Node], rows: Axis, columns: Axis) -> set[Node]:
    """The nodes that do not change when row and column move together."""
    found: set[Node] = set()
    for node in walk(roots):
        is_formula = node.op != "index" and found.issuperset(node.args) and node.is_elementwise
        if is_formula or cancels(node, rows, columns):
            found.add(node)
    return found


_products: weakref.WeakKeyDictionary[Node, MatrixProduct | None] = weakref.WeakKeyDictionary()


def as_matrix_product(node: Node) -> MatrixProduct | None:
    if node.op not in ("sum", "scatter") or not node.dtype.is_floating_point or len(long_axes(node.args[0].axes)) != 2:
        return None
    if node not in _products:
        _products[node] = _into_band(node) if node.op == "scatter" else _plain(node) or _from_band(node)
    return _products[node]


def has_rows_for_each_score(root: Node) -> bool:
    """Rows of a table that are looked up for each score are a band if only the distance counts, and else no matrix."""
    for node in walk([root]):
        if node.op == "sum" and node.is_large and not as_matrix_product(node):
            parts = [x for x in factors(node.args[0]) if not x.inexact and long_axes(x.axes)]
            tables = (x for x in parts if x.is_large and any(y.op == "load" and y.is_large for y in walk([x])))
            features = frozenset().union(*(x.axes for x in tables)) & node.over
            if any(not x.is_large and x.axes & features for x in parts):
                return True
    return False


def score_products(node: Node) -> list[Node]:
    """The products from which a tile of its arguments is made."""
    return [x for x in walk(node.args, lambda x: x.is_large) if x.is_large and as_matrix_product(x)]


def weight_factors(roots: Iterable[Node]) -> list[Node]:
    """Those of the large side of each product that reduces one."""
    products = (as_matrix_product(x) for x in walk(roots) if x.op == "sum" and x.reduces_large)
    return [x for product in products if product for x in factors(product.left)]


def _sides(term: Node, right: Iterable[Node]) -> tuple[Node, Node]:
    others = frozenset(right)
    left, numerator, denominator = split(term, lambda x: others.issuperset(factors(x)))
    return left, numerator / denominator


def _from_band(node: Node) -> MatrixProduct | None:
    term, (first, second) = node.args[0], long_axes(node.args[0].axes)
    exact = [x for x in factors(term) if x.is_large and not x.inexact]
    bands = by_offset(exact, first, second).intersection(exact)
    if node.is_large:
        left, right = _sides(term, bands)
        depths = ordered(node.over & left.axes & right.axes)
        across = second if first in left.axes else first
        return MatrixProduct(left, right, largest(depths), across, across) if depths and _has_one_long(left) else None
    left_axes = frozenset().union(*(x.axes for x in factors(term) if x.is_large and x not in bands))
    left, right = _sides(term, (x for x in factors(term) if not x.axes <= left_axes))
    widths, depths = ordered(right.axes - left.axes - node.over), long_axes(node.over)
    if not (left.is_large and right.is_large and widths and len(depths) == 1):
        return None
    is_band = right in by_offset([right], first, second)
    return MatrixProduct(left, right, depths[0], largest(widths), depths[0]) if is_band else None


def _into_band(node: Node) -> MatrixProduct | None:
    (term, *bins), (first, second) = node.args, long_axes(node.args[0].axes)
    if not {first, second} <= node.over or not by_offset(bins, first, second).issuperset(bins):
        return None
    left_axes = frozenset().union(*(x.axes for x in factors(term) if x.is_large))
    left, right = _sides(term, (x for x in factors(term) if not x.axes <= left_axes))
    widths = ordered(right.axes.difference(left.axes, node.over, *(at.axes for at in bins)))
    if not (left.is_large and widths and _has_one_long(right)):
        return None
    depth, across = (first, second) if first in right.axes else (second, first)
    return MatrixProduct(left, right, depth, largest(widths), across)


def _has_one_long(node: Node) -> bool:
    return len(long_axes(node.axes)) == 1


def _plain(node: Node) -> MatrixProduct | None:
    term = node.args[0]
    parts = factors(term)
    large = [x for x in parts if x.is_large]
    if bool(large) != bool(long_axes(node.over)):
        return None
    first_long = long_axes(term.axes)[0]
    left_axes = frozenset().union(*(x.axes for x in large or parts if first_long in x.axes))
    left, right = _sides(term, (x for x in parts if not x.axes <= left_axes))
    shared, own = node.over & left.axes & right.axes, right.axes - left.axes - node.over
    depths, widths = (long_axes(shared), ordered(own)) if large else (ordered(shared), long_axes(own))
    if not _has_one_long(right) or not depths or not widths:
        return None
    return MatrixProduct(left, right, largest(depths), largest(widths), limbs=1 + (term.attr == IN_LIMBS))


def group_matrix_product(node: Node) -> Node | None:
    """sum(a * x * b) = sum((a * b) * x), so that the terms are the product of a matrix product's two sides."""
    product = as_matrix_product(node)
    return product and rebuild(node, [labelled(product.left * product.right, node.args[0].label), *node.args[1:]])
