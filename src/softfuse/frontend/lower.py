"""Follows large values from their seeds through the ATen graph, and gives each an expression."""

from __future__ import annotations

import contextlib
import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, fx

from softfuse import compat
from softfuse.algebra.copies import require_equal_copies
from softfuse.algebra.factors import as_matrix_product
from softfuse.errors import LeftToEager, Unsupported
from softfuse.frontend.aten.moves import is_long, replaced
from softfuse.frontend.aten.products import lengthened, require_matrices, with_rows
from softfuse.frontend.aten.table import converted
from softfuse.frontend.lowered import Lowered, Obstacle, Tracked
from softfuse.frontend.reading import Edits, Reader, arguments_of, is_returned
from softfuse.frontend.seeds import Seed, kind, long_dims, matrices, op_name
from softfuse.frontend.sizes import hinted_shape, numel
from softfuse.frontend.statistics import Statistics
from softfuse.frontend.values import Shapes, Value
from softfuse.ir.axes import Axis, hinted_extent, long_axes
from softfuse.ir.nodes import Node
from softfuse.ir.transform import walk
from softfuse.plan.sweep import FEW_ROWS

MOST_OPS = 400
_MOST_NODES = 4000  # of one op. A loop over rows, each made from those before, doubles them at every step
_OVERGROWN = "is in a loop whose formula grows too long", "Take that loop out of the fused code."


def lower(graph: fx.Graph, seeds: Mapping[fx.Node, Seed], shapes: Shapes, edits: Edits | None = None) -> Lowered:
    """`edits` change the values of some nodes, wherever those are recomputed."""
    lowerer = _Lowerer(Lowered(shapes, dict(seeds)), edits or {})
    for node in graph.nodes:
        if node.op == "call_function":
            lowerer.visit(node, node in seeds)
            lowerer.statistics.note(node)
    return lowerer.result


