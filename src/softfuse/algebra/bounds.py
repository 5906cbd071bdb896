"""Interval arithmetic on nodes: the least and the greatest that a value can be, as nodes themselves."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from softfuse.algebra.magnitudes import Magnitudes
from softfuse.ir.axes import extent
from softfuse.ir.nodes import BOOL, FALSE, INT, TRUE, Node, cast, const, rebuild
from softfuse.ir.ops import OPS
from softfuse.ir.transform import walk

_PARTIAL = ("sqrt", "log", "log2", "log1p")
_CONVERSE = {"lt": "le", "le": "lt"}
_WRAPPING = ("add", "sub", "mul", "neg", "abs", "floordiv")
LONGEST = 2**30  # so that a product of two positions is taken to fit, as it does for any scores that can be computed


class Interval(NamedTuple):
    """For a boolean, `low` says that it is always true and `high` that it may be. None is no bound."""

    low: Node | None
    high: Node | None


def unknown(node: Node) -> Interval:
    return Interval(FALSE, TRUE) if node.dtype == BOOL else Interval(None, None)


def positions_in_range(node: Node) -> Interval | None:
    """A position lies on its axis, whether it is counted or found by a ranking."""
    if node.op == "take" and node.args[0].op == "ranking":
        return Interval(const(0), const(extent(node.args[0].over) - 1))
    return Interval(const(0), const(node.attr.size - 1)) if node.op == "index" else None


def intervals(
    roots: list[Node], given: Callable[[Node], Interval | None], integers: int = LONGEST
) -> dict[Node, Interval]:
    """`given` bounds the leaves, or any other node that it knows better. A bound that is NaN proves nothing.

    No run-time integer is larger than `integers`.
    """
    found: dict[Node, Interval] = {}
    magnitude = Magnitudes(LONGEST, integers).magnitude

    def enter(node: Node) -> bool:
        if (known := Interval(node, node) if node.op in ("const", "size") else given(node)) is not None:
            found[node] = known
        elif node.op not in OPS and node.op not in ("cast", "narrow", "detach", "scan"):
            found[node] = unknown(node)
        return node not in found

    for node in walk(roots, enter):
        if node not in found:
            found[node] = _bound(node, args := [found[arg] for arg in node.args])
            if node.dtype == INT and node.op in _WRAPPING and magnitude(node) >= 2**63:
                found[node] = _unless_wrapped(node, args, found[node])
    return found


def _unless_wrapped(node: Node, args: list[Interval], bound: Interval) -> Interval:
    """Where arithmetic may wrap around, as on a padding of `iinfo.max`, its result can be anything."""
    factors = [abs(x.number) for x in node.args if x.number]
    if bound.low is bound.high or (node.op == "floordiv" and node.args[1].number not in (None, -1)):
        return bound
    reach = 2**62 if node.op != "mul" else 2**62 // factors[0] if factors else 2**31
    fits = TRUE
    for x, (low, high) in zip(node.args, args, strict=True):
        if node.op != "mul" or not x.number:
            fits &= (low > -reach) & (high < reach) if low and high else FALSE
    if fits is FALSE:
        return unknown(node)
    return Interval(bound.low and fits.where(bound.low, -(2**63)), bound.high and fits.where(bound.high, 2**63 - 1))


def of_bounds(op: str, *ends: Node | None) -> Node | None:
    """An op of several bounds, unless one is missing."""
    known = [end for end in ends if end is not None]
    return functools.reduce(lambda a, b: a.apply(op, b), known) if len(known) == len(ends) else None


def _either(op: str, a: Node | None, b: Node | None) -> Node | None:
    return of_bounds(op, a, b) or a or b


def _bound(node: Node, args: list[Interval]) -> Interval:
    a, b = args[0], args[-1]
    if node.op == "scan":  # only over whole axes can a sum of terms that are not negative be bounded
        return Interval(const(0, node.dtype) if a.low and (a.low >= 0) is TRUE else None, None)
    if node.op != "narrow" and all(x.low is x.high is not None for x in args):
        point = rebuild(node, (x.low for x in args if x.low))
        return Interval(point, point)
    match node.op:
        case "detach":
            return a
        case "where":
            return _choice(*args)
        case "lt" | "le":
            return Interval(
                of_bounds(node.op, a.high, b.low) or FALSE, ~(of_bounds(_CONVERSE[node.op], b.high, a.low) or FALSE)
            )
        case "eq" | "ne":
            return _equality(node.op, a, b)
        case "and" | "or" if node.dtype == BOOL:
            return Interval(of_bounds(node.op, a.low, b.low), of_bounds(node.op, a.high, b.high))
        case "maximum" | "at_least":
            return Interval(_either("maximum", a.low, b.low), of_bounds("maximum", a.high, b.high))
        case "minimum" | "at_most":
            return Interval(of_bounds("minimum", a.low, b.low), _either("minimum", a.high, b.high))
        case "add":
            return Interval(of_bounds("add", a.low, b.low), of_bounds("add", a.high, b.high))
        case "sub":
            return Interval(of_bounds("sub", a.low, b.high), of_bounds("sub", a.high, b.low))
        case "mul" if node.args[1].number or node.args[0].number:
            x, factor = (a, node.args[1]) if node.args[1].number else (b, node.args[0])
            low, high = (of_bounds("mul", end, factor) for end in x)
            return Interval(low, high) if factor.number > 0 else Interval(high, low)
        case "mul" if node.args[0] is node.args[1] and a.low and a.high:
            return Interval(*(end and end * end for end in _absolute(a.low, a.high)))
        case "mul":
            corners = [of_bounds("mul", x, y) for x in dict.fromkeys(a) for y in dict.fromkeys(b)]
            return Interval(of_bounds("minimum", *corners), of_bounds("maximum", *corners))
        case "abs" if a.low and a.high:
            return _absolute(a.low, a.high)
        case "div" if b.low and b.high and b.low is not b.high:
            corners = [of_bounds("div", x, y) for x in dict.fromkeys(a) for y in b]
            low, high = of_bounds("minimum", *corners), of_bounds("maximum", *corners)
            one_sign = (b.low > 0) | (b.high < 0)
            return Interval(low and one_sign.where(low, -math.inf), high and one_sign.where(high, math.inf))
        case "div" | "floordiv" if b.low is b.high and b.low:
            ends = [of_bounds(node.op, end, b.low) for end in a]
            return Interval(of_bounds("minimum", *ends), of_bounds("maximum", *ends))
        case "mod" if b.low is b.high and b.low:
            return _remainder(a, b.low)
        case "shift_right" if (node.args[1].number or 0) > 0:
            return Interval(*(of_bounds("shift_right", end, b.low) for end in a))
        case "xor" if node.dtype == BOOL:
            return _equality("ne", a, b)
        case "narrow" if node.dtype == INT:
            least, most = const(torch.iinfo(node.attr).min), const(torch.iinfo(node.attr).max)
            fits = (of_bounds("le", least, a.low) or FALSE) & (of_bounds("le", a.high, most) or FALSE)
            return Interval(fits.where(a.low or least, least), fits.where(a.high or most, most))
        case "cast" if node.dtype == BOOL:
            zero = const(0, node.args[0].dtype)
            return _equality("ne", a, Interval(zero, zero))
        case "cast" if node.dtype == INT and node.args[0].dtype.is_floating_point:
            return _truncated(a)
        case "cast" if node.dtype != INT or node.args[0].dtype == BOOL:
            return Interval(*(end and cast(end, node.dtype) for end in a))
    direction = OPS[node.op].monotone if node.op in OPS else "rising" if node.dtype.is_floating_point else None
    if len(args) > 1 or direction is None or node.op == "cast":
        return unknown(node)
    low, high = (end and rebuild(node, [end]) for end in a)
    if node.op in ("exp", "exp2", "sigmoid"):
        low = low or const(0, node.dtype)
    if node.op in ("sigmoid", "tanh"):
        low, high = low or const(-1, node.dtype), high or const(1, node.dtype)
    if node.op in _PARTIAL:  # part of the range may give NaN, which no bound covers
        high = low and high and low.apply("eq", low).where(high, low)
    return Interval(low, high) if direction == "rising" else Interval(high, low)


def _absolute(low: Node, high: Node) -> Interval:
    return Interval(low.apply("maximum", -high).apply("maximum", 0), high.apply("maximum", -low))


def _truncated(a: Interval) -> Interval:
    """A float that is out of range, or NaN, may become any integer."""
    if not (a.low and a.high):
        return Interval(None, None)
    fits = (a.low > -(2.0**62)) & (a.high < 2.0**62)
    return Interval(fits.where(cast(a.low, INT), -(2**63)), fits.where(cast(a.high, INT), 2**63 - 1))


def _choice(condition: Interval, yes: Interval, no: Interval) -> Interval:
    def end(join: str, a: Node | None, b: Node | None) -> Node | None:
        either = of_bounds(join, a, b)
        if not (a and b and either and condition.low and condition.high):
            return a if condition.low is TRUE else b if condition.high is FALSE else None
        return condition.low.where(a, condition.high.where(either, b))

    return Interval(end("minimum", yes.low, no.low), end("maximum", yes.high, no.high))


def _equality(op: str, a: Interval, b: Interval) -> Interval:
    overlap = ~((of_bounds("lt", b.high, a.low) or FALSE) | (of_bounds("lt", a.high, b.low) or FALSE))
    pinned = (of_bounds("le", a.high, b.low) or FALSE) & (of_bounds("le", b.high, a.low) or FALSE)
    return Interval(pinned, overlap) if op == "eq" else Interval(~overlap, ~pinned)


def _remainder(a: Interval, divisor: Node) -> Interval:
    """Within one period a remainder rises with its argument."""
    low, high = (divisor + 1).apply("minimum", 0), (divisor - 1).apply("maximum", 0)
    if not (a.low and a.high):
        return Interval(low, high)
    within = a.low.apply("floordiv", divisor).apply("eq", a.high.apply("floordiv", divisor))
    return Interval(within.where(a.low.apply("mod", divisor), low), within.where(a.high.apply("mod", divisor), high))
