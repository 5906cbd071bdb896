"""Recognising subscripts that are strided views."""

from __future__ import annotations

import math
import weakref
from typing import NamedTuple

from softfuse.ir.axes import Axis, Dim, Size, same_size, simplified
from softfuse.ir.nodes import Node


class Affine(NamedTuple):
    """offset + sum(step * index(axis))"""

    offset: Size
    steps: dict[Axis, Size]

    def scaled(self, factor: Size) -> Affine:
        return Affine(self.offset * factor, {axis: step * factor for axis, step in self.steps.items()})

    def plus(self, other: Affine) -> Affine:
        steps = {axis: self.steps.get(axis, 0) + other.steps.get(axis, 0) for axis in self.steps | other.steps}
        return Affine(simplified(self.offset + other.offset), steps)


_forms: weakref.WeakKeyDictionary[Node, Affine | None] = weakref.WeakKeyDictionary()


def affine(node: Node) -> Affine | None:
    try:
        return _forms[node]
    except KeyError:
        return _forms.setdefault(node, _affine(node))


def _affine(node: Node) -> Affine | None:
    if node.op == "const":
        return Affine(node.attr, {})
    if node.op == "index":
        return Affine(0, {node.attr: 1})
    if node.op not in ("add", "sub", "mul", "neg"):
        return None
    a, b = affine(node.args[0]), affine(node.args[-1])
    if a is None or b is None:
        return None
    if node.op == "mul":
        return b.scaled(a.offset) if not a.steps else a.scaled(b.offset) if not b.steps else None
    return a.scaled(-1) if node.op == "neg" else a.plus(b if node.op == "add" else b.scaled(-1))


def factors_of(subscript: Node, size: Size) -> Dim | None:
    """The axes, outermost first, if the subscript visits each position of a dimension once and in order."""
    form = affine(subscript)
    if form is None or form.offset != 0:
        return None
    steps, dim, covered = dict(form.steps), [], 1
    while steps:
        inner = next((axis for axis, step in steps.items() if same_size(step, covered)), None)
        if inner is None:
            return None
        del steps[inner]
        dim.append(inner)
        covered *= inner.size
    return tuple(reversed(dim)) if same_size(covered, size) else None


def cancels(node: Node, rows: Axis, columns: Axis) -> bool:
    """Whether a subscript stays the same when row and column move together."""
    form = affine(node)
    return form is not None and form.steps.get(rows, 0) + form.steps.get(columns, 0) == 0


def may_meet(a: Node, b: Node) -> bool:
    """Whether two subscripts can be equal, each at positions of its own."""
    if (first := affine(a)) is None or (second := affine(b)) is None:
        return True
    steps = [*first.steps.items(), *second.scaled(-1).steps.items()]
    gap, reaches = second.offset - first.offset, [step * (axis.size - 1) for axis, step in steps]
    if not all(isinstance(x, int) for x in (gap, *(step for _, step in steps))):
        return True
    if (stride := math.gcd(*(step for _, step in steps))) and gap % stride:
        return False
    is_known = all(isinstance(x, int) for x in reaches)
    return not is_known or sum(min(x, 0) for x in reaches) <= gap <= sum(max(x, 0) for x in reaches)
