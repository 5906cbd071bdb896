"""Seeds where a mask or bias that regions recompute has another use, for which it would be stored after all.

They are such as a count of a mask's entries, the maximum of a decay, or a second product with it.
"""

from __future__ import annotations

from collections.abc import Container

from torch import fx

from softfuse.frontend.inlining import Inlining
from softfuse.frontend.lowered import Lowered
from softfuse.frontend.round_trips import recomputed_for, run_by_pytorch
from softfuse.frontend.seeds import Seed, is_float, kind, paired_from, reached
from softfuse.frontend.sizes import example_of, hinted_shape, now_or_guarded, numel, two_longest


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
    stored = run_by_pytorch(graph, lowered)

    def is_stored(bias: fx.Node) -> bool:
        parts = (x for x in recomputed_for(bias, lowered) & stored & lowered.inlined if kind(x) == "pointwise")
        return bias in stored or any(is_float(x) and two_longest(x) == two_longest(bias) for x in parts)

    return {x for x, bias in escapes.items() if is_stored(bias)}  # type: ignore[arg-type]
