"""A bias that a region recomputes, and that also comes back to it from elsewhere, as its own threshold does.

Both must round it alike, or no element would equal that threshold.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator

from torch import fx

from softfuse.frontend.closure import closure
from softfuse.frontend.inlining import IS_READ, Inlining
from softfuse.frontend.lowered import Lowered
from softfuse.frontend.seeds import is_float, kind, op_name
from softfuse.frontend.sizes import area, numel, two_longest

# A matrix is worth a warning if both sides are this long, and it is this many times what it is made from.
_LARGE = 32


def leave_to_pytorch(graph: fx.Graph, lowered: Lowered) -> bool:
    """Marks what must be read, and not recomputed. Says whether any is new."""
    run, marked = run_by_pytorch(graph, lowered), set[fx.Node]()
    for comparison, biases, behind in _compared(lowered):
        theirs = biases if any(_picks(x, lowered) for x in behind) else biases & run
        # If it is a vector that PyTorch finds, the comparison need not be stored.
        marked |= {comparison if 2 * area(x) >= area(comparison) else x for x in theirs}
    marked = {x for x in marked if IS_READ not in x.meta}
    for node in marked:
        node.meta[IS_READ] = True
    return bool(marked)


def seeds_that_share_bits(lowered: Lowered) -> set[fx.Node]:
    """At both ends, where it comes from another region."""
    ends = set[fx.Node]()
    for comparison, _, behind in _compared(lowered):
        ends |= behind | closure([comparison], lambda x: x.users if x in lowered.inlined else ())
    return {seed for x in ends if x in lowered.tracked for seed in lowered.tracked[x].seeds}


def stored_on_the_way(graph: fx.Graph, lowered: Lowered) -> list[fx.Node]:
    """The matrices that PyTorch stores only to hand a region something small, such as their median."""
    behind, returned = _sources(lowered.buffers), graph.output_node().all_input_nodes
    twice, inlining = behind & lowered.inlined & run_by_pytorch(graph, lowered), Inlining()
    large = {x for x in twice if is_float(x) and kind(x) != "view" and _LARGE * inlining.stored(x) <= numel(x)}
    large = {x for x in large if [0, 0, *two_longest(x)][-2] >= _LARGE}
    large -= {x for result in returned for x in _sources([result]) if 2 * area(result) >= area(x)}
    return sorted(large)[-1:]


def run_by_pytorch(graph: fx.Graph, lowered: Lowered) -> set[fx.Node]:
    """With the regions' results that it reads."""
    found = {graph.output_node()}
    for node in reversed(graph.nodes):
        readers = (x for x in node.users if x in found and x not in lowered.tracked)
        if node in lowered.buffers or any(not op_name(x).startswith("sym_") for x in readers):
            found.add(node)
    return found


def recomputed_for(node: fx.Node, lowered: Lowered) -> set[fx.Node]:
    """It, all that is inlined into it, and what those read."""
    return closure([node], lambda x: _operands(x) if x in lowered.inlined else ())


def _compared(lowered: Lowered) -> Iterator[tuple[fx.Node, set[fx.Node], set[fx.Node]]]:
    """Each inlined test of floats that meets some of them again, with those, and all that leads to what it reads."""
    for node in lowered.inlined:
        if kind(node) == "pointwise" and not is_float(node) and any(map(is_float, node.all_input_nodes)):
            own = recomputed_for(node, lowered)
            behind = _sources(x for x in own if x in lowered.buffers)
            if biases := {x for x in own & behind & lowered.inlined if is_float(x) and kind(x) != "creation"}:
                yield node, biases, behind


def _picks(node: fx.Node, lowered: Lowered) -> bool:
    """Whether it takes a few elements of a large value, such as a column. No kernel finds those."""
    large = [x for x in (node, *node.all_input_nodes) if x in lowered.tracked and lowered.tracked[x].is_large]
    is_small = node in lowered.tracked and node not in large and node.target is not operator.getitem
    return is_small and kind(node) in ("view", "move", "lookup") and (node in lowered.seeds or bool(large))


def _sources(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """These, and all whose elements they may hold."""
    return closure(nodes, lambda x: () if kind(x) == "product" else _operands(x))


def _operands(node: fx.Node) -> list[fx.Node]:
    return [] if kind(node) == "creation" or op_name(node).startswith("sym_") else node.all_input_nodes
