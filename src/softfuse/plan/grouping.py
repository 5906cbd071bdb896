"""Chooses which reductions of large values share the next sweep."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from softfuse.algebra.factors import as_matrix_product, factors, score_products
from softfuse.algebra.online import followed_shifts
from softfuse.errors import Unsupported
from softfuse.ir.axes import Axis, hinted_extent, long_axes
from softfuse.ir.nodes import BOOL, Node, labelled, reduce
from softfuse.ir.program import Output
from softfuse.ir.transform import dependents, frontier, walk
from softfuse.plan.gpu_tiles import WIDEST_ACCUMULATORS, feature_block
from softfuse.plan.strands import first_strand
from softfuse.plan.sweep import are_few, needs_whole, whole_axes
from softfuse.plan.tables import has_table_for_each
from softfuse.plan.target import CPU, Target

# Below this many elements the choice is left to the program, so that new lengths keep their kernel.
_SMALL_PARTIAL = 2**22
_FEW_LINES = 16


@dataclass
class Group:
    space: frozenset[Axis]
    rows: Axis
    streamed: frozenset[Axis]
    owned: list[Node] = field(default_factory=list)
    shared: list[Node] = field(default_factory=list)
    written: list[Output] = field(default_factory=list)
    crossing: list[Node] = field(default_factory=list)

    @property
    def columns(self) -> Axis:
        return long_axes(self.streamed)[0]

    @property
    def members(self) -> list[Node]:
        return [*self.owned, *self.shared, *self.crossing, *(output.value for output in self.written)]


def needs_sweep(node: Node) -> bool:
    return node.reduces_large or (node.op == "scatter" and any(arg.is_large for arg in node.args))


def _space(node: Node) -> frozenset[Axis]:
    """The axes of the large value that a reduction reads."""
    product = as_matrix_product(node)
    return node.over.union(*(arg.axes for arg in node.args)) - {product.width if product else None}


def _awaited(nodes: Iterable[Node]) -> list[Node]:
    return frontier(nodes, needs_sweep)


def next_group(outputs: list[Output], target: Target) -> Group | None:
    ready = [node for node in walk(o.value for o in outputs) if needs_sweep(node) and not _awaited(node.args)]
    large = [o for o in outputs if o.value.is_large and not _awaited([o.value]) and _needs_kernel(o.value)]
    if target.keeps_partials:  # a sum over the batch can be added up in passing, with no loop of its own
        batch_sums = {o: [x for x in factors(o.value) if _is_batch_sum(x)] for o in large}
        ready += dict.fromkeys(x for sums in batch_sums.values() for x in sums)
        large = [o for o in large if not batch_sums[o]]
    if not ready and not large:
        return None
    space = _space(ready[0]) if ready else frozenset(large[0].axes)
    if len(long_axes(space)) != 2:
        raise Unsupported("makes a value with more than two long axes")
    whole = whole_axes([ready[0] if ready else large[0].value])
    if len(whole) > 1:
        raise Unsupported("needs whole rows and whole columns at once")
    ready = [node for node in ready if _space(node) == space and whole_axes([node]) == whole]
    large = [o for o in large if set(o.axes) == space and whole_axes([o.value]) == whole]
    target = CPU if whole else target  # chunks run one after another, so they can add to anything

    first, second = long_axes(space)
    if not target.keeps_partials and not any(map(are_few, (first, second))):  # few rows wait for memory
        ready = first_strand(ready, _next_in_line(outputs, ready), target)
    choices = [
        _group(space, rows, columns, ready, large, target) for rows, columns in ((first, second), (second, first))
    ]
    choices = [choice for choice in choices if choice.rows not in whole]
    group = max(choices, key=lambda choice: _merit(choice, target))
    if not group.members:
        raise Unsupported("needs whole rows, and an extreme of each column")
    if whole:
        waiting = (node for node in walk(o.value for o in outputs) if node.op == "take" and needs_sweep(node))
        group.owned += [node for node in waiting if node.args[1] in group.owned]  # see rankings.py
        for node in walk(o.value for o in outputs):
            if needs_sweep(node) and _follows_in_chunk(node, group):
                (group.owned if group.columns in node.over else group.shared).append(node)
        return group
    if target.keeps_partials and group.owned:
        group.crossing = [node for node in ready if _can_cross(node, group)]
    for node in walk(o.value for o in outputs):
        if node.op == "sum" and node.over in (group.streamed, {group.rows}) and _space(node) == space:
            shifts = group.owned if node.over == group.streamed else [] if as_matrix_product(node) else group.crossing
            awaited = set(_awaited(node.args))
            if awaited and awaited.issubset(shifts) and awaited == followed_shifts(node):
                shifts.append(node)
    return group


def _follows_in_chunk(node: Node, group: Group) -> bool:
    """Whether it waits only for statistics of its own rows, and would sort them again in another sweep."""
    awaited = _awaited(node.args)
    if not awaited or node in group.members or not set(awaited).issubset(group.owned) or _space(node) != group.space:
        return False
    is_along = node.op != "scatter" and node.over == group.streamed
    if not (is_along or (node.op == "sum" and group.columns not in node.over)):
        return False
    between = dependents(node.args, awaited.__contains__).difference(awaited)
    stays_in_row = all(x.is_large or (x.is_elementwise and x.axes <= group.space) for x in between)
    return stays_in_row and needs_whole(node, group.columns) and whole_axes([node]) == {group.columns}


def _next_in_line(outputs: list[Output], ready: list[Node]) -> list[Node]:
    waiting = (node for node in walk(o.value for o in outputs) if needs_sweep(node) and node not in ready)
    return [node for node in waiting if not set(_awaited(node.args)).isdisjoint(ready)]


def _can_cross(node: Node, group: Group) -> bool:
    """An extreme of each column can be kept up to date in passing. Under a mask, a sweep of its own skips more."""
    is_extreme = node.op in ("pivot", "max", "argmax") and node.over == {group.rows} and node.args[0].inexact
    is_plain = all(x.dtype != BOOL and x.op != "scan" for x in walk(node.args, lambda x: x.is_large))
    return is_extreme and is_plain and node.axes == group.space - {group.rows}


def _needs_kernel(value: Node) -> bool:
    """Any other large output has the same bits in PyTorch, where it costs no more than it does to store."""

    def is_costly(x: Node) -> bool:
        if x.is_elementwise:
            return x.inexact if x.op == "load" else x.is_approximate
        return x.args[0].op != "load"

    return any(is_costly(x) for x in walk([value]) if x.is_large)


def _is_batch_sum(node: Node) -> bool:
    return node.op == "sum" and node.is_large and node.args[0].op != "load" and not as_matrix_product(node)


def _group(
    space: frozenset[Axis], rows: Axis, columns: Axis, ready: list[Node], large: list[Output], target: Target
) -> Group:
    def can_own(node: Node) -> bool:
        product = as_matrix_product(node)
        return node.op != "scatter" and (product.depth is columns if product else columns in node.over)

    def can_share(node: Node) -> bool:
        is_across = node.op == "sum" and columns not in node.over
        return (node.op == "scatter" and node not in later) or (shares_sums and is_across)

    owned = list(filter(can_own, ready))
    later = [node for node in ready if not target.keeps_partials and has_table_for_each(node, columns)]
    across = [node for node in ready if as_matrix_product(node) and columns not in node.over]
    is_only_sweep = bool(owned) and _are_as_one(across) and not later
    shares_sums = target.keeps_partials or (target.shares_products and is_only_sweep)
    if not target.keeps_partials:
        owned = _within_registers(owned)
    streamed = _streamed(owned, rows, columns)
    if cut := next((x for x in owned if _is_cut_into_lines(x, streamed)), None):
        owned = [x for x in owned if cut.over <= x.over]
        streamed = _streamed(owned, rows, columns)
    return Group(space, rows, streamed, owned, list(filter(can_share, ready)), large)


def _streamed(owned: list[Node], rows: Axis, columns: Axis) -> frozenset[Axis]:
    narrowest = min((node.over for node in owned if rows not in node.over), key=len, default=frozenset({columns}))
    return narrowest if all(narrowest <= node.over for node in owned) else frozenset({columns})


def _is_cut_into_lines(product: Node, streamed: frozenset[Axis]) -> bool:
    """Whether it would be stored for each line of a grid, in about as much memory as the scores."""
    return hinted_extent(product.over - streamed) > _FEW_LINES and _width(product) * 8 > hinted_extent(streamed)


def _are_as_one(products: list[Node]) -> bool:
    """Whether they have the same weights, and together are no wider than one product may be."""
    weights = {product.left for x in products if (product := as_matrix_product(x))}
    return len(weights) == 1 and sum(map(_width, products)) <= WIDEST_ACCUMULATORS


def _within_registers(reductions: list[Node]) -> list[Node]:
    """The others wait for another sweep, which costs less than a tile that is small enough for all.

    Those wait that have the fewest scores to find again. Others with the same weights join them, if there is room.
    """
    waiting, room = [], WIDEST_ACCUMULATORS
    for node in sorted(reductions, key=lambda x: -len(score_products(x))):
        if _width(node) <= room:
            room -= _width(node)
        else:
            waiting.append(node)
    for node in filter(_width, reductions):
        if waiting and node not in waiting and _are_as_one([node, *waiting]):
            waiting.append(node)
    return [x for x in reductions if x not in waiting]


def _width(reduction: Node) -> int:
    product = as_matrix_product(reduction)
    return feature_block(product.width.hint) if product else 0


def _merit(group: Group, target: Target) -> tuple[int, ...]:
    if not target.keeps_partials:
        merges = target.shares_products and any(x.op == "sum" and as_matrix_product(x) for x in group.shared)
        return (merges, bool(group.members), sum(group.rows in node.axes for node in group.owned) > 0)
    # Partial sums are kept once per thread, so of two big outputs the smaller should be the shared one.
    batch = group.space - {group.rows} - group.streamed
    partial = max((hinted_extent(x.axes - batch) for x in group.shared), default=0)
    return (len(group.members), bool(group.owned), -max(partial, _SMALL_PARTIAL), _lies_along_rows(group))


def _lies_along_rows(group: Group) -> bool:
    """Whether a vector of rows is contiguous in the scores that are stored."""
    loads = [*walk(group.members), *(x.read() for x in group.written)]
    return any(x.op == "load" and x.attr.inexact and group.rows in x.args[-1].axes for x in loads)


def split_reduction(node: Node, inner: frozenset[Axis]) -> Node:
    """The same reduction, as one over `inner` and then a small one over the rest."""
    x, *positions = node.args
    rest = node.over - inner
    if node.op == "argmax":
        return reduce("argmax", reduce("max", x, inner, *positions), rest, reduce("argmax", x, inner, *positions))
    return reduce(node.op, labelled(reduce(node.op, x, inner, *positions), node.label), rest)
