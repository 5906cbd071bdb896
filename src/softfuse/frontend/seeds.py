"""Finds the ops that expand small tensors into a large one. A region grows from each."""

from __future__ import annotations

import bisect
import math
import operator
from collections import deque
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from softfuse.frontend.aten.table import lowering_of
from softfuse.frontend.opaque import STAND_IN
from softfuse.frontend.sizes import FULL_GROWN, example_of, grown, hinted_shape, is_less, now_or_guarded, numel
from softfuse.plan.sweep import FEW_ROWS

_SOFTMAXES = ("_softmax", "_safe_softmax")
_NORMALISERS = (*_SOFTMAXES, "_log_softmax", "logsumexp", "amax", "amin", "max", "min", "argmax", "argmin")
# The hidden layer of an MLP is up to this many times as wide as its input, and is best left to a vendor's GEMM.
_WIDEST_MLP = 8
WIDEST_HEAD, _WIDEST_BATCHED_HEAD = 128, 256
# Shorter axes that meet by broadcasting are likelier to be heads or experts than points.
_FEWEST_PAIRED = 32
_MANY_POINTS = 256  # the pairs of fewer are not worth a warning
# Against fewer keys than this, one query for each head is done sooner than a kernel is called.
_LONG_CACHE = 1024
# A projection reaches every later layer along the residual stream. Scores are normalised within fewer ops than this.
FARTHEST = 200


class Seed(NamedTuple):
    """`evident` seeds are worth a warning if they cannot be fused. The others are only worth a try.

    One that `needs_kernel` is not even worth running in chunks. One that is a seed for being `only_reduced` must
    turn out so. One that pairs nothing up names the position of a `large` argument, which has both long axes.
    """

    node: fx.Node
    evident: bool
    needs_kernel: bool = False
    only_reduced: bool = False
    large: int | None = None


def kind(node: fx.Node) -> str | None:
    if node.target is operator.getitem:
        return "view" if kind(node.all_input_nodes[0]) else None
    lowering = lowering_of(node.target)
    return lowering.kind if lowering else None


def op_name(node: fx.Node) -> str:
    node = node.meta["source"] if node.target is STAND_IN else node
    return getattr(node.target, "__name__", str(node.target)).partition(".")[0]


def matrices(node: fx.Node) -> list[fx.Node]:
    return [arg for arg in node.args if isinstance(arg, fx.Node)][-2:]


def long_dims(seed: fx.Node, large: int | None, length: int = 0) -> list[tuple[int, int]]:
    """The two arguments that a seed pairs up, each with the dimension that only it has. Empty if there are none."""
    if large is not None:
        return [(large, -2), (large, -1)]
    at = [at for at, arg in enumerate(seed.args) if isinstance(arg, fx.Node) and hinted_shape(arg)][-2:]
    if kind(seed) == "product":
        return [(at[0], -2), (at[1], -2 if "dist" in op_name(seed) else -1)]
    shapes = [[1] * len(hinted_shape(seed)) + _varying(seed.args[n], length) for n in at]
    if len(shapes) < 2 or None in shapes[0] + shapes[1]:
        return []
    found = []
    for n, own, other in zip(at, shapes, reversed(shapes), strict=True):
        dims = [dim for dim in range(-len(hinted_shape(seed)), 0) if own[dim] > 1 and other[dim] == 1]
        found += [(n, max(reversed(dims), key=own.__getitem__))] if dims else []
    return found if len(found) == 2 else []


def _varying(node: Any, length: int) -> list[Any]:
    """Its shape, with 1 where it is only repeated."""
    shape = grown(node, length)
    if op_name(node) not in ("expand", "repeat") or None in shape:
        return shape
    before = [1] * len(shape) + _varying(node.args[0], length)
    return [1 if old == 1 else new for old, new in zip(before[-len(shape) :], shape, strict=True)]


def _pair(seed: fx.Node, large: int | None, length: int = 0) -> list[int]:
    return [grown(seed.args[at], length)[dim] for at, dim in long_dims(seed, large, length)]


def paired_from(node: fx.Node, large: int | None = None) -> int | None:
    """The length from which a seed other than a product has enough rows and columns."""
    return next((x for x in (0, _FEWEST_PAIRED) if min(_pair(node, large, x), default=0) >= _FEWEST_PAIRED), None)


