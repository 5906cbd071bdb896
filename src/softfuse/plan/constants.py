"""Finds the conditions under which a value is one constant all over a tile.

A mask makes scores -inf, so their exponentials are 0, and so is every product with those. Scores are taken to be
finite: the contract lets a NaN in a masked position stay out of the result.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import TypeAlias

from softfuse.algebra.exponents import UNDERFLOW
from softfuse.ir.nodes import BOOL, FALSE, FLOAT, TRUE, Node, const, lowest, rebuild
from softfuse.ir.ops import OPS
from softfuse.ir.transform import frontier, walk
from softfuse.plan.ranges import Ranges

# Functions that have reached their least value at this multiple of `UNDERFLOW`.
_BOUNDED_BELOW = {"exp": 1, "exp2": 1.45, "expm1": 1, "sigmoid": 1, "tanh": 1, "erf": 1}
_MOST_CASES = 4

# For each constant, a condition on the tile that implies it.
Cases: TypeAlias = dict[float, Node]


def _collect(pairs: Iterable[tuple[float, Node]]) -> Cases:
    cases: Cases = {}
    for number, condition in pairs:
        if condition is not FALSE and number == number:
            cases[number] = cases[number] | condition if number in cases else condition
    return dict(sorted(cases.items(), key=lambda case: case[0] not in (0, -math.inf))[:_MOST_CASES])


class Constants:
    def __init__(self, ranges: Ranges) -> None:
        self.ranges = ranges
        self._cases: dict[Node, Cases] = {}

    def when(self, root: Node, number: float) -> Node:
        return self.cases(root).get(number, FALSE)

    def cases(self, root: Node) -> Cases:
        for node in walk([root], lambda node: node not in self._cases and not self._is_leaf(node)):
            if node not in self._cases:
                self._cases[node] = _collect(self._of_leaf(node) if self._is_leaf(node) else self._of_op(node))
        return self._cases[root]

    def below(self, node: Node, limit: Node | float) -> Node:
        high = self.ranges.of(node).high
        return FALSE if high is None else high < limit

    def _is_leaf(self, node: Node) -> bool:
        is_formula = node.op in OPS or node.op in ("cast", "narrow")
        return not is_formula or (node.dtype == BOOL and not node.inexact) or not (node.is_large or _has_switch(node))

    def _of_leaf(self, node: Node) -> Iterable[tuple[float, Node]]:
        if node.number is not None:
            return [(node.number, TRUE)]
        if node.dtype == BOOL and not node.inexact:
            return self._of_test(node)
        return self._of_data(node) if node.op == "load" and node.is_large else []

    def _of_data(self, node: Node) -> Iterable[tuple[float, Node]]:
        low, high = self.ranges.of(node)
        if low and high and node.dtype.is_floating_point:
            yield 0.0, (low >= 0) & (high <= 0)
            yield -math.inf, high.apply("eq", -math.inf)

    def _of_op(self, node: Node) -> Iterable[tuple[float, Node]]:
        args = [self._cases[arg] for arg in node.args]
        if node.op == "where":
            test, yes, no = args
            for number in yes | no:
                where_true = test.get(False, FALSE) | yes.get(number, FALSE)
                yield number, where_true & (test.get(True, FALSE) | no.get(number, FALSE))
            return
        for combination in itertools.product(*(cases.items() for cases in args)):
            numbers = [number for number, _ in combination]
            folded = rebuild(node, (const(x, arg.dtype) for x, arg in zip(numbers, node.args, strict=True))).number
            if not node.is_approximate or _is_exact(folded, numbers):
                yield folded, all_of(condition for _, condition in combination)
        if len(args) == 2 and node.dtype.is_floating_point:
            yield from self._absorbed(node, *node.args)
            if node.op in ("add", "mul"):
                yield from self._absorbed(node, *reversed(node.args))
        if node.op in OPS and OPS[node.op].predicate:
            yield from self._compared(node)
        elif node.dtype.is_floating_point:
            yield from self._levelled(node, node.args[0])

    def _levelled(self, node: Node, x: Node) -> Iterable[tuple[float, Node]]:
        """A finite mask may push `x` to where the function no longer changes."""
        if node.op in _BOUNDED_BELOW and has_finite_mask(x):
            least = rebuild(node, [lowest(x.dtype)]).number
            yield least, self.below(x, UNDERFLOW[x.dtype] * _BOUNDED_BELOW[node.op])
        elif node.op == "logsigmoid" and has_finite_mask(x):  # as in softplus
            yield 0.0, self.below(-x, UNDERFLOW[x.dtype])
        elif node.op in ("maximum", "at_least") and node.args[1].number is not None and has_finite_mask(x):
            yield node.args[1].number, self.below(*node.args)

    def _compared(self, node: Node) -> Iterable[tuple[float, Node]]:
        """Masked scores against a threshold, such as their row's maximum."""
        for scores, threshold in (node.args, node.args[::-1]):
            if threshold.is_large or not scores.is_large:
                continue
            cases = self._cases[scores] if threshold.number is None else {}
            known = {const(number, scores.dtype): condition for number, condition in cases.items()}
            # The bound of a function may be rounded otherwise than its values are.
            if has_finite_mask(scores) and not any(x.is_large and x.is_approximate for x in walk([scores])):
                known[scores] = TRUE
            for value, condition in known.items():
                for outcome, proof in self._of_test(rebuild(node, (value if x is scores else x for x in node.args))):
                    yield outcome, condition & proof

    def _of_test(self, test: Node) -> Iterable[tuple[float, Node]]:
        low, high = self.ranges.of(test)
        return [(True, low or FALSE), (False, ~(high or TRUE))]

    def _absorbed(self, node: Node, a: Node, b: Node) -> Iterable[tuple[float, Node]]:
        """Cases of `a` that pass through whatever ordinary number `b` is."""
        own = self._cases[a]
        zero, bottom = own.get(0, FALSE), own.get(-math.inf, FALSE)
        if node.op in ("mul", "div") and zero is not FALSE:
            spoilers = (0,) if node.op == "div" else (math.inf, -math.inf)
            unspoilt = all_of(~self._cases[b].get(number, FALSE) for number in spoilers)
            yield 0.0, zero & unspoilt & self._ordinary(b if node.op == "mul" else 1 / b)
        if bottom is not FALSE and node.op in ("add", "sub"):
            opposite = self._cases[b].get(math.inf if node.op == "add" else -math.inf, FALSE)
            yield -math.inf, bottom & ~opposite & self._ordinary(b)
        if bottom is not FALSE and node.op in ("mul", "div") and not b.is_large:
            yield -math.inf, bottom & self.below(-b, 0)

    def _ordinary(self, node: Node) -> Node:
        """An empty row has a sum of 0, and the NaN that comes of it must not be skipped."""
        risky = any(x.op == "load" and x.dtype.is_floating_point for x in walk([node]))
        if node.is_large or node in self.ranges.floors or not risky or not any(axis.long for axis in node.axes):
            return TRUE
        return self.below(node.apply("abs"), math.inf)


