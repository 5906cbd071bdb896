"""Chooses what the forward pass keeps for the backward pass."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from typing import NamedTuple

from softfuse.algebra.factors import as_matrix_product
from softfuse.ir.nodes import Node, narrow
from softfuse.ir.program import Output, Program, output_of
from softfuse.ir.transform import dependents, frontier, replace, walk


class Passes(NamedTuple):
    """`forward` has the program's own outputs first. Each kept value is the sum of its `terms`, which are outputs."""

    forward: Program
    terms: dict[Node, tuple[Output, ...]]

    @property
    def saved(self) -> tuple[Output, ...]:
        return tuple(itertools.chain(*self.terms.values()))

    def reading_saved(self, backward: Program) -> Program:
        reads = {node: functools.reduce(Node.__add__, map(Output.read, terms)) for node, terms in self.terms.items()}
        return backward.with_values(replace(backward.values, reads))


def choose_saved(forward: Program, backward: Program) -> Passes:
    """Keep each small value that took a sweep to find. Everything large is computed again."""
    costly = dependents(forward.values, lambda node: node.reduces_large)
    # The position of a maximum comes with it for almost nothing.
    maxima = {(node.args, node.over) for node in costly if node.op == "max"}
    costly.update(x for x in walk(backward.values) if x.op == "argmax" and (x.args, x.over) in maxima)
    kept = frontier(backward.values, lambda node: node in costly and not node.is_large)

    # A result in half precision serves only if it is a product's. A rounded maximum would equal no score.
    compared = set(walk(x for x in walk(backward.values) if x.is_stepwise))
    wide = dependents(forward.values, lambda node: not node.is_large and as_matrix_product(node) is not None) - compared
    usable = (x for x in forward.outputs if x.buffer.dtype == x.value.dtype or x.value in wide)
    results = {output.value: output for output in usable if output.value.axes == set(output.axes)}
    kept = [x for x in kept if x in results or x not in wide or not _follows_from(x, {*kept}, costly)]
    terms = {
        node: _terms(results[node]) if node in results else (output_of(node, node.name_or(node.op)),) for node in kept
    }
    added = [output for output in itertools.chain(*terms.values()) if output not in forward.outputs]
    return Passes(Program((*forward.outputs, *added)), terms)


def _follows_from(node: Node, kept: set[Node], costly: set[Node]) -> bool:
    """Whether elementwise work on other values that are kept gives it back."""
    reached = walk(node.args, lambda x: x in costly and x not in kept)
    return node.is_elementwise and all(x in kept or x not in costly or x.is_elementwise for x in reached)


def _terms(result: Output) -> tuple[Output, ...]:
    """A result, and what rounding took from it.

    An error in `rowsum(dO * O)` is the same for a whole row of scores, so it does not average out as eager's do.
    """
    value, dtype = result.value, result.buffer.dtype
    if dtype == value.dtype:
        return (result,)
    remainder = dataclasses.replace(result.buffer, name=f"{result.buffer.name}_remainder")
    return result, Output(remainder, result.dims, value - narrow(value, dtype))
