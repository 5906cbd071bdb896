"""Joins the states that a recurrence has reached on disjoint ranges."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import Tensor

from softfuse.algebra.online import Recurrence
from softfuse.ir.axes import Dim, Symbols
from softfuse.ir.interpret import Interpreter, Named
from softfuse.ir.nodes import Node


def merged(
    recurrence: Recurrence, axes: Sequence[Dim], first: Sequence[Tensor], second: Sequence[Tensor], symbols: Symbols
) -> list[Tensor]:
    """Each list has a tensor for each state, with one dimension for each of its `axes`."""
    known: Mapping[Node, Named] = {
        variable: Named(tensor, own)
        for variables, tensors in ((recurrence.init, first), (recurrence.other.values(), second))
        for variable, tensor, own in zip(variables, tensors, axes, strict=True)
    }
    values = Interpreter({}, symbols, first[0].device).run(list(recurrence.merge.values()), known)
    return [value.along(own) for value, own in zip(values, axes, strict=True)]