def reached(seed: fx.Node, large: int | None = None) -> list[fx.Node]:
    """The ops that read the seed's result while it is still large."""
    least = (numel(seed) if kind(seed) in ("product", "lookup") else math.prod(_pair(seed, large))) / 2
    found: dict[fx.Node, None] = {}
    waiting = deque([seed])
    while waiting and len(found) < FARTHEST:
        source = waiting.popleft()
        for user in source.users:
            if user not in found and not _is_table(source, user):
                found[user] = None
                adds_bias = kind(user) == "product" and source not in matrices(user)
                if (adds_bias or kind(user) not in (None, "product")) and numel(user) >= least:
                    waiting.append(user)
    return list(found)


def _is_table(source: fx.Node, user: fx.Node) -> bool:
    """Scores may be looked up in a product of each query with a fixed number of positions."""
    if (
        kind(user) != "lookup"
        or op_name(user) == "index_select"
        or user.args[0] is not source
        or len(hinted_shape(user)) < 2
    ):
        return False
    (rows, columns), looked_up = [0, *hinted_shape(source)][-2:], hinted_shape(user)[-2:]
    is_square = 1 != rows != columns and looked_up == [rows, rows]
    is_by_distance = is_square or (looked_up[-1] != columns and spans_distances(source, user))
    are_weights = op_name(origin(source)) in _NORMALISERS
    return numel(user) > numel(source) or (is_by_distance and not are_weights and joins_scores(user))


def joins_scores(lookup: fx.Node) -> bool:
    """Whether it is a bias, or the like, of something as large. If not, it picks from all the scores that there are."""
    own = {lookup, *reached(lookup)}
    users = (x for x in own - {lookup} if numel(x) >= numel(lookup))
    others = ((x, arg) for x in users for arg in x.all_input_nodes if arg not in own)
    return any(kind(x) == "product" or numel(arg) >= numel(lookup) for x, arg in others)


def spans_distances(table: fx.Node, scores: fx.Node) -> bool:
    """Whether a table has at most a column for each distance between the scores' queries and as many keys or more."""
    (rows, distances), (queries, keys) = ([0, 0, *(n or 0 for n in hinted_shape(x))][-2:] for x in (table, scores))
    return 0 < rows == queries <= keys <= distances <= queries + keys + 1


def origin(node: fx.Node) -> fx.Node:
    return _lineage(node)[-1]


def _lineage(node: fx.Node) -> list[fx.Node]:
    """It, and each tensor of which it only moves or casts the elements."""
    found = [node]
    while kind(found[-1]) in ("view", "move") or op_name(found[-1]) == "_to_copy":
        found.append(found[-1].all_input_nodes[0])
    return found


def _is_repeated(matrix: fx.Node) -> bool:
    """It may be a part of something larger, as of a cache."""
    return any(op_name(x) in ("expand", "repeat") and numel(x.all_input_nodes[0]) < numel(x) for x in _lineage(matrix))