def _is_exact(result: float, args: Iterable[float]) -> bool:
    """Whether a kernel's function gives just what PyTorch's does. Any other may differ by a bit, and so lose a tie."""
    are_extreme = all(x == 0 or abs(x) > -UNDERFLOW[FLOAT] for x in args)
    return abs(result) in (0, math.inf) or (abs(result) == 1 and are_extreme)


def all_of(conditions: Iterable[Node]) -> Node:
    result = TRUE
    for condition in conditions:
        result = result & condition
    return result


def _has_switch(node: Node) -> bool:
    return any(x.dtype == BOOL and not x.inexact for x in walk([node]))


def has_finite_mask(exponent: Node) -> bool:
    """Whether anything but -inf, and a row's own statistics, could push these scores down out of reach."""
    if exponent.op == "mul" and (exponent.args[1].number or 0) > 0:
        exponent = exponent.args[0]
    while exponent.op == "sub" and not exponent.args[1].is_large and _is_statistic(exponent.args[1]):
        exponent, was_shift = exponent.args[0], exponent.args[1].op != "log"
        if was_shift:
            break
    for node in walk([exponent], lambda node: node.is_large and not node.over and node.op not in _BOUNDED_BELOW):
        if node.op == "where" and node.is_large and any(map(_may_be_a_finite_mask, node.args[1:])):
            return True
        biases = [x for x in node.args if not x.inexact and any(axis.long for axis in x.axes)]
        if node.op in ("add", "sub") and node.inexact and node.is_large and not all(map(_is_hard_mask, biases)):
            return True
    return False


def _may_be_a_finite_mask(fill: Node) -> bool:
    return not fill.axes and (fill.number is None or -math.inf < fill.number < UNDERFLOW[FLOAT])


def _is_statistic(node: Node) -> bool:
    return node.op in ("pivot", "load", "log")


def _is_hard_mask(bias: Node) -> bool:
    branches = frontier([bias], lambda node: node.op != "where")
    return all(x.dtype == BOOL or x.number in (0, -math.inf) for x in branches)
