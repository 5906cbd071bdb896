"""Chooses what the forward pass keeps for the backward pass."""

from __future__ import annotations

from typing import NamedTuple

from softfuse.algebra.factors import as_matrix_product
from softfuse.ir.nodes import Node
from softfuse.ir.ops import OPS
from softfuse.ir.program import Output, Program, output_of
from softfuse.ir.transform import dependents, frontier, replace, walk


class Passes(NamedTuple):
    """`forward` has the program's own outputs first. `saved` has the output of it that holds each kept value."""

    forward: Program
    saved: dict[Node, Output]

    def reading_saved(self, backward: Program) -> Program:
        return backward.with_values(replace(backward.values, {node: x.read() for node, x in self.saved.items()}))


def choose_saved(forward: Program, backward: Program) -> Passes:
    """Keep each small value that took a sweep to find. Everything large is computed again."""
    costly = dependents(forward.values, lambda node: node.reduces_large)
    # The position of a maximum comes with it for almost nothing.
    maxima = {(node.args, node.over) for node in costly if node.op == "max"}
    costly.update(x for x in walk(backward.values) if x.op == "argmax" and (x.args, x.over) in maxima)
    kept = frontier(backward.values, lambda node: node in costly and not node.is_large)

    # A result in half precision serves only if it is a product's. A rounded maximum would equal no score.
    compared = set(walk(x for x in walk(backward.values) if x.op in OPS and OPS[x.op].stepwise))
    wide = dependents(forward.values, lambda node: not node.is_large and as_matrix_product(node) is not None) - compared
    usable = (x for x in forward.outputs if x.buffer.dtype == x.value.dtype or x.value in wide)
    results = {output.value: output for output in usable if output.value.axes == set(output.axes)}
    saved = {node: results.get(node) or output_of(node, node.name_or(node.op)) for node in kept}
    added = [output for node, output in saved.items() if node not in results]
    return Passes(Program((*forward.outputs, *added)), saved)
