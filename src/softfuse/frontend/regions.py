"""Settles which seeds become regions, and says why the others do not."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterable, Set
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from softfuse import compat
from softfuse.errors import report_fallback
from softfuse.frontend.empties import is_needed
from softfuse.frontend.enclosed import enclosed_seeds
from softfuse.frontend.escapes import escape_seeds, of_stored_biases
from softfuse.frontend.inlining import Inlining
from softfuse.frontend.labels import Frame, frames_of, quoted
from softfuse.frontend.lower import lower
from softfuse.frontend.lowered import Lowered
from softfuse.frontend.round_trips import leave_to_pytorch, seeds_that_share_bits, stored_on_the_way
from softfuse.frontend.seeds import (
    Seed,
    broadcast_seeds,
    guard_growth,
    is_hidden_layer,
    kind,
    matrices,
    op_name,
    pairs_points,
    product_seeds,
)
from softfuse.frontend.selectors import with_selectors_in_doubt
from softfuse.frontend.sizes import hinted_shape, numel
from softfuse.frontend.states import without_states
from softfuse.frontend.values import Shapes, Value
from softfuse.frontend.weights import weight_seeds
from softfuse.ir.affine import affine
from softfuse.ir.axes import hinted_extent, long_axes
from softfuse.ir.transform import dependents, walk
from softfuse.observe import recording
from softfuse.plan.biases import is_by_offset
from softfuse.plan.sweep import BY_PYTORCH
from softfuse.plan.wide import WIDE

_POOLED = 16  # times smaller than its scores. Such a summary of blocks still has both long axes
_RESPELL = (
    "Write this step with the ops in softfuse's table, or move it before the product or after the reduction,"
    " where values are small."
)
_MOVE_THE_BREAK = "Move the break to after the reduction. To look at a large value, use softfuse.inspect."
_KEEP_THE_SHAPE = "Keep the shape: write `s.masked_fill(~keep, -math.inf)` or `(s * keep).sum()` for `s[keep]`."
_REBUILD = "Build it from `arange`s, elementwise ops and look-ups in small tables."
_OF_A_BIAS = "Maxima and sums of a bias are fused, but not a ranking. Or compute that use from small tensors."
_BY_KERNEL = "Memory stays linear. For a kernel, use maxima, sums, running sums and the elementwise ops of the table."


@dataclass(frozen=True)
class Unfused:
    """Why something large is stored after all. Only a `fallback` is worth a warning."""

    message: str
    fallback: bool
    advice: str = ""
    frame: Frame | None = None

    def report(self, strict: bool, is_new: bool) -> bool:
        """To whoever watches the call, or else as an error, or as a warning if it is new. Says whether it warned."""
        if is_due := not recording.note(self) and self.fallback and (strict or is_new):
            report_fallback(self.message, strict)
        return is_due


def size_symbols(graph: fx.Graph) -> dict[sympy.Symbol, tuple[fx.Node, int | None]]:
    """Where each symbolic size can be read at run time: an argument, or a dimension of one."""
    found: dict[sympy.Symbol, tuple[fx.Node, int | None]] = {}
    for node in graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        numbers: Iterable[tuple[int | None, Any]] = (
            enumerate(value.shape) if isinstance(value, Tensor) else [(None, value)]
        )
        for dim, number in numbers:
            if isinstance(number, torch.SymInt) and compat.hint(number) is not None:
                for expr in (compat.first_expression(number), compat.expression(number)):
                    if isinstance(expr, sympy.Symbol):
                        found.setdefault(expr, (node, dim))
    return found


# Each is asked once the seeds before it have settled, with what those have taken and the products already tried.
_LATER_SEARCHES: tuple[Callable[[fx.Graph, Lowered, Set[fx.Node]], list[Seed]], ...] = (
    lambda graph, lowered, tried: enclosed_seeds(graph, {*tried, *lowered.tracked, *lowered.inlined}),
    lambda graph, lowered, tried: broadcast_seeds(graph, lowered.tracked, lowered.inlined),
    lambda graph, lowered, tried: escape_seeds(graph, lowered.tracked, lowered.inlined),
    lambda graph, lowered, tried: weight_seeds(graph, lowered.tracked.keys(), lowered.inlined),
)


def has_seeds(graph: fx.Graph, parameters: Container[fx.Node]) -> bool:
    nothing = Lowered(Shapes({}, None), {})
    return bool(product_seeds(graph, parameters)) or any(search(graph, nothing, set()) for search in _LATER_SEARCHES)


def find_regions(
    graph: fx.Graph, parameters: Container[fx.Node], outside: Collection[fx.Node], graph_break: str | None
) -> tuple[Lowered, list[Unfused]]:
    numbers = {
        symbol: node.meta["val"] if dim is None else node.meta["val"].shape[dim]
        for symbol, (node, dim) in size_symbols(graph).items()
    }
    shape_env = next((number.node.shape_env for number in numbers.values()), None)
    hints = {symbol: compat.hint(number) for symbol, number in numbers.items()}
    inlining, unfused = Inlining(), list[Unfused]()

    def settled() -> Lowered:
        """Drops seeds until the rest can be fused."""
        while True:
            lowered = lower(graph, seeds, Shapes(hints, shape_env))
            dropped, reasons = _obstructed(lowered)
            if not dropped:
                dropped, reasons = _not_worth_fusing(graph, lowered, parameters, graph_break)
            dropped = dropped or of_stored_biases(graph, lowered)
            unfused.extend(reasons)
            if not dropped:
                return lowered
            for node in dropped:
                del seeds[node]

    products = with_selectors_in_doubt(without_states(product_seeds(graph, parameters)))
    seeds = {x.node: x for x in products if x.node not in outside and not inlining.maps_pairs(x.node)}
    tried, lowered = set(seeds), settled()
    for search in _LATER_SEARCHES:
        if more := {x.node: x for x in without_states(search(graph, lowered, tried)) if x.node not in outside}:
            seeds |= more
            lowered = settled()
    while leave_to_pytorch(graph, lowered):
        lowered = settled()
    lowered.shared_scores |= seeds_that_share_bits(lowered)
    unfused += _half_fused(lowered) or list(map(_stored_for_pytorch, stored_on_the_way(graph, lowered)))
    guard_growth(graph, {*outside, *(() if unfused else lowered.tracked)})
    return lowered, list(dict.fromkeys(unfused))


def _obstructed(lowered: Lowered) -> tuple[set[fx.Node], list[Unfused]]:
    seeds, dropped, reasons = lowered.seeds, set[fx.Node](), []
    for obstacle in lowered.obstacles:
        if is_needed(obstacle.node, lowered.tracked) and dropped.isdisjoint(obstacle.seeds):
            doubtful = {seed for seed in obstacle.seeds if not seeds[seed].evident}
            dropped |= doubtful or obstacle.seeds  # the others may be fused without those
            if obstacle.cause and obstacle.seeds <= dropped:
                message = f"{quoted(obstacle.node)} {obstacle.cause}, so this region runs unfused, in quadratic memory."
                is_evident = any(_is_worth_a_warning(seeds[x]) for x in obstacle.seeds)
                reasons.append(Unfused(message, is_evident, obstacle.advice or _RESPELL, frames_of(obstacle.node)[-1]))
    return dropped, reasons


def _is_worth_a_warning(seed: Seed) -> bool:
    return seed.evident or pairs_points(seed)


def _not_worth_fusing(
    graph: fx.Graph, lowered: Lowered, parameters: Container[fx.Node], graph_break: str | None
) -> tuple[set[fx.Node], list[Unfused]]:
    seeds, reasons = lowered.seeds, []
    returned = [node for node in graph.output_node().all_input_nodes if node in lowered.tracked]
    for node in (node for node in returned if graph_break and lowered.tracked[node].is_large):
        message = f"{quoted(node)} is stored whole, because a graph break follows it ({graph_break})."
        is_evident = any(_is_worth_a_warning(seeds[x]) for x in lowered.tracked[node].seeds)
        advice = _KEEP_THE_SHAPE if "dynamic shape" in str(graph_break).lower() else _MOVE_THE_BREAK
        reasons.append(Unfused(message, is_evident, advice, frames_of(node)[-1]))
    dropped = _never_reduced(lowered, returned) | _returned_logits(lowered, returned) | _smoothed_layers(lowered)
    dropped |= {x for x in _fed_to_a_layer(lowered, parameters) if not seeds[x].evident and kind(x) == "pointwise"}
    if choosy := {node for node, seed in seeds.items() if seed.needs_kernel}:
        dropped |= choosy & _without_a_kernel(lowered)
        dropped |= {x for x in _not_enclosed(lowered, returned) if seeds[x].only_reduced}
    return dropped, reasons


def _never_reduced(lowered: Lowered, returned: list[fx.Node]) -> set[fx.Node]:
    """Seeds whose large values are all returned anyway. A vendor's GEMM does that best."""
    reduced: set[fx.Node] = set()
    every: set[fx.Node] = set()
    whole = {x for node in returned for x in lowered.tracked[node].seeds if not _is_summary(node, x)}
    for node, tracked in lowered.tracked.items():
        every |= tracked.seeds
        if isinstance(tracked.value, Value) and not tracked.is_large:
            reduced |= tracked.seeds
        elif kind(node) == "reduction" and not (node.meta.get("is_recorded") and _has_short_maxima(tracked.value)):
            reduced |= {x for x in tracked.seeds - whole if lowered.seeds[x].evident and _is_summary(node, x)}
    return every - reduced


