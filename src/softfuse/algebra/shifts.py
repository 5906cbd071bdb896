"""Proves that a program, or a softmax, ignores a maximum that is subtracted for stability."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from softfuse.algebra.detaching import attached, detached
from softfuse.algebra.factors import as_matrix_product, factors
from softfuse.algebra.quick import multiplies_only_halves
from softfuse.ir.axes import Dim
from softfuse.ir.nodes import FLOAT, Node, labelled, rebuild, reduce
from softfuse.ir.program import Program
from softfuse.ir.transform import replace, walk


class Response(NamedTuple):
    """When the maximum grows by t, a value x becomes x * exp(scale * t) + shift * t. At most one is not 0."""

    shift: float = 0.0
    scale: float = 0.0


_STEADY = Response()
_ABSORBING = -1e30  # no shift of real scores brings them near such a mask
# Beside a sum that is at least 1, these are below the last bit of float32, and far below that of a half.
_NEGLIGIBLE, _NEGLIGIBLE_IN_HALVES = 1.2e-7, 3e-5


def responses(program: Program, maximum: Node) -> dict[Node, Response | None]:
    """How each node follows the maximum; None where it does so in some other way."""
    found: dict[Node, Response | None] = {}
    for node in walk(program.values):
        args = [found[arg] for arg in node.args]
        if node is maximum:
            found[node] = Response(shift=1.0)
        elif all(arg == _STEADY for arg in args):
            found[node] = _STEADY
        else:
            known = [arg for arg in args if arg is not None]
            mixes_rows = bool(node.over & maximum.axes)
            found[node] = None if len(known) < len(args) or mixes_rows else _respond(node, known)
    return found


def _respond(node: Node, args: list[Response]) -> Response | None:
    a, b = args[0], args[-1]
    x, y = node.args[0], node.args[-1]
    sign = -1 if node.op in ("sub", "div") else 1
    shifts, scales = any(arg.shift for arg in args), any(arg.scale for arg in args)
    match node.op:
        case "add" | "sub" if not scales:
            return Response(shift=a.shift + sign * b.shift)
        case "add" | "sub" | "maximum" | "minimum" if a == b:
            return a
        case "mul" | "div" if not shifts:
            return Response(scale=a.scale + sign * b.scale)
        case "mul" | "div" if y.number:
            return Response(shift=a.shift * y.number**sign)
        case "mul" if x.number:
            return Response(shift=b.shift * x.number)
        case "neg":
            return Response(-a.shift, a.scale)
        case "exp" | "exp2" if not scales:
            return Response(scale=a.shift * (1 if node.op == "exp" else math.log(2)))
        case "log" if not shifts:
            return Response(shift=a.scale)
        case "sum" if not shifts:
            return a
        case "cast" | "narrow" if node.dtype.is_floating_point:
            return a
        case "where" if a == _STEADY:
            moving = {r for r, arg in zip(args[1:], node.args[1:], strict=True) if not _absorbs(arg, shifts)}
            return moving.pop() if len(moving) == 1 else None
    return None


def _absorbs(node: Node, shifts: bool) -> bool:
    return node.number in ((math.inf, -math.inf) if shifts else (0,))


def drop_ignored_maxima(program: Program) -> Program:
    """A result that ignores a maximum gives it no gradient, and any pivot serves in its place.

    One that depends on it only through a negligible epsilon keeps it, but gives it no gradient either.
    """
    maxima = [node for node in walk(program.values) if node.op == "max" and node.dtype.is_floating_point]
    for maximum in reversed(maxima):
        found = responses(program, maximum)
        # log(0) would hide the NaN that a true maximum of -inf gives an empty row.
        if any(node.op == "log" and response != _STEADY for node, response in found.items()):
            stand_in = detached(maximum)
        else:
            stand_in = labelled(reduce("pivot", maximum.args[0], maximum.over), maximum.label)
        exact = _without_epsilons(program)
        exact = exact if maximum in walk(exact.values) else program  # it may come after an epsilon
        nearly = found if exact == program else responses(exact, maximum)
        ignoring, detaching = (replace(program.values, {maximum: x}) for x in (stand_in, detached(maximum)))
        program = program.with_values(
            ignoring[at] if found[old] == _STEADY else detaching[at] if nearly[exact.values[at]] == _STEADY else old
            for at, old in enumerate(program.values)
        )
    return program


def _without_epsilons(program: Program) -> Program:
    limit = _NEGLIGIBLE_IN_HALVES if multiplies_only_halves(program) else _NEGLIGIBLE

    def bare(node: Node) -> Node | None:
        is_floor = node.op in ("add", "at_least", "maximum") and node.dtype == FLOAT
        pairs = (node.args, node.args[::-1]) if is_floor else ()
        return next((x for x, epsilon in pairs if 0 < (epsilon.number or 0) <= limit and _exponent_in(x)), None)

    return program.rewritten(bare)


def _exponent_in(total: Node) -> Node | None:
    """u = s - max(s), if this is sum(exp(u)), and so at least 1."""
    if total.op != "sum" or total.args[0].op != "exp" or (exponent := total.args[0].args[0]).op != "sub":
        return None
    scores, shift = exponent.args
    return exponent if shift.op in ("max", "pivot") and shift.args[0] is scores and shift.over == total.over else None


def unshifted(scores: Node, over: Dim) -> Node:
    """A softmax subtracts its own maximum, so one that was subtracted earlier can go, and its sweep with it.

    Unless only masks of -inf have followed, it must be that of bare scores: it may have taken a finite mask off a row.
    A finite mask that follows must come last, or another might cancel it.
    """

    def is_shift(node: Node) -> bool:
        return node.op == "sub" and _is_stabiliser(node.args[1], node.args[0], over)

    def without(root: Node, passing: Callable[[Node], list[int]], may_go: Callable[[Node], bool]) -> Node:
        new: dict[Node, Node] = {}
        for node in walk([root], lambda x: bool(passing(x))):
            places = passing(node)
            args = [new[x] if at in places else x for at, x in enumerate(node.args)]
            new[node] = args[0] if is_shift(node) and may_go(args[0]) else rebuild(node, args)
        return new[root]

    def under_last_masks(node: Node) -> Node:
        for at in _unmasked(node, _ABSORBING):
            return rebuild(node, (*node.args[:at], under_last_masks(node.args[at]), *node.args[at + 1 :]))
        return without(node, lambda x: _passing_a_shift(x, over), _is_bare)

    return under_last_masks(without(scores, lambda x: [0] if is_shift(x) else _unmasked(x, -math.inf), lambda x: True))


def _passing_a_shift(node: Node, over: Dim) -> list[int]:
    """The arguments that move a whole row of the result by one amount when they move so themselves.

    A scale must not enlarge it, or a bias would lose the bits that subtracting first has kept.
    """
    varying = [at for at, x in enumerate(node.args) if not x.axes.isdisjoint(over)]
    numbers = [abs(x.number) for x in node.args if x.number]
    if node.op in ("mul", "div") and numbers and (node.op, varying) != ("div", [1]):
        return varying if (numbers[0] if node.op == "mul" else 1 / numbers[0]) <= 1 else []
    return varying if node.op in ("add", "sub", "neg") else _unmasked(node, -math.inf)


def _unmasked(node: Node, highest: float) -> list[int]:
    return [at for at in (1, 2) if node.op == "where" and (node.args[3 - at].number or 0) <= highest]


def _is_bare(scores: Node) -> bool:
    """Whether they are a scaled product, which has been rounded at its own size."""
    large = [x for x in factors(scores) if x.is_large]
    return len(large) == 1 and as_matrix_product(large[0]) is not None


def _is_stabiliser(shift: Node, scores: Node, over: Dim) -> bool:
    """Whether it is their maximum, or what a log-softmax subtracts after that."""
    shift, scores = attached(shift), attached(scores)
    if not shift.axes.isdisjoint(over):
        return False
    if shift.op == "log":
        return _exponent_in(shift.args[0]) is scores
    return shift.op in ("max", "pivot") and shift.args[0] is scores
