"""Taking products apart."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from softfuse.ir.axes import Axis, largest, long_axes, ordered
from softfuse.ir.nodes import Node, const, labelled, rebuild
from softfuse.ir.transform import frontier

_MULTIPLICATIVE = ("mul", "div", "neg")


def factors(node: Node) -> list[Node]:
    return frontier([node], lambda part: part.op not in _MULTIPLICATIVE)


class Split(NamedTuple):
    """node = kept * numerator / denominator"""

    kept: Node
    numerator: Node
    denominator: Node


def split(node: Node, take: Callable[[Node], bool]) -> Split:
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
        if part.op not in _MULTIPLICATIVE:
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
    """

    left: Node
    right: Node
    depth: Axis
    width: Axis

    @property
    def feature(self) -> Axis:
        """The one axis of the three that is not long."""
        return self.width if self.depth.long else self.depth


def as_matrix_product(node: Node) -> MatrixProduct | None:
    if node.op != "sum" or not node.dtype.is_floating_point or len(long_axes(node.args[0].axes)) != 2:
        return None
    term = node.args[0]
    parts = factors(term)
    large = [x for x in parts if x.is_large]
    if bool(large) != bool(long_axes(node.over)):
        return None
    first_long = long_axes(term.axes)[0]
    left_axes = frozenset().union(*(x.axes for x in large or parts if first_long in x.axes))
    others = frozenset(x for x in parts if not x.axes <= left_axes)
    left, numerator, denominator = split(term, lambda x: others.issuperset(factors(x)))
    right = numerator / denominator
    shared, own = node.over & left.axes & right.axes, right.axes - left.axes - node.over
    depths, widths = (long_axes(shared), ordered(own)) if large else (ordered(shared), long_axes(own))
    if len(long_axes(right.axes)) != 1 or not depths or not widths:
        return None
    return MatrixProduct(left, right, largest(depths), largest(widths))


def group_matrix_product(node: Node) -> Node | None:
    """sum(a * x * b) = sum((a * b) * x), so that the terms are the product of a matrix product's two sides."""
    product = as_matrix_product(node)
    return product and rebuild(node, [labelled(product.left * product.right, node.args[0].label)])
