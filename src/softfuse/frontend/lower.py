"""Follows large values from their seeds through the ATen graph, and gives each an expression."""

from __future__ import annotations

import contextlib
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import sympy
import torch
from torch import Tensor, fx

from softfuse import compat
from softfuse.algebra.copies import require_equal_copies
from softfuse.algebra.factors import as_matrix_product
from softfuse.errors import LeftToEager, Unsupported
from softfuse.frontend.aten.moves import is_long, replaced
from softfuse.frontend.aten.products import lengthened, require_matrices, with_rows
from softfuse.frontend.aten.table import Call, converted, lowering_of
from softfuse.frontend.aten.triangular import as_triangle
from softfuse.frontend.empties import skipped_parts
from softfuse.frontend.inlining import Inlining
from softfuse.frontend.seeds import Seed, kind, long_dims, matrices, op_name
from softfuse.frontend.sizes import hinted_shape, numel
from softfuse.frontend.statistics import Statistics
from softfuse.frontend.values import Shapes, Value
from softfuse.ir.axes import Axis, Dim, extent, hinted_extent, is_symbolic, long_axes
from softfuse.ir.nodes import ALONG_AN_AXIS, BOOL, HALVES, TRUE, Buffer, Node, labelled, load, position
from softfuse.ir.transform import walk
from softfuse.plan.sweep import FEW_ROWS

_DTYPES = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
)


MOST_OPS = 400
_MOST_NODES = 4000  # of one op. A loop over rows, each made from those before, doubles them at every step
_OVERGROWN = "is in a loop whose formula grows too long", "Take that loop out of the fused code."

Edits: TypeAlias = Mapping[fx.Node, Callable[[Value], Value]]


@dataclass
class Tracked:
    """`value` may be a sequence. `requirements` must be true everywhere, or eager would have raised."""

    value: Any
    seeds: frozenset[fx.Node]
    requirements: tuple[Value, ...] = ()
    has_features: bool = False

    @property
    def is_large(self) -> bool:
        return any(isinstance(x, Value) and x.is_large for x in compat.tree_leaves(self.value))


@dataclass
class Obstacle:
    node: fx.Node
    seeds: frozenset[fx.Node]
    cause: str | None
    advice: str | None


@dataclass
class Lowered:
    """`computed` has every node that some expression recomputes. Those in `inlined` are not large in themselves."""

    shapes: Shapes
    seeds: Mapping[fx.Node, Seed]
    computed: set[fx.Node] = field(default_factory=set)
    tracked: dict[fx.Node, Tracked] = field(default_factory=dict)
    buffers: dict[fx.Node, Buffer] = field(default_factory=dict)
    scalars: dict[fx.Node, sympy.Symbol] = field(default_factory=dict)
    inlined: set[fx.Node] = field(default_factory=set)
    tied: set[fx.Node] = field(default_factory=set)  # seeds whose scores must have the same bits in every region
    obstacles: list[Obstacle] = field(default_factory=list)


def buffer_for(node: fx.Node, otherwise: str) -> Buffer:
    tensor, source = node.meta["val"], node
    while not (name := source.meta.get("label") and source.meta["label"].name) and kind(source) in ("view", "move"):
        source = source.all_input_nodes[0]
    return Buffer(
        name or otherwise, tuple(map(compat.expression, tensor.shape)), tensor.dtype, compat.stride_order(tensor)
    )


def lower(graph: fx.Graph, seeds: Mapping[fx.Node, Seed], shapes: Shapes, edits: Edits | None = None) -> Lowered:
    """`edits` change the values of some nodes, wherever those are recomputed."""
    lowerer = _Lowerer(Lowered(shapes, dict(seeds)), edits or {})
    for node in graph.nodes:
        if node.op == "call_function":
            lowerer.visit(node, node in seeds)
            lowerer.statistics.note(node)
    return lowerer.result


def value_of(lowered: Lowered, node: fx.Node) -> Value:
    """Any tensor of the graph, in terms of those that are stored."""
    if node in lowered.tracked:
        return lowered.tracked[node].value
    return _Lowerer(replace(lowered, computed=set(), inlined=set()), {}).untracked(node)


