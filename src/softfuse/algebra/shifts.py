"""Proves that a program ignores a maximum that is subtracted for stability."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from softfuse.algebra.detaching import detached
from softfuse.algebra.quick import multiplies_only_halves
from softfuse.ir.axes import Axis
from softfuse.ir.nodes import FLOAT, Node, const, labelled, rebuild, reduce
from softfuse.ir.ops import COMPARISONS
from softfuse.ir.program import Program
from softfuse.ir.transform import replace, walk


class Response(NamedTuple):
    """When the maximum grows by t, a value x becomes x * exp(scale * t) + shift * t. At most one is not 0."""

    shift: float = 0.0
    scale: float = 0.0


_STEADY = Response()
# Beside a sum that is at least 1, these are below the last bit of float32, and far below that of a half.
_NEGLIGIBLE, _NEGLIGIBLE_IN_HALVES = 1.2e-7, 3e-5
_SELECTIONS = ("where", "maximum", "minimum", "at_least", "at_most")


def responses(program: Program, maximum: Node, of_gradients: bool = False) -> dict[Node, Response | None]:
    """How each node follows the maximum; None where it does so in some other way.

    With `of_gradients`, comparisons and indices are steady, since no gradient passes them.
    """
    found: dict[Node, Response | None] = {}
    for node in walk(program.values):
        args = [found[arg] for arg in node.args]
        if node is maximum:
            found[node] = Response(shift=1.0)
        elif all(arg == _STEADY for arg in args) or (of_gradients and not node.dtype.is_floating_point):
            found[node] = _STEADY
        else:
            known = [arg for arg in args if arg is not None]
            mixes_rows = bool(node.over & maximum.axes)
            found[node] = None if len(known) < len(args) or mixes_rows else _respond(node, known, of_gradients)
    return found


def _respond(node: Node, args: list[Response], of_gradients: bool) -> Response | None:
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
        case "max" | "pivot" if of_gradients:  # as a value, it could hide the NaN of an empty row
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
    """A result that ignores a maximum takes any pivot in its place. One that nearly does gives it no gradient."""
    maxima = [node for node in walk(program.values) if node.op == "max" and node.dtype.is_floating_point]
    for maximum in reversed(maxima):
        found = responses(program, maximum)
        if _hides_an_empty_row(maximum, found, [x for x in program.values if found[x] == _STEADY]):
            stand_in = detached(maximum)
        else:
            stand_in = labelled(reduce("pivot", maximum.args[0], maximum.over), maximum.label)
        program = _replaced(program, maximum, stand_in, [found[x] == _STEADY for x in program.values])
        for shift, stopped in reversed(_shifts_from(maximum, program).items()):
            bare = _without_guards(program, maximum, shift)
            found = responses(bare, shift, of_gradients=True)
            program = _replaced(program, shift, stopped, [found[x] == _STEADY for x in bare.values])
    return program


def _hides_an_empty_row(maximum: Node, found: Mapping[Node, Response | None], values: Sequence[Node]) -> bool:
    """A true maximum of -inf makes its weights NaN. A pivot makes them 0, and only 0 / 0 gives the NaN back."""
    has_log = any(node.op == "log" and response != _STEADY for node, response in found.items())
    users = (x for x in walk(values) if maximum in x.args)
    return has_log or any(x is not maximum.args[0] - maximum for x in users)


def _replaced(program: Program, old: Node, new: Node, in_outputs: Sequence[bool]) -> Program:
    choices = zip(in_outputs, replace(program.values, {old: new}), program.values, strict=True)
    return program.with_values(changed if is_chosen else kept for is_chosen, changed, kept in choices)


def _shifts_from(maximum: Node, program: Program) -> dict[Node, Node]:
    """What is the maximum in some rows and is subtracted from its scores, with a copy that passes it no gradient.

    In other rows that may be a sink, or a stand-in for the -inf of an empty row.
    """
    nodes, stopped = walk(program.values), {maximum: detached(maximum)}
    for node in nodes:
        if node.op in _SELECTIONS and not node.is_large and not stopped.keys().isdisjoint(node.args):
            stopped[node] = rebuild(node, (stopped.get(x, x) for x in node.args))
    subtracted = {x.args[1] for x in nodes if x.op == "sub" and x.args[0] is maximum.args[0]}
    return {x: stopped[x] for x in nodes if x in stopped and (x is maximum or x in subtracted)}


def _without_guards(program: Program, maximum: Node, shift: Node) -> Program:
    """Where the shift is the maximum, sum(exp(s - shift)) is at least 1, so what keeps it from 0 is idle."""
    total = reduce("sum", (maximum.args[0] - shift).apply("exp"), maximum.over)
    in_float32 = _NEGLIGIBLE_IN_HALVES if multiplies_only_halves(program) else _NEGLIGIBLE
    negligible = in_float32 if total.dtype == FLOAT else 0

    def idle(node: Node) -> Node | None:
        number = next((x.number for x in node.args if x.number is not None), None)
        if total not in node.args or number is None or not number < 1:
            return None
        if node.op in COMPARISONS:
            return rebuild(node, (const(1, x.dtype) if x is total else x for x in node.args))
        return total if node.op in ("at_least", "maximum") or (node.op == "add" and 0 < number <= negligible) else None

    return program.rewritten(idle)


def maximum_in(weight: Node, over: frozenset[Axis]) -> Node | None:
    """The maximum or pivot m of s along these axes, if this is exp(s - m), and so at most 1."""
    if weight.op != "exp" or weight.args[0].op != "sub":
        return None
    scores, shift = weight.args[0].args
    return shift if shift.op in ("max", "pivot") and shift.args[0] is scores and shift.over == over else None