def _is_summary(node: fx.Node, seed: fx.Node) -> bool:
    return numel(node) * _POOLED <= numel(seed)


def _smoothed_layers(lowered: Lowered) -> set[fx.Node]:
    """A projection that is pooled over a few neighbours would be found again for each."""
    pools = ((node, x.seeds) for node, x in lowered.tracked.items() if "_pool" in op_name(node))
    return {x for node, seeds in pools for x in seeds if not lowered.seeds[x].evident and not _is_summary(node, x)}


def _has_short_maxima(value: Any) -> bool:
    """The gradient of one needs all its scores again for each of them, which is slower than storing them."""
    roots = (x.expr for x in compat.tree_leaves(value) if isinstance(x, Value))
    return any(x.op == "max" and x.is_large for x in walk(roots))


def _without_a_kernel(lowered: Lowered) -> set[fx.Node]:
    """The seeds of what would run in chunks, which saves memory but no time."""
    values = [x for x in lowered.tracked.values() if isinstance(x.value, Value)]
    in_chunks = dependents([x.value.expr for x in values], lambda node: node.op in BY_PYTORCH)
    return {seed for x in values if x.value.expr in in_chunks for seed in x.seeds}


def _not_enclosed(lowered: Lowered, returned: list[fx.Node]) -> set[fx.Node]:
    """A projection that is pooled over a few neighbours or experts stays large, and goes on or is returned."""
    products = [x for x in lowered.tracked if kind(x) == "product" and x not in lowered.seeds]
    ends = (*products, *(x for x in returned if lowered.tracked[x].is_large))
    return {seed for x in ends for seed in lowered.tracked[x].seeds}


