"""Moves the constant scale of some scores behind the subtraction of their pivot, where it joins log2(e)."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch

from softfuse.algebra.detaching import attached
from softfuse.algebra.exponents import scale_of
from softfuse.ir.nodes import FLOAT, LIKELY, Node, labelled, rebuild, reduce
from softfuse.ir.program import Program
from softfuse.ir.ties import is_detached
from softfuse.ir.transform import replace, users_of, walk


def scales_after_pivots(program: Program, keeps_ties: bool) -> dict[Node, Node]:
    """x * c - pivot(x * c) = (x - pivot(x)) * c for a constant c > 0.

    The subtraction stays first. Fused with the scaling, it would not give 0 for the largest of huge scores.
    """
    nodes = walk(program.values)
    users, within_scores = users_of(nodes), set(walk(x for x in nodes if x.is_large))
    extremes = [x for x in nodes if x.op in ("max", "argmax") and x.reduces_large]
    logged = {x for x in extremes if x.op == "max" and x not in within_scores and is_detached(x) and not keeps_ties}
    table: dict[Node, Node] = {}
    for difference in (x for x in nodes if x.op == "sub" and x.args[1].op == "pivot" and x.args[0].is_large):
        scores, pivot = difference.args
        if pivot.args[0] is not scores or {*users[scores]} != {difference, pivot} or scores in program.values:
            continue
        *masks, scaled = _layers(scores)
        scale = scale_of(scaled) or 0
        # A finite mask in it could overflow with the scale and not without, or the other way round.
        if not 1e-6 < scale < 1e6 or scaled.args[0].op not in ("sum", "tanh") or table.keys() & walk([scores]):
            continue
        maxima = [x for x in extremes if attached(x.args[0]) is attached(scores)]
        if not logged.issuperset(maxima):  # or a tile would take two maxima, to save one multiplication
            continue
        is_alone = users[pivot] == [difference] and pivot not in program.values
        if all(any(x.number == -math.inf for x in mask.args[1:]) for mask in masks):
            if not is_alone and (keeps_ties or not pivot.axes or sum(x.is_large for x in users[pivot]) > 1):
                continue
            # Rounding keeps the order of numbers, so these are the very same maxima.
            table |= {x: _scaled_again(x, scaled) for x in (*maxima, *[pivot] * (not is_alone))}
        elif not is_alone or maxima or keeps_ties:  # a finite mask that is divided by the scale does not come back
            continue
        elif scale < 1:  # and it could overflow, so a power of two stays, which is free in a full tile
            scale = 2 * math.frexp(scale)[0]
        plain = _divided(scores, scale)
        table[difference] = labelled((plain - _over(pivot, plain)) * scale, difference.label)
    return table


def _layers(scores: Node) -> list[Node]:
    """The masks from the outside in, and what they hide."""
    found = [scores]
    while (at := _visible(found[-1])) is not None:
        found.append(found[-1].args[at])
    return found


def _visible(node: Node) -> int | None:
    """The position of the scores among a mask's arguments."""
    if node.op != "where":
        return None
    if node.args[0].attr == LIKELY or node.args[2].number is not None:
        return 1
    return 2 if node.args[1].number is not None else None


def _divided(scores: Node, divisor: float) -> Node:
    *masks, scaled = _layers(scores)
    result = scaled.args[0] * ((scale_of(scaled) or 1) / divisor)
    again = {scaled: result * divisor}  # from the product itself, both would wait in registers
    for mask in reversed(masks):
        others = (x * (1 / divisor) for x in replace(mask.args[1:], again))
        branches = (result if at == _visible(mask) else x for at, x in enumerate(others, 1))
        result = rebuild(mask, (mask.args[0], *branches))
    return result


def _over(reduction: Node, scores: Node) -> Node:
    return labelled(reduce(reduction.op, scores, reduction.over), reduction.label)


def _scaled_again(reduction: Node, scaled: Node) -> Node:
    plain = _over(reduction, _divided(reduction.args[0], scale_of(scaled) or 1))
    result = plain.apply(scaled.op, scaled.args[1])
    if reduction.op != "pivot":
        return result
    floor = torch.finfo(result.dtype).min  # where an empty row must stay, or it would outweigh what it is joined with
    return plain.apply("eq", floor).where(floor, result.apply("maximum", floor))


def power_of_two(node: Node) -> float | None:
    """The constant below 1 by which this scales scores without rounding them."""
    scale = scale_of(node) if node.is_large and node.inexact and node.dtype == FLOAT else None
    return scale if scale and 1e-6 < scale < 1 and math.frexp(scale)[0] == 0.5 else None


def with_exact_scale_last(node: Node, uses: Mapping[Node, int]) -> Node | None:
    """exp((x * a - p) * c) = exp((x - p / a) * (a * c)) and max(x * a) = max(x) * a, bit for bit, if a is 2**-n."""
    if node.op in ("max", "pivot") and (exact := power_of_two(node.args[0])):
        return rebuild(node, (node.args[0].args[0], *node.args[1:])) * exact
    if node.op != "exp" or node.attr:
        return None
    (exponent,) = node.args
    scale, difference = (c, exponent.args[0]) if exponent.op == "mul" and (c := scale_of(exponent)) else (1, exponent)
    if difference.op != "sub" or difference.args[1].is_large or uses[difference] > 1 or scale < 1:
        return None
    if not (exact := power_of_two(difference.args[0])):
        return None
    shift, floor = difference.args[1], torch.finfo(FLOAT).min
    shift = shift.apply("eq", -math.inf).where(shift, (shift * (1 / exact)).apply("maximum", floor))
    return rebuild(node, [(difference.args[0].args[0] - shift) * (exact * scale)])
