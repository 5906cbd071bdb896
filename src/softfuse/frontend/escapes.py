"""Seeds where a mask or bias that regions recompute has another use, for which it would be stored after all.

They are such as a count of a mask's entries, the maximum of a decay, or a second product with it.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Container, Iterator

from torch import fx

from softfuse.frontend.inlining import STORED_FOR, Inlining
from softfuse.frontend.lowered import Lowered
from softfuse.frontend.seeds import Seed, is_float, kind, op_name, origin, paired_from, reached
from softfuse.frontend.sizes import example_of, hinted_shape, now_or_guarded, numel


def escape_seeds(graph: fx.Graph, tracked: Container[fx.Node], inlined: Container[fx.Node]) -> list[Seed]:
    seeds, inlining = [], Inlining()
    for node in graph.nodes:
        if kind(node) in (None, "unknown", "product", "random") or node in tracked or node in inlined:
            continue
        matrices = [x for x in node.args if isinstance(x, fx.Node) and x in inlined and len(hinted_shape(x)) > 1]
        if not (bias := max(matrices, key=numel, default=None)):
            continue
        seed = Seed(node, False, needs_kernel=True, large=node.args.index(bias))
        length = paired_from(node, seed.large)
        # Beside something else that is as large and is stored, there is little to save.
        saves = (x in tracked or inlining.stored(x) * 8 < numel(user) for user, x in _met_by(bias, seed))
        if length is not None and all(saves) and now_or_guarded(length, example_of(bias).shape):
            seeds.append(seed)
    return seeds


def _met_by(bias: fx.Node, seed: Seed) -> list[tuple[fx.Node, fx.Node]]:
    """The ops that keep it large from the seed on, each with its other operands."""
    large = [bias]
    for node in (seed.node, *reached(seed.node, seed.large)):
        if kind(node) != "product" and 2 * numel(node) >= numel(bias) and any(x in large for x in node.all_input_nodes):
            large.append(node)
    return [(user, x) for user in large[1:] for x in user.all_input_nodes if x not in large]


def of_stored_biases(graph: fx.Graph, lowered: Lowered) -> set[fx.Node]:
    """These save nothing. And a kernel's maximum would not equal any element of a bias that PyTorch has rounded."""
    if not (escapes := {x.node: x.node.args[x.large] for x in lowered.seeds.values() if x.large is not None}):
        return set()
    stored = {graph.output_node()}
    for node in reversed(graph.nodes):
        readers = (x for x in node.users if x in stored and x not in lowered.tracked)
        if node in lowered.buffers or any(not op_name(x).startswith("sym_") for x in readers):
            stored.add(node)
    return {x for x, bias in escapes.items() if bias in stored}


def store_round_trips(graph: fx.Graph, lowered: Lowered) -> bool:
    """Marks the biases that must be read, since their other use is PyTorch's. Says whether any is new."""
    uses = {origin(bias): use for bias, use, _ in _round_trips(graph, lowered) if use not in lowered.seeds}
    new = {bias: use for bias, use in uses.items() if STORED_FOR not in bias.meta}
    for bias, use in new.items():
        bias.meta[STORED_FOR] = use
    return bool(new)


def seeds_of_round_trips(graph: fx.Graph, lowered: Lowered) -> set[fx.Node]:
    """At both ends, where the other use is a region too."""
    return {x for _, use, met in _round_trips(graph, lowered) if use in lowered.seeds for x in (use, *met)}


def _round_trips(graph: fx.Graph, lowered: Lowered) -> Iterator[tuple[fx.Node, fx.Node, set[fx.Node]]]:
    """Each recomputed bias with another use whose result meets it again, as a threshold does, and the seeds where.

    Both must round it alike, or no element would equal that threshold.
    """
    entered: dict[fx.Node, set[fx.Node]] = defaultdict(set)  # the seeds of the scores that a value goes into
    for node in reversed(graph.nodes):
        for user in filter(_passes_on, node.users):
            own = lowered.tracked.get(user)
            entered[node] |= entered[user] | (own.seeds if own and own.is_large else set())
    for bias in (x for x in graph.nodes if x in lowered.inlined and is_float(x) and kind(origin(x)) != "creation"):
        users = {x: entered[x].union(lowered.tracked[x].seeds if x in lowered.tracked else ()) for x in bias.users}
        for use in (x for x in users if _passes_on(x) and (x in lowered.seeds or x not in lowered.computed)):
            recomputing = (seeds for x, seeds in users.items() if x is not use and x in lowered.computed)
            if met := entered[use].intersection(itertools.chain(*recomputing)):
                yield bias, use, met


def _passes_on(node: fx.Node) -> bool:
    """Whether its result may hold elements of its operands."""
    return kind(node) != "product" and not op_name(node).startswith("sym_") and not op_name(node).endswith("_like")