def product_seeds(graph: fx.Graph, parameters: Container[fx.Node]) -> list[Seed]:
    seeds: dict[Seed, int] = {}  # each with the length from which it is one
    users_of: dict[fx.Node, list[fx.Node]] = {}
    unsized: list[Seed] = []
    for node in graph.nodes:
        if kind(node) != "product" or len(shape := hinted_shape(node)) < 2:
            continue
        if None in shape:  # lowering will refuse it, and say why
            unsized += [Seed(node, True)] * _is_attended(reached(node))
            continue
        (rows, columns), depth = shape[-2:], hinted_shape(matrices(node)[0])[-1]
        is_grouped = len(shape) == 3 and _is_repeated(matrices(node)[1])
        # One that grows is taken for long at once, or the whole model would be traced again while it generates.
        is_long_cache = len(shape) == 3 and grown(node, _LONG_CACHE)[-1] >= _LONG_CACHE
        if (
            columns < 2
            or (rows < 2 and not is_grouped and not (is_long_cache and _is_attended(reached(node))))
            or not depth
            or not numel(node)
            or not (is_float(node) or (example_of(node).is_complex() and _expands(node)))  # which gets a warning
        ):
            continue
        users = users_of[node] = reached(node)
        normalised = is_normalised(users)
        if not normalised and _mixes_streams(node):
            continue
        results = {x for x in users if kind(x) == "product" or (normalised and 2 * numel(x) < numel(node))}
        if any(_is_table(source, user) for source in {node, *users} - results for user in source.users):
            continue
        weights = [side for side in matrices(node) if origin(side) in parameters]
        if weights:  # a vocabulary or learned queries, not a projection
            width = columns if weights[-1] is matrices(node)[1] else rows
            # A few weights for samples that are stored, as in deformable attention, would save nothing.
            weighs_samples = any(kind(x) == "pointwise" and numel(x) > _WIDEST_MLP * numel(node) for x in users)
            is_attended = width >= _FEWEST_PAIRED and _is_attended(users) and not weighs_samples
            if (normalised and width > 4 * depth) or is_attended:
                seeds[Seed(node, False)] = 0
            continue
        may_grow = _grows_both_ways(node) and _may_be_a_head(node)
        length = 0 if normalised or may_grow else _large_from(node, _is_contracted(users, parameters))
        if length is not None:
            seeds[Seed(node, _expands(node) or (normalised and len(shape) == 3))] = length
    likely = {seed.node: users_of[seed.node] for seed in seeds if seed.evident or _expands(seed.node, FULL_GROWN)}
    kept = [seed for seed in seeds if not _is_projection(seed, users_of[seed.node], likely)]
    return [seed for seed in kept if now_or_guarded(seeds[seed], seed.node.meta["val"].shape[-2:])] + unsized


def is_hidden_layer(seed: fx.Node, product: fx.Node, parameters: Container[fx.Node]) -> bool:
    """Whether it goes into a linear layer, and is no larger beside the result than in an MLP."""
    hidden, weights = matrices(product)
    return origin(weights) in parameters and max(numel(seed), numel(hidden)) <= _WIDEST_MLP * numel(product)


def guard_growth(graph: fx.Graph, settled: Container[fx.Node] = ()) -> None:
    """What was decided about a product that can grow both ways is decided again, once no rule finds it small."""
    for node in graph.nodes:
        if kind(node) == "product" and node not in settled and _grows_both_ways(node):
            length = max(_FEWEST_PAIRED, _WIDEST_MLP * (hinted_shape(matrices(node)[0])[-1] or 0) + 1)
            now_or_guarded(length, [torch.sym_min(*example_of(node).shape[-2:])])


def _grows_both_ways(product: fx.Node) -> bool:
    sizes = example_of(product).shape[-2:]
    return len(sizes) == 2 and all(isinstance(x, torch.SymInt) for x in sizes) and None not in hinted_shape(product)


def _may_be_a_head(product: fx.Node, length: int = 0) -> bool:
    """A deeper product is likelier to be a layer of an MLP, or of a batch of experts."""
    widest = _WIDEST_BATCHED_HEAD if len(hinted_shape(product)) == 3 else WIDEST_HEAD
    return grown(matrices(product)[0], length)[-1] <= widest


def _mixes_streams(product: fx.Node) -> bool:
    """Whether it makes a few vectors from a few others, as a hyper-connection does."""
    return max(min(grown(product, FULL_GROWN)[-2:]), grown(matrices(product)[0], FULL_GROWN)[-1]) <= FEW_ROWS


def _expands(product: fx.Node, length: int = 0) -> bool:
    shape, depth = grown(product, length), grown(matrices(product)[0], length)[-1]
    # Linear attention's values may have a column more than its features.
    return min(shape[-2:]) > (depth + 1 if len(shape) == 3 else depth * _WIDEST_MLP)


def _large_from(product: fx.Node, is_contracted: bool) -> int | None:
    """The least length of its dynamic sizes for which a product is a seed, and 0 if it is one now."""

    def is_seed(length: int) -> bool:
        shape, depth = grown(product, length), grown(matrices(product)[0], length)[-1]
        unlike_mlp = _may_be_a_head(product, length) and (len(shape) == 3 or depth < min(shape[-2:]))
        return _expands(product, length) or (unlike_mlp and is_contracted)

    if is_seed(0):
        return 0
    return bisect.bisect_left(range(FULL_GROWN), True, key=is_seed) if is_seed(FULL_GROWN) else None


