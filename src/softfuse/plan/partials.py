"""Buffers for the sums that many blocks add to."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from softfuse.algebra.factors import as_matrix_product, split
from softfuse.algebra.online import Recurrence
from softfuse.ir import transform
from softfuse.ir.axes import Axis, ordered
from softfuse.ir.nodes import Node, const, reduce
from softfuse.ir.program import Output, output_of
from softfuse.ir.transform import frontier, use_counts, walk
from softfuse.plan.fragments import in_fragments


def partial_sums(
    sums: list[Node], roots: list[Node], part: Axis, for_pipeline: bool
) -> tuple[tuple[Output, ...], dict[Node, Node]]:
    """An output for each sum, and what stands for it in `roots`. Sums that are only added up share one buffer."""
    outputs: list[Output] = []
    totals: dict[Node, Node] = {}
    for first, *others in _like_terms(sums, roots):
        output = _buffer_for(first, part)
        if for_pipeline and first.op == "sum" and as_matrix_product(first):
            output = in_fragments(output)
        outputs += [output, *(replace(output, value=other) for other in others)]
        totals |= {first: reduce("sum", output.read(), [part]), **dict.fromkeys(others, const(0, first.dtype))}
    return tuple(outputs), totals


def crossing_states(down: Recurrence, part: Axis) -> tuple[tuple[Output, ...], dict[Node, Node]]:
    """The step of each state, on a buffer with a copy for each part, and what stands for each reduction afterwards.

    By then the parts have been merged into the first.
    """
    states = {x: output_of(x, x.attr.name, ((axis,) for axis in (part, *_long_last(x.axes)))) for x in down.init}
    steps = transform.replace(down.step.values(), {x: state.read() for x, state in states.items()})
    merged = {node: transform.substitute(states[x].read(), {part: const(0)}) for node, x in down.finish.items()}
    return tuple(replace(state, value=step) for state, step in zip(states.values(), steps, strict=True)), merged


def _long_last(axes: frozenset[Axis]) -> list[Axis]:
    return sorted(ordered(axes), key=lambda axis: axis.long)


def _like_terms(sums: list[Node], roots: list[Node]) -> list[list[Node]]:
    nodes, uses = walk(roots), use_counts(roots)
    groups: dict[object, list[Node]] = defaultdict(list)
    waiting = dict.fromkeys(sums)
    for total in (node for node in reversed(nodes) if node.op == "add"):
        for term in frontier(total.args, lambda node: node.op != "add" or uses[node] > 1):
            inner, *factor = split(term, lambda node: not node.axes and node.op == "const")
            only_here = all(uses[node] == 1 for node in walk([term], lambda node: not node.over) if node.axes)
            if inner in waiting and inner.op == "sum" and only_here:
                groups[total, inner.axes, *factor].append(inner)
                del waiting[inner]
    return [*groups.values(), *([node] for node in waiting)]


def _buffer_for(node: Node, part: Axis) -> Output:
    product = as_matrix_product(node)
    last = (*(node.attr.targets if node.op == "scatter" else ()), *((product.width,) if product else ()))
    axes = (part, *_long_last(node.axes.difference(last)), *last)
    return output_of(node, node.name_or("partial"), ((axis,) for axis in axes))
