"""Rewrites a mask's comparisons of integers, so that each score costs the comparison alone, in 32 bits."""

from __future__ import annotations

from softfuse.ir.axes import Axis
from softfuse.ir.nodes import INT, Node, apply, const
from softfuse.ir.ops import COMPARISONS
from softfuse.tile.integers import Widths

_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}


def cheaper_comparison(node: Node, columns: Axis, widths: Widths) -> Node | None:
    if node.op not in COMPARISONS or node.args[0].dtype != INT or columns not in node.axes:
        return None
    if narrowed := _narrowed(node, widths):
        return narrowed
    if not any(x.is_large for x in node.args):
        return None
    return next(filter(None, (rule(node, columns, widths) for rule in (_difference, _distance, _multiple))), None)


def _narrowed(node: Node, widths: Widths) -> Node | None:
    """A bound of 64 bits, such as a length, compares alike once it is clamped to just beyond the other side's range."""
    for wide, other in (node.args, node.args[::-1]):
        if wide.axes < node.axes and widths.dtype(wide) == INT and (reach := widths.magnitude(other) + 1) < 2**29:
            clamped = wide.apply("maximum", -int(reach)).apply("minimum", int(reach))
            return apply(node.op, *(clamped if x is wide else x for x in node.args))
    return None


def _difference(node: Node, columns: Axis, widths: Widths) -> Node | None:
    """i - j < w is i - w < j, where nothing can overflow."""
    terms = [*_terms(node.args[0], 1), *_terms(node.args[1], -1)]
    if any(x.is_large for x, _ in terms) or sum(widths.magnitude(x) for x, _ in terms) >= 2**62:
        return None
    along, others = ([(x, sign) for x, sign in terms if (columns in x.axes) == side] for side in (True, False))
    sign = along[0][1]
    return apply(node.op, *(_total(along, sign), _total(others, -sign))[::sign])


def _distance(node: Node, columns: Axis, widths: Widths) -> Node | None:
    """|x| < w is x < w and -x < w. And w < |x| is w < x or w < -x."""
    a, b = node.args
    if node.op not in ("lt", "le") or "abs" not in (a.op, b.op):
        return None
    (x,) = (a if a.op == "abs" else b).args
    halves = (apply(node.op, *((y, b) if a.op == "abs" else (a, y))) for y in (x, -x))
    first, second = (_difference(half, columns, widths) for half in halves)
    return first and second and (first & second if a.op == "abs" else first | second)


def _multiple(node: Node, columns: Axis, widths: Widths) -> Node | None:
    """(i - j) % n == 0 is i % n == j % n."""
    a, b = node.args
    if node.op not in ("eq", "ne") or a.op != "mod" or a.args[1].op != "const" or b.number != 0:
        return None
    sides = _difference(apply(node.op, a.args[0], b), columns, widths)
    return sides and apply(node.op, *(x.apply("mod", a.args[1]) for x in sides.args))


def _terms(node: Node, sign: int) -> list[tuple[Node, int]]:
    if not node.is_large or node.op not in _SIGNS:
        return [(node, sign)]
    return [term for x, own in zip(node.args, _SIGNS[node.op], strict=True) for term in _terms(x, sign * own)]


def _total(terms: list[tuple[Node, int]], sign: int) -> Node:
    total = const(0)
    for x, own in sorted(terms, key=lambda term: term[1] != sign):
        total = total + x if own == sign else total - x
    return total
