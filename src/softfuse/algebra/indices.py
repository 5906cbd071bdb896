"""Rules about index arithmetic, and about axes that are concatenations."""

from __future__ import annotations

import functools

import sympy

from softfuse.algebra.detaching import detached
from softfuse.algebra.factors import as_matrix_product
from softfuse.algebra.terms import without_casts
from softfuse.ir.affine import affine
from softfuse.ir.nodes import FALSE, INT, TRUE, Node, const, index, position, reduce, sum_over
from softfuse.ir.transform import rewrite, substitute


def _extremes(node: Node) -> tuple[sympy.Expr, sympy.Expr] | None:
    form = affine(node)
    if form is None:
        return None
    spans = [(sympy.sympify(step).is_negative, step * (axis.size - 1)) for axis, step in form.steps.items()]
    if any(falls is None for falls, _ in spans):
        return None
    return tuple(sympy.expand(form.offset + sum(n for falls, n in spans if falls is low)) for low in (True, False))


def simplify_indices(node: Node) -> Node | None:
    """(j + n) - n = j, and a comparison that comes out the same all along its axes is a constant."""
    if node.op in ("add", "sub") and (form := node.dtype == INT and affine(node)):
        steps = {axis: step for axis, step in form.steps.items() if step != 0}
        offset = sympy.expand(form.offset)
        return const(offset) if not steps else index(*steps) if offset == 0 and [*steps.values()] == [1] else None
    if node.op not in ("lt", "le", "minimum", "maximum") or node.args[0].dtype != INT:
        return None
    a, b = node.args
    if (ends := _extremes(b - a)) is None:
        return None
    if node.op == "lt":
        return TRUE if ends[0].is_positive else FALSE if ends[1].is_nonpositive else None
    if node.op == "le":
        return TRUE if ends[0].is_nonnegative else FALSE if ends[1].is_negative else None
    ordered = (a, b) if ends[0].is_nonnegative else (b, a) if ends[1].is_nonpositive else None
    return ordered and ordered[node.op == "maximum"]


def simplified_at(node: Node, places: dict) -> Node:
    return rewrite([substitute(node, places)], simplify_indices)[0]


def split_concatenation(node: Node) -> Node | None:
    """A reduction over a concatenation joins the reductions over its pieces."""
    joined = [axis for axis in node.over if axis.pieces]
    if node.op not in ("sum", "max", "pivot") or len(node.args) > 1 or len(joined) != 1:
        return None
    (axis,), x, parts, offset = joined, node.args[0], [], 0
    for size, own in axis.pieces:
        own = tuple(other.fresh() if other in x.axes else other for other in own)
        piece, over = simplified_at(x, {axis: position(own) + const(offset)}), node.over - {axis} | {*own}
        if node.op == "sum":
            parts.append(sum_over(without_casts(piece) if as_matrix_product(node) else piece, over))
        else:
            piece = reduce(node.op, piece, over & piece.axes) if over & piece.axes else piece
            parts.append(detached(piece) if node.op == "pivot" and piece.op != "pivot" else piece)
        offset += size
    return functools.reduce(lambda a, b: a.apply("add" if node.op == "sum" else "maximum", b), parts)
