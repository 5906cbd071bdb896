"""Scores that are compared with a moved copy of themselves, as in `p > p.mT`.

A slice, transpose, flip or roll finds the sums within its scores anew, and adds them up in another order. Where an
element meets itself, the last bit of such a sum would decide the result.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable

from softfuse.algebra.detaching import attached
from softfuse.algebra.factors import as_matrix_product, factors
from softfuse.errors import Unsupported
from softfuse.ir.affine import affine, may_meet
from softfuse.ir.nodes import DOUBLE, FLOAT, Node, cast, labelled, make, rebuild
from softfuse.ir.ops import OPS
from softfuse.ir.program import Program
from softfuse.ir.ties import has_a_kink, is_detached, jumps
from softfuse.ir.transform import replace, walk


def compared_copies(nodes: Iterable[Node]) -> list[tuple[Node, Node]]:
    """Pairs of sums that differ only in their subscripts, and that may cancel where one of these nodes jumps."""
    found = []
    for test in (x for x in nodes if x.inexact and (jumps(x) or has_a_kink(x))):
        rising, falling = _totals_by_sign(test)
        forms = _forms(test) if rising and falling else {}
        for a, b in itertools.product(rising, falling):
            # At a kink, the gradients of both sides reach the same element, unless one side is detached.
            matters = forms[a] == forms[b] and (jumps(test) or is_detached(a) != is_detached(b))
            if matters and attached(a) is not attached(b) and _may_share_terms(a, b):
                found.append((a, b))
    return found


def _unequal_copies(nodes: Iterable[Node]) -> set[Node]:
    return {total for pair in compared_copies(nodes) if any(map(_depends_on_order, pair)) for total in pair}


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


def _totals_by_sign(test: Node) -> tuple[list[Node], list[Node]]:
    """Those that are negated or inverted an even number of times on their way to the test, and an odd number."""
    order = walk([test], lambda x: x is test or not jumps(x))
    signs = defaultdict[Node, set[int]](set)
    for at, arg in enumerate(test.args):
        signs[arg] |= {1, -1} if test.op == "foreign" else {-1 if at else 1}
    for node in (x for x in reversed(order) if x is not test and not jumps(x)):
        for at, arg in enumerate(node.args):
            signs[arg] |= {-sign if _turns(node, at) else sign for sign in signs[node]}
    totals = list(filter(_is_total, order))
    return [x for x in totals if 1 in signs[x]], [x for x in totals if -1 in signs[x]]


def _turns(node: Node, at: int) -> bool:
    if node.op in ("mul", "div", "pow") and (node.args[1 - at].number or 0) < 0:
        return node.op != "div" or at == 0
    return (node.op in ("sub", "div") and at == 1) or (node.op in OPS and OPS[node.op].monotone == "falling")


def _is_total(node: Node) -> bool:
    is_sum = node.op in ("sum", "centre", "scan") and node.dtype.is_floating_point and node.args[0].is_large
    return is_sum and not _has_one_term(node)


def _has_one_term(total: Node) -> bool:
    term = total.args[0]
    if total.op != "sum" or term.op != "where" or term.args[0].op != "eq" or term.args[2].number != 0:
        return False
    position, place = term.args[0].args
    return affine(position) is not None and position.axes == total.over and place.axes.isdisjoint(total.over)


def _depends_on_order(total: Node) -> bool:
    """Every sweep adds up a short axis in one order, unless it is the depth of a band."""
    product = as_matrix_product(total)
    return total.op == "scan" or total.reduces_large or bool(product and product.across)


def _matrices(total: Node) -> list[Node]:
    """The loads beneath it, but for those of masks."""
    nodes = walk(total.args, lambda x: x.dtype.is_floating_point)
    return [x for x in nodes if x.op == "load" and x.dtype.is_floating_point]


def _may_share_terms(a: Node, b: Node) -> bool:
    """Not if one reads only other parts of some input, such as another head."""
    others = _matrices(b)
    alike = ((x, [y for y in others if y.attr is x.attr]) for x in _matrices(a))
    return all(any(all(map(may_meet, x.args, y.args)) for y in loads) for x, loads in alike if loads)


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
    return frozenset((x.attr, dim) for x in _matrices(node) for dim, at in enumerate(x.args) if at.axes & along)
