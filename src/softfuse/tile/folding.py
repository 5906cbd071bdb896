"""Folds a column's shift and factor into the exponent, as a backward pass can with a row's pivot and sum."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from softfuse.algebra.exponents import as_shifted
from softfuse.ir.nodes import BOOL, FALSE, OF_NORMAL, Node, var, with_precision
from softfuse.ir.transform import replace, walk
from softfuse.tile.statements import Let, Statement, expressions, layout

_LARGEST_OFFSET = 64.0  # whose rounding leaves a weight 16 bits


class Folded(NamedTuple):
    """`body` serves a tile unless one of its columns is `inaccurate`. It has `offsets` as further column terms."""

    body: list[Statement]
    offsets: list[Node]
    inaccurate: Node | None


def fold_exponents(statements: Sequence[Statement], terms: Mapping[Node, Node]) -> Folded:
    """f * exp2((s - p) * c) = exp2(s * c + (log2(f) - p * c)), which saves two instructions of four for each score.

    `terms` has the column terms, each with the variable that the producer knows it by.
    """
    body, offsets, inaccurate = list(statements), [], FALSE
    values = {x.target: x.value for x in body if isinstance(x, Let)}
    for let in (x for x in statements if isinstance(x, Let) and x.target.is_large):
        shifted = as_shifted(let.value, values)
        if shifted is None or shifted.shift not in terms or let not in body:
            continue
        offset = -terms[shifted.shift] * shifted.scale
        use = _only_use(let.target, body)
        if use and use.op == "mul" and (factor := next((terms[x] for x in use.args if x in terms), None)):
            offset += with_precision(factor.apply("log2"), OF_NORMAL)  # not finite unless the factor is ordinary
            body = [_replaced(x, {use: let.target}) for x in body]
        offsets.append(var("offset", layout(shifted.shift), offset.dtype))
        folded = shifted.scores.apply("fma", shifted.scale, offsets[-1]).apply("exp2")
        body[body.index(let)] = Let(let.target, folded, let.label)
        body.append(Let(offsets[-1], offset))  # for the producer, after all that it reads
        inaccurate |= ~(offsets[-1].apply("abs") < _LARGEST_OFFSET)
    if not offsets:
        return Folded(body, [], None)
    flag = var("inaccurate", layout(offsets[0]), BOOL)
    return Folded([*body, Let(flag, inaccurate)], offsets, flag)


def _only_use(variable: Node, body: Sequence[Statement]) -> Node | None:
    roots = [x for statement in body for x in expressions(statement)]
    uses = [x for x in walk(roots) if variable in x.args]
    return uses[0] if len(uses) == 1 and variable not in roots else None


def _replaced(statement: Statement, table: Mapping[Node, Node]) -> Statement:
    if not isinstance(statement, Let) or table.keys().isdisjoint(walk([statement.value])):
        return statement
    return Let(statement.target, replace([statement.value], table)[0], statement.label)