def _is_projection(seed: Seed, users: list[fx.Node], likely: Mapping[fx.Node, list[fx.Node]]) -> bool:
    """Whatever its shape: it makes an operand of larger scores, or the values that those multiply."""
    if seed.evident and is_normalised(users):
        return False
    for scores, theirs in likely.items():
        if scores in users and _mixes_heads(scores, seed.node):
            continue
        shared = {*users}.intersection(theirs)
        meets = scores is not seed.node and (scores in users or shared)
        if meets and all(kind(x) == "product" for x in shared):  # or else it is a bias
            is_plain = not seed.evident and is_normalised(theirs)
            if is_plain or is_less(example_of(seed.node).numel(), example_of(scores).numel()):
                return True
    return False


def _mixes_heads(product: fx.Node, scores: fx.Node) -> bool:
    """Whether it keeps every row and column of the scores, and sums over neither."""
    pair, depth = hinted_shape(scores)[-2:], hinted_shape(matrices(product)[0])[-1]
    return depth not in pair and any(size % math.prod(pair) == 0 for size in hinted_shape(product))


def broadcast_seeds(graph: fx.Graph, tracked: Container[fx.Node], inlined: Container[fx.Node]) -> list[Seed]:
    """Elementwise ops that pair every row with every column, and that are no mere bias of another region."""
    seeds = []
    for node in graph.nodes:
        if kind(node) != "pointwise" or node in tracked or node in inlined or not numel(node):
            continue
        if (length := paired_from(node)) is None:
            continue
        users = reached(node)
        # If it joins the scores instead, it is a bias that cannot be inlined, such as a distance.
        joined = next((user for user in users if user in tracked), None)
        picks_an_operand = any(kind(x) == "product" for x in users) and _only_numbers_pairs(node)
        are_scores = is_float(node) and not picks_an_operand
        may_seed = kind(joined) == "pointwise" or is_no_operand(_pair(node, None), joined) if joined else are_scores
        is_reduced = any(kind(user) in ("reduction", "product") for user in users)
        if may_seed and is_reduced and now_or_guarded(length, example_of(node).shape):
            seeds.append(Seed(node, joined is None and is_normalised(users)))
    return seeds


def _only_numbers_pairs(node: fx.Node) -> bool:
    """Whether it is made from positions alone, and ends as an integer. Some models find a subscript in floats."""
    sources, floats = [node], [node]
    for source in sources:
        if kind(source) not in ("creation", "view", "pointwise"):
            return False
        sources += [x for x in source.all_input_nodes if torch.is_tensor(x.meta.get("val")) and x not in sources]
    for value in floats:
        if any(kind(x) not in ("view", "pointwise") or example_of(x).dtype == torch.bool for x in value.users):
            return False
        floats += [x for x in value.users if is_float(x) and x not in floats]
    return True


def is_no_operand(pair: list[int], product: fx.Node) -> bool:
    """Whether a value that goes into a product is too wide for queries or keys, and no smaller than its result."""
    is_wide = kind(product) == "product" and min(pair) > _WIDEST_BATCHED_HEAD
    return is_wide and max(map(numel, matrices(product))) >= numel(product)


def pairs_points(seed: Seed) -> bool:
    """Whether it pairs many points with themselves. An embedding has two sources, and a grid has only positions."""
    if kind(seed.node) != "pointwise" or seed.large is not None:
        return False
    source, *others = {origin(seed.node.args[at]) for at, _ in long_dims(seed.node, None)}  # type: ignore[arg-type]
    return not others and kind(source) != "creation" and min(_pair(seed.node, None)) > _MANY_POINTS


def is_float(node: fx.Node) -> bool:
    return getattr(node.meta["val"], "is_floating_point", bool)()


def is_normalised(users: list[fx.Node]) -> bool:
    return any(op_name(user) in _NORMALISERS for user in users)


def _is_contracted(users: list[fx.Node], but_not_with: Container[fx.Node] = ()) -> bool:
    return any(kind(x) == "product" and all(origin(y) not in but_not_with for y in matrices(x)) for x in users)


def _is_attended(users: list[fx.Node]) -> bool:
    return any(op_name(user) in _SOFTMAXES for user in users) and _is_contracted(users)
