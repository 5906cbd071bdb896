"""Proves that a program ignores a maximum that is subtracted for stability."""

from __future__ import annotations

import math
from typing import NamedTuple

from softfuse.algebra.detaching import detached
from softfuse.algebra.quick import multiplies_only_halves
from softfuse.ir.axes import Axis
from softfuse.ir.nodes import FLOAT, Node, labelled, reduce
from softfuse.ir.program import Program
from softfuse.ir.transform import replace, walk


class Response(NamedTuple):
    """When the maximum grows by t, a value x becomes x * exp(scale * t) + shift * t. At most one is not 0."""

    shift: float = 0.0
    scale: float = 0.0


_STEADY = Response()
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
        return next((x for x, epsilon in pairs if 0 < (epsilon.number or 0) <= limit and exponent_in(x)), None)

    return program.rewritten(bare)


def exponent_in(total: Node) -> Node | None:
    """u = s - max(s), if this is sum(exp(u)), and so at least 1."""
    return total.args[0].args[0] if total.op == "sum" and maximum_in(total.args[0], total.over) else None


def maximum_in(weight: Node, over: frozenset[Axis]) -> Node | None:
    """The maximum or pivot m of s along these axes, if this is exp(s - m), and so at most 1."""
    if weight.op != "exp" or weight.args[0].op != "sub":
        return None
    scores, shift = weight.args[0].args
    return shift if shift.op in ("max", "pivot") and shift.args[0] is scores and shift.over == over else None
