"""Folds a column's shift and factor into the exponent, as a backward pass can with a row's pivot and sum."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

from softfuse.algebra.exponents import LOG2E, UNDERFLOW, Shifted, as_shifted, scale_of
from softfuse.ir.nodes import BOOL, FLOAT, OF_NORMAL, Node, var, with_precision
from softfuse.ir.transform import Rule, replace, walk
from softfuse.tile.absorbing import absorb_factor
from softfuse.tile.statements import Let, Product, Statement

_LARGEST_OFFSET = 64.0  # whose rounding leaves a weight 16 bits


class Folder:
    """Its bodies serve a tile unless one of the columns is `inaccurate`. They read further column terms, its `lets`.

    `terms` has those that there are, each with the variable that the producer knows it by.
    """

    def __init__(self, terms: Mapping[Node, Node]) -> None:
        self.terms, self._lets = dict(terms), dict[Node, Let]()
        self._offsets, self._finite = dict[Node, None](), dict[Node, None]()

    @property
    def lets(self) -> list[Let]:
        return list(self._lets.values())

    def inaccurate(self) -> Let | None:
        """An offset is large, or another term is not finite. One test serves all, for the producer's few registers."""
        if not self._offsets:
            return None
        largest = functools.reduce(lambda a, b: a.apply("maximum", b), (x.apply("abs") for x in self._offsets))
        or_nan = functools.reduce(lambda total, x: x.apply("fma", 0.0, total), self._finite, largest)
        return Let(var("inaccurate", or_nan.axes, BOOL), ~(or_nan < _LARGEST_OFFSET))

    def term(self, name: str, among: dict[Node, None], value: Node) -> Node:
        if value not in self._lets:
            self._lets[value] = Let(target := var(name, value.axes, FLOAT), value)
            self.terms[target], among[target] = target, None
        return self._lets[value].target

    def fold(self, statements: Sequence[Statement]) -> list[Statement]:
        """f * exp2((s - p) * c) = exp2(s * c + (log2(f) - p * c)), which saves two instructions of four."""
        body, values = list(statements), _values(statements)  # absorbing a factor leaves the exponents' as they are
        for let in (x for x in statements if isinstance(x, Let) and x.target.is_large):
            shifted = as_shifted(let.value, values)
            if shifted is None or shifted.shift not in self.terms or let not in body:
                continue
            offset = -self.terms[shifted.shift] * shifted.scale
            quotient = functools.partial(self.term, "quotient", self._finite)
            if absorbed := absorb_factor(body, let.target, self.terms, quotient):
                body, factor = absorbed
                offset += with_precision(factor.apply("log2"), OF_NORMAL)  # not finite unless the factor is ordinary
            scores, scale = _unscaled(shifted, values)
            folded = scores.apply("fma", scale, self.term("offset", self._offsets, offset)).apply("exp2")
            body[body.index(let)] = Let(let.target, folded, let.label)
            body = self.without_idle_masks(body, let.target, dict(_hidings(shifted, values)))
        return body

    def without_idle_masks(self, body: list[Statement], weights: Node, fills: dict[Node, int]) -> list[Statement]:
        """A gradient is masked again where its weights are 0. That only counts beside a term that is not finite."""
        values, products = _values(body), {x.target for x in body if isinstance(x, Product)}

        def unmasked(node: Node) -> Node | None:
            if node.op != "where" or not (side := fills.get(node.args[0])) or node.args[side].number != 0:
                return None
            parts = _parts_beside(node.args[3 - side], weights, values)
            if parts is None or not all(x in self.terms or x in products or x.op == "const" for x in parts):
                return None
            self._finite |= {self.terms[x]: None for x in parts if x in self.terms}
            return node.args[3 - side]

        return [_rewritten(x, unmasked) if isinstance(x, Let) else x for x in body]


def _rewritten(let: Let, rule: Rule) -> Let:
    table = {x: new for x in walk([let.value]) if (new := rule(x))}
    return Let(let.target, replace([let.value], table)[0], let.label) if table else let


def _values(body: Sequence[Statement]) -> dict[Node, Node]:
    return {x.target: x.value for x in body if isinstance(x, Let) and x.target.is_large}


def _unscaled(shifted: Shifted, values: Mapping[Node, Node]) -> tuple[Node, Node]:
    """A scale that could not move behind the pivot joins the other here, since the offset bounds the scores."""
    scores = values.get(shifted.scores, shifted.scores)
    if scores.op == "mul" and 1e-6 < (scale := scale_of(scores) or 0) < 1e6:
        return scores.args[0], shifted.scale * scale
    return shifted.scores, shifted.scale


def _hidings(shifted: Shifted, values: Mapping[Node, Node]) -> Iterator[tuple[Node, int]]:
    """Each mask under which the weights are 0 at any offset, with the position of its fill."""
    node, limit = values.get(shifted.scores, shifted.scores), UNDERFLOW[FLOAT] * LOG2E - _LARGEST_OFFSET
    while node.op == "where":
        fills = (at for at in (1, 2) if (node.args[at].number or 0) * shifted.scale.number < limit)
        if (at := next(fills, None)) is None:
            return
        yield node.args[0], at
        node = values.get(node.args[3 - at], node.args[3 - at])


def _parts_beside(node: Node, weights: Node, values: Mapping[Node, Node]) -> list[Node] | None:
    """If it is the weights times a polynomial, the leaves of that."""
    if node is weights:
        return []
    if node in values:
        return _parts_beside(values[node], weights, values)
    for own, other in (node.args, node.args[::-1]) if node.op == "mul" else ():
        if (found := _parts_beside(own, weights, values)) is not None:
            return [*found, *_leaves(other, values)]
    return None


def _leaves(node: Node, values: Mapping[Node, Node]) -> list[Node]:
    value = values.get(node, node)
    operands = value.args[1:] if value.op == "where" else value.args if value.op in ("add", "sub", "mul") else ()
    return [y for x in operands for y in _leaves(x, values)] or [node]