class _Lowerer(Reader):
    def __init__(self, result: Lowered, edits: Edits) -> None:
        super().__init__(result, edits)
        self.ops = Counter[fx.Node]()
        self.checked: set[Node] = set()
        self.overgrown: set[fx.Node] = set()
        self.statistics = Statistics(self.tracked)

    def visit(self, node: fx.Node, is_seed: bool) -> None:
        if isinstance(node.meta.get("val"), (*compat.SYMBOLIC, int)) and op_name(node).startswith("sym_"):
            return
        sources = {arg: self.tracked[arg] for arg in node.all_input_nodes if arg in self.tracked}
        large = [arg for arg, source in sources.items() if source.is_large]
        is_seed = is_seed and not any(arg in large for arg in matrices(node))
        if kind(node) == "product" or is_seed:  # its small operands are stored in any case
            sources = {arg: sources[arg] for arg in large}
        elif large:
            sources = {arg: x for arg, x in sources.items() if not self.is_finished(arg, large)}
        if not (is_seed or large or (sources and self.extends(node, sources))):
            return
        seeds = self.seeds = frozenset([node] if is_seed else []).union(*(source.seeds for source in sources.values()))
        self.requirements = [x for source in sources.values() for x in source.requirements]
        self.scores = min(map(numel, large), default=0)
        try:
            self.count_op(seeds if large else ())
            inlined = len(self.result.inlined)
            operands = self.operands(node, sources, is_seed)
            with contextlib.nullcontext() if is_seed or large else self.shapes.keeping(_tile_axes(operands)):
                value = self.apply(node, operands)
            if not large and any(x.has_features and _parts_a_long_axis(x.value, value) for x in sources.values()):
                return
            if isinstance(value, Value) and len(self.result.inlined) > inlined:
                require_matrices(value.expr)
            self.check_new_nodes(value)
        except Unsupported as cause:
            if is_seed or large or node.target is operator.getitem:  # an op's results cannot be stored as one
                self.result.obstacles.append(Obstacle(node, seeds, str(cause) or None, cause.advice))
            return
        features = (kind(node) == "product" and not is_seed) or any(x.has_features for x in sources.values())
        tracked = self.tracked[node] = Tracked(value, seeds, tuple(dict.fromkeys(self.requirements)))
        tracked.has_features = features and not tracked.is_large

    def is_finished(self, result: fx.Node, large: list[fx.Node]) -> bool:
        """Whether a product's result meets something other than its own scores, such as a product of low rank."""
        own = self.tracked[result]
        others = (own.seeds.isdisjoint(self.tracked[x].seeds) or numel(x) <= numel(result) for x in large)
        return own.has_features and all(others)

    def check_new_nodes(self, value: Any) -> None:
        roots = [x.expr for x in compat.tree_leaves(value) if isinstance(x, Value)]
        new = set(walk(roots, lambda x: x not in self.checked)) - self.checked
        if len(new) > _MOST_NODES:
            self.overgrown |= self.seeds
            raise Unsupported(*_OVERGROWN)
        if any(len(long_axes(x.axes)) > 2 for x in new):
            raise Unsupported("makes a value with more than two long axes")
        require_equal_copies(new)
        self.checked |= new

    def count_op(self, seeds: Iterable[fx.Node]) -> None:
        for seed in seeds:
            if seed in self.overgrown:  # or each later step would take as long to fail
                raise Unsupported(*_OVERGROWN)
            self.ops[seed] += 1
            if self.ops[seed] > MOST_OPS:
                raise Unsupported(
                    f"is past the limit of {MOST_OPS} ops on large values in one region", "Split it in two."
                )

    def extends(self, node: fx.Node, sources: dict[fx.Node, Tracked]) -> bool:
        """Whether to follow a small value further: statistics may lead back to a large one, and results may finish."""
        if kind(node) in (None, "unknown", "product", "random") or numel(node) > max(map(numel, sources)):
            return False
        if self.statistics.are_stored_for(node, sources):
            return False
        if not any(source.has_features for source in sources.values()):
            return True
        if any(x.has_features and is_returned(arg) for arg, x in sources.items()):
            return False
        tensors = [arg for arg in node.all_input_nodes if isinstance(arg.meta.get("val"), Tensor)]
        return kind(node) in ("view", "pointwise") and all(arg in sources for arg in tensors)

    # ---- operands -------------------------------------------------------------------------------

    def operands(self, node: fx.Node, sources: dict[fx.Node, Tracked], is_seed: bool) -> Any:
        large = [source.value for source in sources.values() if isinstance(source.value, Value) and source.is_large]
        pair = hinted_extent(long_axes(self.shapes.current(large[0]).axes)) if large else None
        sides = matrices(node) if kind(node) == "product" else []

        has_few_rows = bool(sides) and min(size or 0 for size in hinted_shape(node)[-2:] or [0]) <= FEW_ROWS

        def fetch(arg: fx.Node) -> Any:
            if arg in sources:
                only_moves = kind(node) in ("view", "move")
                settled = self.shapes.current if only_moves else self.shapes.unsheared
                return compat.tree_map_only(Value, settled, sources[arg].value)
            if large and arg in sides and (triangle := self.triangle(arg)):
                return triangle
            is_stored = arg in sides and not self.inlining.is_table_by_pairs(arg)
            return self.matrix(arg, has_few_rows) if is_stored else self.untracked(arg, pair)

        args, kwargs = arguments_of(node, fetch)
        if kind(node) in ("pointwise", "unknown") and (met := self.seeds_read_back(node, sources, (args, kwargs))):
            self.result.shared_scores |= met
            args, kwargs = compat.tree_map_only(Value, _as_stored, (args, kwargs))
        if is_seed:
            args, whole = list(args), self.result.seeds[node].large
            paired, is_broadcast = long_dims(node, whole), kind(node) == "pointwise" and whole is None
            for (at, dim), (_, other) in zip(paired, reversed(paired), strict=True):
                value = self.unrepeated(args[at], other) if is_broadcast else args[at]
                value = value if kind(node) == "product" else self.as_one_axis(value, value.wrapped(dim))
                among = value.dims[dim]
                args[at] = lengthened(value, among) if among else self.one_row(node, value, args[at + 1])
        if "seeds" in node.meta:
            kwargs = {**kwargs, "seeds": self.read(node.meta["seeds"])}
        return args, kwargs

    def seeds_read_back(self, node: fx.Node, sources: dict[fx.Node, Tracked], operands: Any) -> frozenset[fx.Node]:
        """The seeds whose stored statistics the op reads. One that is only expanded or joined is not stored."""
        if not (met := self.statistics.met_again(node, sources)):
            return met
        nodes = walk(x.expr for x in compat.tree_leaves(operands) if isinstance(x, Value))
        read = {x.attr for x in nodes if x.op == "load"}
        return met & self.statistics.seeds_behind(x for x, buffer in self.result.buffers.items() if buffer in read)

    def unrepeated(self, value: Value, dim: int) -> Value:
        """Without a dimension along which it is expanded, so that the other operand gives that its axes."""
        if len(value.dims) < -dim or not value.dims[dim]:
            return value
        if not value.expr.axes.isdisjoint(value.dims[dim]):
            raise LeftToEager
        return value.with_dims(replaced(value, value.wrapped(dim), ()))

    def one_row(self, product: fx.Node, a: Value, b: Value) -> Value:
        try:
            return with_rows(self.shapes, a, b)
        except Unsupported:  # the row's own dimension came with a view
            return with_rows(self.shapes, self.read(matrices(product)[0]), b)


def _tile_axes(operands: Any) -> set[Axis]:
    """A small value that split one, as a result that is viewed as an image would, would cut every tile down."""
    values = [x for x in compat.tree_leaves(operands) if isinstance(x, Value)]
    products = filter(None, map(as_matrix_product, walk(x.expr for x in values)))
    return {*(axis for x in values for axis in x.axes if axis.long), *(product.feature for product in products)}


def _parts_a_long_axis(old: Any, new: Any) -> bool:
    """Whether a view gives its factors dimensions of their own. They could then not be joined again."""
    if not (isinstance(old, Value) and isinstance(new, Value)):
        return False
    return any(is_long(dim) and not any({*dim} <= {*other} for other in new.dims) for dim in old.dims if len(dim) > 1)


def _as_stored(value: Value) -> Value:
    return replace(value, expr=converted(value.expr, value.dtype))
