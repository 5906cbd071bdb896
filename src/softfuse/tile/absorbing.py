"""Rewrites a tile for weights that come with their columns' factor, so that no score is multiplied by it.

In a softmax's gradient, f * w and (a + f * b) * w become W and (a / f + b) * W, where W = f * w.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from softfuse.ir.nodes import FLOAT, QUICK, Node, make, with_precision
from softfuse.tile.statements import Let, Statement, downstream, is_slow, reads


class _Scaled(NamedTuple):
    """A value that has yet to be multiplied by some column terms, each to its power."""

    core: Node
    pending: Counter[Node]


def absorb_factor(
    body: Sequence[Statement], weights: Node, terms: Mapping[Node, Node], new_term: Callable[[Node], Node]
) -> tuple[list[Statement], Node] | None:
    """The new body, and the factor. That is the one of the weights' first use, and all others must have it too."""
    rewriter = functools.partial(_Rewriter, body, weights, terms)
    trial, weighted = rewriter(Counter(), lambda x: x), downstream(body, {weights})
    if not (factor := next((paid for x, paid in trial.paid.items() if paid and x in weighted), None)):
        return None
    if rewriter(factor, lambda x: x).divides:
        return None
    return rewriter(factor, new_term).body, trial.in_producer(factor)


def _product(factors: Iterable[Node]) -> Node:
    return functools.reduce(Node.__mul__, factors)


class _Rewriter:
    """Puts off each multiplication by a column term for as long as it can, and cancels it where it can."""

    def __init__(
        self,
        body: Sequence[Statement],
        weights: Node,
        terms: Mapping[Node, Node],
        absorbed: Counter[Node],
        new_term: Callable[[Node], Node],
    ) -> None:
        self.new_term = new_term
        self.terms, self.values = terms, {x.target: x.value for x in body if isinstance(x, Let)}
        self.pending = {weights: Counter({x: -power for x, power in absorbed.items()})}
        self.due = {x for statement in body if not isinstance(statement, Let) for x in reads(statement)}
        self.paid: dict[Node, Counter[Node]] = {}  # what each of those was multiplied by in the end
        self.divides = weights in self.due  # whether some score would have to be divided by the factor again
        kept = _exponents(body) - (downstream(body, {weights}) - {weights})
        self.body = [self.let(x) if isinstance(x, Let) and x.target not in kept else x for x in body]

    def let(self, let: Let) -> Let:
        value = self.scaled(let.value)
        if let.target in self.due or not let.target.is_large:
            self.paid[let.target], result = value.pending, self.settled(value)
        else:
            self.pending[let.target], result = value.pending, value.core
        return let if result is let.value else Let(let.target, result, let.label)

    def scaled(self, node: Node) -> _Scaled:
        if not node.args or not (node.is_large or node.over):
            return _Scaled(node, self.pending.get(node, Counter()))
        args = [self.scaled(x) for x in node.args]
        if node.op == "mul" and node.dtype == FLOAT:
            pending = Counter[Node]()
            for x, own in args:
                pending.update(self.factors(x) if x in self.terms else own)
            if (core := _product(x for x, _ in args if x not in self.terms)).is_large:
                return _Scaled(core, Counter({x: power for x, power in pending.items() if power}))
        if node.op == "add":
            term, large = sorted(args, key=lambda x: x.core.is_large)
            if term.core in self.terms and large.pending and min(large.pending.values()) > 0:
                return _Scaled(self.quotient(term.core, large.pending) + large.core, large.pending)
        return _Scaled(make(node.op, tuple(map(self.settled, args)), node.dtype, node.attr), Counter())

    def factors(self, term: Node) -> list[Node]:
        value = self.values.get(term, term)
        is_product = value.op == "mul" and all(x in self.terms for x in value.args)
        return [y for x in value.args for y in self.factors(x)] if is_product else [term]

    def in_producer(self, factors: Counter[Node]) -> Node:
        return _product(map(self.terms.__getitem__, factors.elements()))

    def quotient(self, term: Node, divisors: Counter[Node]) -> Node:
        reciprocal = with_precision(1 / self.in_producer(divisors), QUICK)
        return self.new_term(self.terms[term] * reciprocal)

    def settled(self, value: _Scaled) -> Node:
        self.divides |= any(power < 0 for power in value.pending.values())
        return _product([*value.pending.elements(), value.core])


def _exponents(body: Sequence[Statement]) -> set[Node]:
    """Functions of scores and what leads to them. Those must round as in the pass that found their pivots."""
    found: set[Node] = set()
    for let in (x for x in reversed(body) if isinstance(x, Let)):
        if let.target in found or is_slow(let):
            found.update([let.target, *reads(let)])
    return found
