"""Squared distances as matrix products: |a - b|^2 = |a|^2 - 2 a.b + |b|^2."""

from __future__ import annotations

import functools
from collections.abc import Container

import torch

from softfuse.algebra.detaching import attached
from softfuse.algebra.tolerances import Tolerance, tolerances
from softfuse.ir.axes import hinted_extent, long_axes
from softfuse.ir.nodes import DOUBLE, FLOAT, Node, cast, narrow, sum_over
from softfuse.ir.program import Program
from softfuse.ir.transform import frontier, walk

# Up to this many coordinates, their differences are taken one by one.
_FEW_COORDINATES = 4
# The rounding of the three terms, relative to their size. Tensor cores truncate each step of a sum.
_NOISE = {DOUBLE: 1e-14, FLOAT: 2.0**-19}


def norm_from_square(x: Node) -> Node:
    """A square root whose gradient at 0 is 0, as that of a norm is."""
    zero = x.apply("eq", 0)
    return zero.where(0, zero.where(1, x).apply("sqrt"))


def with_distances_as_products(program: Program) -> Program:
    if not any(map(_gap, walk(program.values))):
        return program
    program = program.rewritten(_without_root)
    in_exponents = {x for x, allowed in tolerances(program.values).items() if allowed == Tolerance.ABSOLUTE}
    return program.rewritten(functools.partial(_as_product, in_exponents))


def _without_root(node: Node) -> Node | None:
    """As in `cdist(a, b) ** 2`."""
    squares = frontier(node.args, lambda x: bool(x.over)) if node.op == "mul" and node.args[0] is node.args[1] else ()
    return next((x for x in squares if _gap(x) and norm_from_square(x) is node.args[0]), None)


def _as_product(in_exponents: Container[Node], node: Node) -> Node | None:
    """In float64, since the terms of near points cancel. Beside bfloat16's own errors, an exponent can bear that."""
    if not (gap := _gap(node)):
        return None
    points = _unrounded(gap).args
    is_rough = all(narrow(x, torch.bfloat16) is x for x in map(attached, (gap, *points)))
    dtype = FLOAT if is_rough and node in in_exponents else DOUBLE
    a, b = (cast(x, dtype) for x in points)
    first, second, product = (sum_over(x * y, node.over) for x, y in ((a, a), (b, b), (a, b)))
    distance = first + second - product * 2
    if dtype == FLOAT:  # compared with 0, which asks no two sweeps to round alike
        return (distance - first * (2 * _NOISE[FLOAT]) < 0).where(0, distance).apply("rough_gradient")
    return cast((distance < (first + second) * _NOISE[DOUBLE]).where(0, distance), FLOAT)


def _gap(node: Node) -> Node | None:
    """The difference of two points with many coordinates, if this is its squared norm."""
    if node.op != "sum" or not node.is_large or node.dtype != FLOAT or hinted_extent(node.over) <= _FEW_COORDINATES:
        return None
    term = _unrounded(node.args[0])
    if term.op != "mul" or term.args[0] is not term.args[1] or (gap := _unrounded(term.args[0])).op != "sub":
        return None
    return term.args[0] if all(len(long_axes(x.axes)) == 1 and node.over <= x.axes for x in gap.args) else None


def _unrounded(node: Node) -> Node:
    return node.args[0] if node.op == "narrow" else node
