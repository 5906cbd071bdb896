"""Seeds where a mask or bias that regions recompute has another use, for which it would be stored after all.

They are such as a count of a mask's entries, the maximum of a decay, or a second product with it.
"""

from __future__ import annotations

from collections.abc import Container

from torch import fx

from softfuse.frontend.inlining import Inlining
from softfuse.frontend.seeds import TAKEN_AS_LARGE, Seed, kind, paired_from, reached
from softfuse.frontend.sizes import example_of, hinted_shape, now_or_guarded, numel


def escape_seeds(graph: fx.Graph, tracked: Container[fx.Node], inlined: Container[fx.Node]) -> list[Seed]:
    seeds, inlining = [], Inlining()
    for node in graph.nodes:
        if kind(node) in (None, "unknown", "product", "random") or node in tracked or node in inlined:
            continue
        matrices = [x for x in node.args if isinstance(x, fx.Node) and x in inlined and len(hinted_shape(x)) > 1]
        if not (bias := max(matrices, key=numel, default=None)):
            continue
        node.meta[TAKEN_AS_LARGE] = node.args.index(bias)
        if (length := paired_from(node)) is None:
            continue
        own = {bias, node, *reached(node)}
        others = {x for user in own - {bias} if kind(user) != "product" for x in user.all_input_nodes} - own
        # Beside something else that is as large and is stored, there is little to save.
        saves = all(x in tracked or inlining.stored(x) * 8 < max(map(numel, own)) for x in others)
        if saves and now_or_guarded(length, example_of(bias).shape):
            seeds.append(Seed(node, False, needs_kernel=True))
    return seeds
