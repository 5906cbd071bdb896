"""Scores that are compared with a moved copy of themselves, as in `p > p.mT`.

A slice, transpose, flip or roll finds the sums within its scores anew, and adds them up in another order. Where an
element meets itself, the last bit of such a sum would decide the result.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable

from softfuse.algebra.derivatives import attached
from softfuse.algebra.factors import as_matrix_product, factors
from softfuse.errors import Unsupported
from softfuse.ir.nodes import DOUBLE, FLOAT, Node, cast, labelled, make, rebuild
from softfuse.ir.ops import OPS
from softfuse.ir.program import Program
from softfuse.ir.transform import replace, walk


def compared_copies(nodes: Iterable[Node]) -> list[set[Node]]:
    """Sets of sums that one of these nodes sees, and that differ only in their subscripts."""
    found: list[set[Node]] = []
    for test in filter(_jumps, nodes):
        forms, alike = _forms(test), defaultdict[int, set[Node]](set)
        for total in filter(_is_total, walk(test.args, lambda x: not x.is_stepwise)):
            alike[forms[total]].add(total)
        found += (x for x in alike.values() if len(x) > 1 and len(set(map(attached, x))) > 1)
    return found


def _unequal_copies(nodes: Iterable[Node]) -> set[Node]:
    return {total for copies in compared_copies(nodes) if any(map(_depends_on_order, copies)) for total in copies}


def require_equal_copies(nodes: Iterable[Node]) -> None:
    """A part of a running sum is two sums, each rounded by itself. And nothing is wider than float64."""
    copies = _unequal_copies(nodes)
    if (runs := any(x.op == "scan" for x in copies)) or any(x.dtype == DOUBLE for x in copies):
        kind = "running sum" if runs else "long sum in float64"
        raise Unsupported(
            f"compares a {kind} with a moved copy of it, whose last bit would differ",
            "Compare what the sums are taken of, or use a mask in place of a slice.",
        )


def widen_compared_copies(program: Program) -> Program:
    """Added up in float64, float32 terms have one rounded sum in any order, but for about one row in 10**8."""
    nodes = walk(program.values)
    copies = {x for x in _unequal_copies(nodes) if x.dtype == FLOAT and x.op != "scan"}
    new: dict[Node, Node] = {}
    for node in nodes if copies else ():
        new[node] = rebuild(node, map(new.__getitem__, node.args))
        if node in copies:
            new[node] = labelled(cast(_in_float64(new[node]), FLOAT), node.label)
    return program.with_values(new.get(x, x) for x in program.values)


def _in_float64(total: Node) -> Node:
    (term,) = replace(total.args, {x: cast(x, DOUBLE) for x in factors(total.args[0])})
    return make(total.op, (term,), DOUBLE, total.attr)


def _jumps(node: Node) -> bool:
    """At a kink between an element and itself, both sides' gradients reach that element, unless one is detached."""
    if not node.inexact:
        return False
    if node.op in OPS and OPS[node.op].kinked:
        return any(x.op == "detach" for x in walk(node.args))
    return node.is_stepwise or (
        node.op == "cast" and node.args[0].dtype.is_floating_point > node.dtype.is_floating_point
    )


def _is_total(node: Node) -> bool:
    if node.op not in ("sum", "centre", "scan") or not node.dtype.is_floating_point or not node.args[0].is_large:
        return False
    term = node.args[0]
    return node.op == "scan" or not (term.op == "where" and term.args[0].op == "eq" and not term.args[0].inexact)


def _depends_on_order(total: Node) -> bool:
    """Every sweep adds up a short axis in one order, unless it is the depth of a band."""
    product = as_matrix_product(total)
    return total.op == "scan" or total.reduces_large or bool(product and product.across)


def _forms(root: Node) -> dict[Node, int]:
    """Numbers the formulas, whatever their subscripts, masks and order of arguments."""
    forms: dict[Node, int] = {}
    numbers: dict[Hashable, int] = {}
    for node in walk([root]):
        visible = [x for x in node.args[1:] if x.op != "const"]
        if node.op == "detach" or (node.op == "where" and len(visible) == 1 and not node.args[0].inexact):
            forms[node] = forms[(visible or node.args)[0]]
        else:
            args = frozenset(forms[x] for x in node.args if x.dtype.is_floating_point)
            forms[node] = numbers.setdefault((node.op, args, _detail(node)), len(numbers))
    return forms


def _detail(node: Node) -> Hashable:
    """A reduction is known by the dimensions of the inputs that it runs along."""
    if node.is_elementwise:
        return node.attr if node.op in ("load", "const") else None
    along = node.over or {node.attr.axis}
    loads = (x for x in walk(node.args) if x.op == "load" and x.dtype.is_floating_point)
    return frozenset((x.attr, dim) for x in loads for dim, at in enumerate(x.args) if not at.axes.isdisjoint(along))
