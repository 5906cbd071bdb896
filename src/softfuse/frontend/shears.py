"""Undoes reshapes that cut a large value into new rows, where they add up to a shift of each row.

A reshape leaves quotients of a `flat` position in the subscripts. After pad, reshape and slice, each quotient is
one affine function of row and column, or one of two where the rows wrap around.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

import sympy

from softfuse.algebra.factors import has_rows_for_each_score
from softfuse.algebra.indices import simplify_indices
from softfuse.errors import Unsupported
from softfuse.ir.axes import Size, simplified
from softfuse.ir.nodes import INT, Node, clamped, const, load, rebuild
from softfuse.ir.transform import dependents, replace, rewrite, walk

if TYPE_CHECKING:
    from softfuse.frontend.values import Shapes


class _Linear(NamedTuple):
    """offset + sum(factor * term)"""

    offset: Size
    terms: dict[Node, Size]

    def plus(self, other: _Linear, times: Size = 1) -> _Linear:
        terms = {x: _plain(self.terms.get(x, 0) + other.terms.get(x, 0) * times) for x in self.terms | other.terms}
        return _Linear(_plain(self.offset + other.offset * times), {x: n for x, n in terms.items() if n != 0})

    @property
    def node(self) -> Node:
        return functools.reduce(Node.__add__, (x * const(n) for x, n in self.terms.items()), const(self.offset))


_ZERO = _Linear(0, {})


def _plain(size: Size) -> Size:
    return simplified(sympy.expand(size))


def _linear(node: Node) -> _Linear:
    """Remainders are written by their quotients, so that putting digits together again cancels both."""
    if node.op == "const":
        return _Linear(node.attr, {})
    if node.op in ("flat", "add", "sub", "mul", "floordiv", "mod"):
        a, b = _linear(node.args[0]), _linear(node.args[-1])
        if node.op in ("flat", "add", "sub"):
            return a.plus(b, {"flat": 0, "add": 1, "sub": -1}[node.op])
        if node.op == "mul" and not (a.terms and b.terms):
            return _ZERO.plus(a, b.offset) if a.terms else _ZERO.plus(b, a.offset)
        if not b.terms:
            return _quotient(a, b.offset) if node.op == "floordiv" else a.plus(_quotient(a, b.offset), -b.offset)
    return _Linear(0, {node: 1})


def _quotient(a: _Linear, divisor: Size) -> _Linear:
    """(x // m + y) // n = (x + m * y) // (m * n)"""
    inner = next((x for x, n in a.terms.items() if x.op == "floordiv" and n == 1 and x.args[1].op == "const"), None)
    if inner is None:
        return _Linear(0, {a.node.apply("floordiv", const(divisor)): 1})
    rest, size = a.plus(_Linear(0, {inner: 1}), -1), inner.args[1].attr
    return _quotient(_linear(inner.args[0]).plus(rest, size), _plain(size * divisor))


def _cases(quotient: Node, shapes: Shapes) -> tuple[Node, _Linear]:
    """The quotient is the form that is returned where the condition holds, and one more elsewhere."""
    top, divisor = _linear(quotient.args[0]), quotient.args[1].attr
    if quotient.args[1].op != "const" or any(x.op != "index" for x in top.terms):
        raise Unsupported("reshapes across the rows of a large value")
    whole = _ZERO.plus(_Linear(0, {x: round(shapes.hint(n) / shapes.hint(divisor)) for x, n in top.terms.items()}))
    rest = top.plus(whole, -divisor)
    spans = [(n * (x.attr.size - 1), shapes.holds(sympy.Lt, n, 0)) for x, n in rest.terms.items()]
    least, most = (_plain(rest.offset + sum(n for n, falls in spans if falls is low)) for low in (True, False))
    first = shapes.hint(least) // shapes.hint(divisor)
    if not (shapes.holds(sympy.Ge, least, first * divisor) and shapes.holds(sympy.Lt, most, (first + 2) * divisor)):
        raise Unsupported("reshapes across the rows of a large value, and not just to shift them")
    limit = (first + 1) * divisor
    stays = const(0) < 1 if shapes.holds(sympy.Lt, most, limit) else rest.node < const(limit)
    return stays, whole._replace(offset=first)


def _tidied(root: Node, changed: set[Node]) -> Node:
    new: dict[Node, Node] = {}
    for node in walk([root], changed.__contains__):
        new[node] = rebuild(node, (new[arg] for arg in node.args)) if node in changed else node
        if node in changed and node.dtype == INT:
            new[node] = _linear(new[node]).node
            new[node] = simplify_indices(new[node]) or new[node]
    return new[root]


def _kept_inside(node: Node) -> Node | None:
    """Each case is computed everywhere, and where it does not hold its subscripts leave their tensors."""
    if node.op != "load" or not any(axis.long for axis in node.axes):
        return None
    places = (clamped(x, n) if x.axes else x for x, n in zip(node.args, node.attr.shape, strict=True))
    return load(node.attr, rewrite(places, simplify_indices))


def unsheared(root: Node, shapes: Shapes) -> Node:
    if not (changed := dependents([root], lambda node: node.op == "flat")):
        return root
    if has_rows_for_each_score(root := _by_cases(root, changed, shapes)):
        raise Unsupported(
            "shifts each row of a product further to the left than the row before",
            "To leave out the diagonal, mask it.",
        )
    return root


def _by_cases(root: Node, changed: set[Node], shapes: Shapes) -> Node:
    if any(not node.is_elementwise and not (node.op == "sum" and node.is_large) for node in changed):
        raise Unsupported("reshapes across the rows of a large value after reducing along them")
    old = set(walk([root])) - changed
    root = _tidied(root, changed)
    quotients = [x for x in walk([root]) if x.op == "floordiv" and x not in old]
    if len(quotients) > 1:
        raise Unsupported("reshapes across the rows of a large value, and not just to shift them")
    if not quotients:
        return root
    stays, form = _cases(quotients[0], shapes)

    # A formula of the position sees the true one in both cases, or it could be NaN where its case does not hold.
    formulas = [x for x in dependents([root], quotients.__contains__) if x.op == "cast" and x.args[0].dtype == INT]
    true = dict(zip(formulas, replace(formulas, {quotients[0]: stays.where(form.node, form.node + 1)}), strict=True))

    def case(more: int) -> Node:
        (x,) = replace([root], {**true, quotients[0]: form._replace(offset=form.offset + more).node})
        x = _tidied(x, set(walk([x])) - old)
        loads = {node: safe for node in walk([x]) if node not in old and (safe := _kept_inside(node))}
        return rewrite(replace([x], loads), simplify_indices)[0]

    return stays.where(case(0), case(1))
