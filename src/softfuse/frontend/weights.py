"""Seeds of weights that come from positions, or from one side alone, and so from no product or broadcast of floats.

They are such as a Gaussian of the distance, a Toeplitz matrix, or a causal softmax of one logit for each key.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Set

from torch import fx

from softfuse.frontend.enclosed import FEWEST_SCORES
from softfuse.frontend.seeds import FARTHEST, Seed, is_float, is_no_operand, kind, matrices, paired_from
from softfuse.frontend.sizes import example_of, hinted_shape, is_less, now_or_guarded, numel, two_longest

_SAVING = 4  # times the product's result, which the weights must be for a kernel to pay


def weight_seeds(graph: fx.Graph, tracked: Set[fx.Node], inlined: Set[fx.Node]) -> list[Seed]:
    seeds, taken = [], tracked | inlined
    for product in graph.nodes:
        if kind(product) != "product" or len(hinted_shape(product)) < 2 or not is_float(product):
            continue
        for weights in matrices(product) if numel(product) else ():
            if product in tracked and not is_no_operand(hinted_shape(weights)[-2:], product):
                continue
            steps = _steps_from_small(weights, tracked if product in tracked else taken)
            is_summed = steps and hinted_shape(matrices(product)[0])[-1] in two_longest(steps[0])  # unlike features
            if is_summed and (found := [*_first_steps(steps)]) and _is_worth_it(found, steps, product):
                seeds += found
    return seeds


def _steps_from_small(weights: fx.Node, taken: Container[fx.Node]) -> list[fx.Node]:
    """The ops on values with all the weights' rows and columns. There are none if something as large is stored."""
    while kind(weights) == "view" and numel(weights.all_input_nodes[0]) == numel(weights):
        weights = weights.all_input_nodes[0]  # `matmul` may have folded a batch into the rows
    steps = [weights]
    for node in steps:
        if kind(node) in (None, "product", "random") or node in taken or len(steps) > FARTHEST:
            return []
        inputs = (x for x in node.all_input_nodes if two_longest(x) == two_longest(weights))
        steps += [x for x in inputs if x not in steps]
    others = (x for node in steps for x in node.all_input_nodes if x not in steps)
    return steps if all(numel(x) * 8 < numel(weights) for x in others) else []


def _first_steps(steps: list[fx.Node]) -> Iterator[Seed]:
    """Elementwise ones that pair rows with columns, or that work on a matrix which was only filled or expanded."""
    begun = set[fx.Node]()
    for node in sorted(steps):
        if not begun.isdisjoint(node.all_input_nodes):
            begun.add(node)
        elif kind(node) == "pointwise":
            begun.add(node)
            whole = next((at for at, x in enumerate(node.args) if isinstance(x, fx.Node) and x in steps), None)
            yield Seed(node, False, needs_kernel=True, large=whole)


def _is_worth_it(seeds: list[Seed], steps: list[fx.Node], product: fx.Node) -> bool:
    """Dynamo traces again if the answer changes."""
    largest = example_of(max((x for x in steps if kind(x) != "view"), key=numel))
    lengths = [paired_from(seed.node, seed.large) for seed in seeds]
    return (
        None not in lengths
        and is_less(FEWEST_SCORES, largest.numel())
        and is_less(_SAVING * example_of(product).numel(), largest.numel())
        and now_or_guarded(max(filter(None, lengths), default=0), largest.shape[-2:])
    )
