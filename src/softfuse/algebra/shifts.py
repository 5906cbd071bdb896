"""Proves that a program ignores the maximum that it subtracts for stability."""

from __future__ import annotations

import math
from typing import NamedTuple

from softfuse.algebra.detaching import detached
from softfuse.ir.nodes import Node, labelled, reduce
from softfuse.ir.program import Program
from softfuse.ir.transform import replace, walk


class Response(NamedTuple):
    """When the maximum grows by t, a value x becomes x * exp(scale * t) + shift * t. At most one is not 0."""

    shift: float = 0.0
    scale: float = 0.0


_STEADY = Response()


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
    """A result that ignores a maximum gives it no gradient, and any pivot serves in its place."""
    maxima = [node for node in walk(program.values) if node.op == "max" and node.dtype.is_floating_point]
    for maximum in reversed(maxima):
        found = responses(program, maximum)
        # log(0) would hide the NaN that a true maximum of -inf gives an empty row.
        if any(node.op == "log" and response != _STEADY for node, response in found.items()):
            stand_in = detached(maximum)
        else:
            stand_in = labelled(reduce("pivot", maximum.args[0], maximum.over), maximum.label)
        pairs = zip(program.values, replace(program.values, {maximum: stand_in}), strict=True)
        program = program.with_values(new if found[old] == _STEADY else old for old, new in pairs)
    return program