class _Lowerer:
    def __init__(self, result: Lowered, edits: Edits) -> None:
        self.result, self.shapes, self.inlining, self.edits = result, result.shapes, Inlining(), edits
        self.tracked, self.ops = self.result.tracked, Counter[fx.Node]()
        self.checked: set[Node] = set()
        self.overgrown: set[fx.Node] = set()
        self.statistics = Statistics(self.tracked)
        # Of the op that is being visited.
        self.requirements: list[Value] = []
        self.seeds: frozenset[fx.Node] = frozenset()
        self.scores = 0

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

        args, kwargs = _arguments(node, fetch)
        if kind(node) in ("pointwise", "unknown") and (tied := self.tied_by(node, sources, (args, kwargs))):
            self.result.tied |= tied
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

    def tied_by(self, node: fx.Node, sources: dict[fx.Node, Tracked], operands: Any) -> frozenset[fx.Node]:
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

    def matrix(self, node: fx.Node, is_read_once: bool) -> Value:
        """A product's operand, read from before any broadcast or upcast, so that neither is copied."""
        chain = [node]
        while _is_read_through(chain[-1]):
            chain.append(chain[-1].all_input_nodes[0])
        if is_read_once and (paged := self.paged(chain)):
            return paged
        for base in reversed(range(1, len(chain))):
            try:
                value = self.read_through(chain[base], chain[:base])
            except Unsupported:
                continue
            if all(len(dim) <= 1 for dim in value.dims[-2:]) and all(x.op != "floordiv" for x in walk([value.expr])):
                return value
        return self.read(node)

    def triangle(self, node: fx.Node) -> Value | None:
        """A product's operand as a formula, if it is a triangle of ones."""
        if self.inlining.stored(node) or len(hinted_shape(node)) < 2:
            return None
        trial = _Lowerer(replace(self.result, computed=set(), inlined=set()), {})
        return self.untracked(node) if as_triangle(trial.untracked(node), -2, -1) else None

    def paged(self, chain: list[fx.Node]) -> Value | None:
        """Views of a look-up in a pool of pages, read through the table and not from a copy."""
        lookup = chain[-1]
        if kind(lookup) != "lookup" or op_name(lookup) == "gather" or not self.tracked.keys().isdisjoint(chain):
            return None
        required = len(self.requirements)
        try:
            value = self.read_through(lookup.all_input_nodes[0], chain)
        except Unsupported:
            del self.requirements[required:]
            return None
        return self.as_one_axis(self.as_one_axis(value, len(value.dims) - 2), len(value.dims) - 1)

    def as_one_axis(self, value: Value, at: int) -> Value:
        """Page and slot, or the sides of a grid, become one position. A running sum needs its own axis."""
        if len(value.dims[at]) < 2 or any(x.op in ALONG_AN_AXIS for x in walk([value.expr])):
            return value
        dim = self.shapes.dim(extent(value.dims[at]))
        return Value(self.shapes.at(value, {at: position(dim)}), replaced(value, at, dim), value.dtype)

    def read_through(self, stored: fx.Node, chain: list[fx.Node]) -> Value:
        """The first op of `chain`. Each acts on the next, and the last on `stored`."""
        value = self.read(stored)
        for node in reversed(chain):
            value = self.apply(node, ((value, *fx.node.map_arg(node.args[1:], self.untracked)), node.kwargs))
        return value

    def untracked(self, node: fx.Node, pair: int | None = None) -> Any:
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt) and compat.hint(value) is not None:
            size = compat.expression(value)
            if not is_symbolic(size) or all(x.is_integer for x in size.free_symbols):  # unlike `int` of a float
                return size
        if isinstance(value, compat.SYMBOLIC):
            return self.result.scalars.setdefault(node, sympy.Dummy("x", integer=not isinstance(value, torch.SymFloat)))
        if isinstance(value, int | float):
            return value
        if (own := self.tracked.get(node)) and own.seeds <= self.seeds and not own.has_features:  # behind a broadcast
            self.requirements += own.requirements
            return compat.tree_map_only(Value, self.shapes.current, own.value)
        if node not in self.tracked and self.inlining.pays(node, pair, self.scores):
            try:
                self.result.inlined.add(node)
                return self.apply(node, _arguments(node, lambda x: self.untracked(x, pair)))
            except Unsupported:
                pass
        return self.read(node)

    def read(self, node: fx.Node) -> Value:
        tensor: Any = node.meta.get("val")
        _require_plain(tensor)
        dims = tuple(map(self.shapes.dim, tensor.shape))
        if node.op == "get_attr" and (formula := _as_formula(node, dims)):
            return Value(formula, dims, tensor.dtype)
        if node not in self.result.buffers:
            self.result.buffers[node] = replace(buffer_for(node, "x"), upcast=_upcast_from(node) == torch.bfloat16)
        return Value(load(self.result.buffers[node], map(position, dims)), dims, tensor.dtype)

    # ---- ops ------------------------------------------------------------------------------------

    def apply(self, node: fx.Node, operands: Any) -> Any:
        value = self.meaning(node, *operands)
        self.result.computed.add(node)
        return self.edits[node](value) if node in self.edits else value

    def meaning(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if node.target is operator.getitem:
            if not isinstance(args[0], tuple | list) or args[0][args[1]] is None:
                raise Unsupported("uses a by-product of an op") if node.users else LeftToEager
            return _labelled(args[0][args[1]], node)
        lowering = lowering_of(node.target)
        if lowering is None:
            raise Unsupported(f"uses `{op_name(node)}`, which softfuse cannot fuse")
        result = node.meta["val"]
        _require_plain(result[0] if isinstance(result, tuple | list) else result)
        if op_name(node) == "_to_copy" and result.device != node.all_input_nodes[0].meta["val"].device:
            raise Unsupported("moves a large value to another device", "Move the operands instead.")
        if lowering.kind in ("pointwise", "product", "unknown") or "softmax" in op_name(node):
            _rehearse(node)
        call = Call(self.shapes, node.target, result)
        value = lowering.function(call, *args, **kwargs)
        self.requirements += [Value(x, (), BOOL) for x in call.requirements if x is not TRUE]
        return compat.tree_map_only(Value, lambda x: _labelled(x, node), value)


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


def _arguments(node: fx.Node, fetch: Callable[[fx.Node], Any]) -> Any:
    """An empty part of a concatenation or an edit is None."""
    skipped = skipped_parts(node)
    return fx.node.map_arg((node.args, node.kwargs), lambda x: None if x in skipped else fetch(x))


def _as_formula(constant: fx.Node, dims: tuple[Dim, ...]) -> Node | None:
    """A number that the user wrapped in a tensor, or a `range` that serves as an index."""
    tensor = getattr(constant.graph.owning_module, str(constant.target))
    if isinstance(tensor, compat.FakeTensor):
        return None
    if tensor.ndim == 0:
        return converted(tensor.item(), tensor.dtype)
    counts = tensor.ndim == 1 and tensor.dtype == torch.int64 and tensor.tolist() == list(range(len(tensor)))
    return position(dims[0]) if counts else None


def _upcast_from(node: fx.Node) -> torch.dtype | None:
    """The half-precision dtype, if this is such a tensor in float32, or a part of that."""
    while kind(node) == "view" or op_name(node) in ("slice", "select", "split", "split_with_sizes", "unbind"):
        node = node.all_input_nodes[0]
    if op_name(node) != "_to_copy":
        return None
    new, old = (x.meta["val"] for x in (node, node.all_input_nodes[0]))
    return old.dtype if new.dtype == torch.float32 and old.dtype in HALVES and new.device == old.device else None


def _is_read_through(node: fx.Node) -> bool:
    """A view, an upcast or a scale of one. The terms of an upcast's gradient must be added up in float32."""
    if kind(node) == "view":
        return node.target is not operator.getitem
    if op_name(node) in ("mul", "div") and isinstance(node.args[1], int | float) and not node.kwargs:
        scaled = node.all_input_nodes[0]
        return _upcast_from(scaled) is not None or (kind(scaled) != "view" and _is_read_through(scaled))
    return _upcast_from(node) is not None and not node.meta.get("is_recorded", True)


def _require_plain(tensor: Any) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in _DTYPES:
        raise Unsupported(
            f"works on {getattr(tensor, 'dtype', type(tensor).__name__)}, which softfuse cannot fuse",
            "Use a real floating dtype of 16 bits or more; a complex product is two real ones.",
        )
    if 0 in map(compat.hint, tensor.shape):
        raise Unsupported("works on an empty tensor", "Skip that step when it is empty.")


def _as_stored(value: Value) -> Value:
    return replace(value, expr=converted(value.expr, value.dtype))


def _labelled(value: Value, node: fx.Node) -> Value:
    if label := node.meta.get("label"):
        new: list[Node] = walk([value.expr], lambda x: x.label is None)
        for inner in new:
            labelled(inner, label if inner is value.expr else label._replace(name=None))
    return value


def _rehearse(node: fx.Node) -> None:
    """Fake tensors skip some of eager's checks of dtypes and scalars, so run the op on single elements."""

    def tiny(arg: fx.Node) -> Any:
        value = arg.meta["val"]
        if isinstance(value, Tensor):
            return torch.ones([1] * len(hinted_shape(arg)), dtype=value.dtype, device="cpu")
        return 1.0 if isinstance(value, torch.SymFloat) else 1

    if op_name(node) != "_to_copy" and not (op_name(node) == "_softmax" and node.args[2]):
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), tiny)
        try:
            with compat.unset_fake_temporarily(), torch.autocast("cpu", enabled=False):
                node.target(*args, **kwargs)  # type: ignore[operator]
        except RuntimeError:
            raise LeftToEager from None