def _fed_to_a_layer(lowered: Lowered, parameters: Container[fx.Node]) -> set[fx.Node]:
    """Seeds that are only a hidden layer, as a sinusoidal embedding is."""
    layers = (x for x, own in lowered.tracked.items() if kind(x) == "product" and not own.is_large)
    return {seed for x in layers for seed in lowered.tracked[x].seeds if is_hidden_layer(seed, x, parameters)}


def _returned_logits(lowered: Lowered, returned: list[fx.Node]) -> set[fx.Node]:
    """A wide product that is stored in any case is not worth computing again."""
    seeds = (seed for node in returned if lowered.tracked[node].is_large for seed in lowered.tracked[node].seeds)
    return {seed for seed in seeds if op_name(seed) in ("mm", "addmm") and hinted_shape(matrices(seed)[0])[-1] >= WIDE}


def _expansion(node: fx.Node, size: int, fused: Container[fx.Node]) -> fx.Node | None:
    """The op where a tensor of this size first arose or left a region, unless it came from outside the graph."""
    result = None
    while node.op == "call_function" and numel(node) >= size:
        result = result or (node if node in fused else None)
        sources = [arg for arg in node.all_input_nodes if numel(arg) >= size]
        if not sources:
            return result or node
        node = max(sources, key=numel)
    return None


def _stored_for_pytorch(bias: fx.Node) -> Unfused:
    message = f"{quoted(bias)} is stored whole, since a kernel cannot run one of its other uses."
    return Unfused(message, True, _OF_A_BIAS, frames_of(bias)[-1])


def _half_fused(lowered: Lowered) -> list[Unfused]:
    """Regions that are correct and partly fused, but that the user should know about."""
    found = []
    values = {node: tracked.value.expr for node, tracked in lowered.tracked.items() if isinstance(tracked.value, Value)}
    nodes = walk(values.values())
    loads = (node for node in nodes if node.op == "load" and node.is_large and all(map(affine, node.args)))
    large = {node.attr: hinted_extent(long_axes(node.axes)) for node in loads if not is_by_offset(node)}
    for node, buffer in lowered.buffers.items():
        if buffer in large and torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            message = f"{quoted(node)} stores a random number for each score (`{op_name(node)}`)."
            found.append(Unfused(message, True, "Use `F.dropout`, whose bits are recomputed.", frames_of(node)[-1]))
        elif buffer in large and node not in lowered.tracked and (maker := _expansion(node, large[buffer], values)):
            message = f"{quoted(maker)} is stored whole, since a kernel cannot recompute it from small tensors."
            found.append(Unfused(message, True, _REBUILD, frames_of(maker)[-1]))
    for label in (node.label for node in nodes if node.op in BY_PYTORCH and node.label):
        cost = "so that part runs in PyTorch on a bounded number of rows at a time"
        message = f"{label.place} `{label.code}` needs a whole row at once or has no formula here, {cost}."
        frames = (frames_of(node)[-1] for node in values)
        found.append(Unfused(message, True, _BY_KERNEL, next((x for x in frames if x.place == label.place), None)))
    return found
