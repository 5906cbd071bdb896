"""Gives a sweep that runs in PyTorch its scores from a kernel.

PyTorch rounds a score otherwise than a kernel does. It would then miss a threshold that a kernel found, and exceed a
huge maximum by enough to overflow. So a kernel writes each chunk as far as it can, and PyTorch goes on from there.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import sympy

from softfuse.algebra.factors import as_matrix_product
from softfuse.algebra.online import derive_recurrence
from softfuse.ir.axes import Axis, Dim, Symbols
from softfuse.ir.interpret import operands_of
from softfuse.ir.nodes import Node, const, index
from softfuse.ir.program import Output, Program, output_of
from softfuse.ir.ties import is_loose
from softfuse.ir.transform import dependents, expand_axes, frontier, walk
from softfuse.plan.mixing import mixings, shared_by_heads
from softfuse.plan.sweep import BY_PYTORCH, Sweep, are_few


class Window(NamedTuple):
    """Within a chunk, `axis` from `start` stands for an axis of the sweep."""

    axis: Axis
    start: sympy.Symbol


class Feed(NamedTuple):
    """`sweep` writes one chunk of the `scores`. Their buffers have a dimension for each of `axes`."""

    sweep: Sweep
    axes: Dim
    windows: dict[Axis, Window]
    scores: dict[Node, Output]

    def placed(self, symbols: Symbols, chunk: Mapping[Axis, range]) -> dict:
        """The symbols with which the sweep writes this chunk."""
        starts = {window.start: chunk[axis].start for axis, window in self.windows.items()}
        return {**symbols, **starts, **{window.axis.size: len(chunk[axis]) for axis, window in self.windows.items()}}


def chunked_axes(sweep: Sweep) -> Dim:
    """Heads that are mixed stay whole: they are reduced within the tile, or each would find all the scores again."""
    added = {output.value for output in sweep.shared}
    added |= {node for node in walk(output.value for output in sweep.crossing) if node.over == {sweep.rows}}
    grid = sweep.batch if sweep.has_few_rows else (*sweep.batch, sweep.rows)
    repeating = (*mixings(sweep.nodes).values(), *shared_by_heads(sweep.nodes))
    whole = frozenset().union(*repeating, *(x.over for x in sweep.nodes if x not in added))
    return tuple(x for x in grid if x not in whole)


def unformed_terms(sweep: Sweep) -> set[Node]:
    """Those of sums that PyTorch takes as matrix products."""
    return {x.args[0] for x in sweep.nodes if x.op == "sum" and (as_matrix_product(x) or operands_of(x) != x.args)}


def feed_of(sweep: Sweep, may_turn: bool) -> Feed | None:
    """The kernel's share of a chunk, if it has any.

    A chunk may have too few rows to give every core a block. If `may_turn`, the blocks lie along the columns instead.
    """
    axes, roots = (*sweep.batch, *sweep.streamed[:-1], sweep.rows, sweep.columns), sweep.program.values
    left = dependents(roots, lambda x: x.op in BY_PYTORCH or not x.over.isdisjoint(axes))
    possible = dependents(roots, is_loose) - left - unformed_terms(sweep)
    scores = frontier(roots, lambda x: x in possible and x.axes.issubset(axes))
    if not scores:
        return None
    windows = {axis: _window(axis) for axis in chunked_axes(sweep)}
    moved = {axis: (index(x.axis) + const(x.start), (x.axis,)) for axis, x in windows.items()}
    *batch, rows, columns = dims = [windows[axis].axis if axis in windows else axis for axis in axes]
    outputs = {x: output_of(expand_axes(x, moved), x.name_or("scores"), ((axis,) for axis in dims)) for x in scores}
    if may_turn and not (sweep.has_numbered_blocks or are_few(rows) or are_few(columns)):
        rows, columns = columns, rows
    writing = Sweep(
        tuple(batch), rows, (columns,), sweep.part.fresh(), derive_recurrence(frozenset({columns}), (), {}),
        owned=(), written=tuple(outputs.values()), shared=(), keeps_ties=sweep.keeps_ties,
    )  # fmt: skip
    return Feed(writing, axes, windows, outputs)


def leaves_scores_to_pytorch(sweep: Sweep, feed: Feed | None) -> bool:
    """Whether PyTorch would round what another sweep's kernel may compute too, as where a sum over heads is in it."""
    roots, fed = sweep.program.values, feed.scores if feed else {}
    own = set(walk(roots, lambda x: x not in fed)).difference(fed, dependents(roots, lambda x: x.op in BY_PYTORCH))
    return any(map(is_loose, own))


def splits_a_function(program: Program) -> bool:
    """Whether PyTorch and a kernel might both evaluate one approximate op, as in `exp(s) >= exp(sort(s))`."""
    nodes = walk(program.values)
    in_pytorch: set[Node] = set()
    for node in nodes:  # a small value is stored, so a kernel can go on from it
        if node.is_large and (node.op in BY_PYTORCH or not in_pytorch.isdisjoint(node.args)):
            in_pytorch.add(node)
    of_scores = dependents(program.values, lambda x: x.is_large)
    places: defaultdict[str, set[str]] = defaultdict(set)
    for node in nodes if in_pytorch else ():
        if node.is_approximate and node in of_scores:
            places[node.op].add("PyTorch" if node in in_pytorch else "kernel" if node.is_large else "either")
    return any(len(found) > 1 for found in places.values())


def _window(axis: Axis) -> Window:
    return Window(Axis(sympy.Dummy("count", integer=True), axis.hint, axis.long), sympy.Dummy("start", integer=True))
