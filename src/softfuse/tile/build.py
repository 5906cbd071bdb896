"""Writes a sweep in the tile IR. Each value is computed once, in the outermost loop that has its axes."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import torch

from softfuse.algebra.exponents import in_base_two
from softfuse.algebra.factors import MatrixProduct, as_matrix_product
from softfuse.algebra.masking import rounded_anyway
from softfuse.algebra.online import cleared
from softfuse.algebra.quick import power_by_logarithm
from softfuse.algebra.scales import with_exact_scale_last
from softfuse.ir.affine import affine
from softfuse.ir.axes import Axis, Dim, extent, long_axes, ordered
from softfuse.ir.nodes import INT, ROUGH, Label, Node, cast, const, index, load, lowest, make, position, reduce, var
from softfuse.ir.ops import OPS
from softfuse.ir.program import Output, Program
from softfuse.ir.transform import rebind, replace, rewrite, walk
from softfuse.plan.ranges import block_count
from softfuse.plan.skipping import Strips, plan_skipping
from softfuse.plan.summed_scores import terms_in_place
from softfuse.plan.sweep import Sweep, is_row_lookup, is_row_reduction
from softfuse.plan.target import Target
from softfuse.tile.bands import Bands
from softfuse.tile.comparisons import cheaper_comparison
from softfuse.tile.full import without_masks
from softfuse.tile.integers import INT32, Widths, sum_by_lines
from softfuse.tile.pieces import in_pieces
from softfuse.tile.statements import Kernel, Let, Loop, Product, Statement, Store, Strip, Visit, is_laid_out_for, layout

# Kernels have at least this many batch axes, so that a batch of one needs no kernel of its own.
_BATCH_AXES = 2
_LEAVES = ("const", "index", "size")
# Tiles are sorted by vector code, so that passing over dead ones costs almost nothing.
_TILES_AT_ONCE = 64


def build_kernel(
    sweep: Sweep, target: Target, blocks: Mapping[Axis, int], sizes: Mapping[Axis, int], limit: int
) -> Kernel:
    """`sizes` are those of the sweep's features, and `limit` bounds every other size."""
    builder = _Builder(sweep, target, blocks, sizes, limit)
    kernel = builder.kernel()
    return in_pieces(kernel, builder.feature_blocks) if target.powers_of_two else kernel


@dataclass
class _Scope:
    axis: Axis | None
    statements: list[Statement] = field(default_factory=list)
    known: dict[object, Node] = field(default_factory=dict)


class _Builder:
    def __init__(
        self, sweep: Sweep, target: Target, blocks: Mapping[Axis, int], sizes: Mapping[Axis, int], limit: int
    ) -> None:
        self.sweep, self.target, self.widths = sweep, target, Widths(limit)
        # A feature of one product may be a batch axis of the sweep; that product then gets an axis of its own.
        scalars = {*sweep.batch, *sweep.streamed[:-1]}
        self.feature_blocks = {axis: (blocks[axis], sizes[axis]) for axis in sizes}
        self.blocks = {axis: block for axis, block in blocks.items() if axis not in scalars}
        self.sizes = {axis: size for axis, size in sizes.items() if axis not in scalars}
        widths = dict.fromkeys(product.width for product in sweep.products if product.depth.long)
        widths = dict.fromkeys(sizes if sweep.merges else sweep.lanes or widths)
        self.rows_last = target.rows_last and not sweep.has_few_rows
        self.wide = tuple(axis for axis in widths if blocks[axis] < sizes[axis])
        counted = [sweep.rows, sweep.columns] if any(x.across for x in sweep.products) else [*sweep.block_numbers]
        counted += self.wide if sweep.shared else ()
        self.counters = {axis: block_count(axis, blocks[axis]) for axis in counted} | dict(sweep.pools)
        self.bands = Bands(sweep, blocks, self.counters)
        for band in self.bands.axes.values():
            self.blocks[band] = self.sizes[band] = band.size
        self.like_rows = {sweep.rows, self.bands.axes.get(sweep.rows)}
        self.scopes = [_Scope(None)]
        self.users: Counter[Node] = Counter()
        self.varies: dict[Node, bool] = {}
        self.skipping = plan_skipping(sweep, blocks, target.strip, guesses=target.is_hopper)
        if self.skipping:
            self.blocks[self.skipping.tiles] = _TILES_AT_ONCE // 2 if target.is_hopper else _TILES_AT_ONCE  # one warp

    def kernel(self) -> Kernel:
        sweep = self.sweep
        state = {
            old: self.declare(old, cast(self.value(init), old.dtype)) for old, init in sweep.recurrence.init.items()
        }
        skipping = self.skipping
        if skipping is None and sweep.lanes is None:
            with self.loops(sweep.streamed[:-1]):
                self.emit(Loop(sweep.columns, self.tile(state, {})))
        elif skipping:
            self.count_users([skipping.kind])
            with self.loops((*filter(None, [skipping.passes]), *sweep.streamed[:-1], skipping.tiles)):
                self.scopes[-1].known.update(state.items())
                kind = self.variable(skipping.kind, [skipping.tiles])
                self.scopes[-1].known.clear()  # the state moves on from here
                full = self.tile(state, skipping.when_full) if skipping.when_full else ()
                partial = self.strips(state, skipping.strips) if skipping.strips else self.tile(state, {})
                self.emit(Visit(sweep.columns, kind, partial, full))
        self.scopes[0].known.update({node: state[old] for node, old in sweep.recurrence.finish.items()})
        self.count_users(output.value for output in sweep.owned)
        for output in sweep.owned:
            self.store(output)

        padding = tuple(Axis(1, 1) for _ in range(_BATCH_AXES - len(sweep.batch)))
        owned = sweep.owned_batch
        grid = (*(axis for axis in sweep.batch if axis not in owned), *self.wide, *(sweep.pools or [sweep.rows]))
        body, summaries = tuple(self.scopes[0].statements), skipping.summaries if skipping else ()
        return Kernel(
            (*padding, *owned),
            sweep.part,
            grid,
            self.blocks,
            self.sizes,
            body,
            summaries,
            self.counters,
            self.rows_last,
            skipping.passes if skipping else None,
            sweep.keeps_ties,
        )

    def tile(self, state: Mapping[Node, Node], known: Mapping[Node, Node]) -> tuple[Statement, ...]:
        """What is done for one tile, given that some masks are known there."""
        sweep, has_bands = self.sweep, bool(self.bands.axes)
        numbers = {number: index(self.counters[axis]) for axis, number in sweep.block_numbers.items()}

        def in_tile(roots: Iterable[Node]) -> list[Node]:
            roots = rewrite(roots, self.bands.unbanded) if has_bands else roots
            return replace(without_masks(roots, known, has_bands), numbers)

        outputs = Program((*sweep.written, *sweep.shared))
        outputs = outputs.with_values(in_tile(outputs.values))
        steps = dict(zip(sweep.recurrence.step, in_tile(sweep.recurrence.step.values()), strict=True))
        self.users.clear()
        self.count_users([*steps.values(), *outputs.values, *(output.value for output in sweep.crossing)])
        self.scopes.append(_Scope(sweep.columns, known=dict(state.items())))
        for output in outputs.outputs[: len(sweep.written)]:
            self.store(output)
        for output in outputs.outputs[len(sweep.written) :]:
            self.add_to_shared(output)
        crossed = [self.variable(x) for x in in_tile(output.value for output in sweep.crossing)]
        for output, value in zip(sweep.crossing, crossed, strict=True):
            self.emit(Store(output.read(), value))
        self.advance(state, steps)
        return tuple(self.scopes.pop().statements)

    def strips(self, state: Mapping[Node, Node], strips: Strips) -> tuple[Statement, ...]:
        self.count_users([strips.live])
        self.scopes += [_Scope(strips.axis), _Scope(self.sweep.columns, known=dict(state.items()))]
        live = self.variable(strips.live)
        survey = self.scopes.pop().statements  # and forgotten, since the strip has other columns
        strip = Strip(self.sweep.rows, strips.height, strips.axis, live, self.tile(state, {}))
        return (Loop(strips.axis, (*self.scopes.pop().statements, *survey, strip)),)

    def advance(self, state: Mapping[Node, Node], steps: Mapping[Node, Node]) -> None:
        """One step of the recurrence. Products accumulate in place, so they wait for all readers of the state."""
        in_place = {old: found for old, step in steps.items() if (found := _accumulation(old, step))}
        new = {old: self.variable(step) for old, step in steps.items() if old not in in_place}
        for old, (start, keep, node, product) in in_place.items():
            if start is not old:
                self.emit(Let(state[old], self.value(start)))
            self.product(state[old], product, self.variable(keep) if keep.number is None else keep, node.label)
        for old, value in new.items():
            self.emit(Let(state[old], cast(value, old.dtype)))

    def store(self, output: Output) -> None:
        self.emit(Store(output.read(), self.variable(output.value, output.axes)))

    def add_to_shared(self, output: Output) -> None:
        node = output.value
        if (node.args[0] if node.args else node).number == 0:
            return
        if node.op != "scatter":
            total = self.block_reduction(node) if long_axes(node.over) else self.variable(node.args[0], node.axes)
            return self.add_once(output.read(), total)
        bins = dict(zip(node.attr.targets, node.args[1:], strict=True))
        place = load(output.buffer, self.subscripts(bins.get(dim[0]) or position(dim) for dim in output.dims))
        pair = (self.sweep.rows, self.sweep.columns)
        summed = [axis for axis in pair if axis not in place.axes]
        if not node.over.isdisjoint(self.bands.axes.values()):
            self.add_once(place, self.variable(node.args[0]))
        elif len(summed) == 1:  # a whole line of the tile goes to one bin
            self.add_once(place, self.block_reduction(reduce("sum", node.args[0], summed)))
        else:
            self.add_once(place, self.variable(node.args[0], pair))

    def add_once(self, place: Node, value: Node) -> None:
        """Each block of a wide feature finds the same tile again. What lacks that feature is added by the first."""
        assert {*self.layout(place.axes)} <= {*layout(value)}, "which a store would not repeat"
        for axis in (x for x in self.wide if x not in value.axes):
            value = self.declare(value, index(self.counters[axis]).apply("eq", 0).where(value, 0), layout(value))
        self.emit(Store(place, value, add=True))

    # ---- scopes ---------------------------------------------------------------------------------

    def emit(self, statement: Statement) -> None:
        self.scopes[-1].statements.append(statement)

    @contextlib.contextmanager
    def loops(self, axes: Dim) -> Iterator[None]:
        self.scopes.extend(map(_Scope, axes))
        yield
        for axis in reversed(axes):
            body = tuple(self.scopes.pop().statements)
            self.emit(Loop(axis, body))

    @contextlib.contextmanager
    def outermost_for(self, node: Node) -> Iterator[None]:
        stepped = {self.sweep.columns, self.skipping and self.skipping.tiles}
        axes = node.axes | (stepped if self.varies_by_block(node) else set())
        level = max((at for at, scope in enumerate(self.scopes) if scope.axis in axes), default=0)
        inner = self.scopes[level + 1 :]
        del self.scopes[level + 1 :]
        yield
        self.scopes.extend(inner)

    def varies_by_block(self, root: Node) -> bool:
        for node in walk([root], lambda node: node not in self.varies):
            if node not in self.varies:
                per_block = node.op == "var" or self.sweep.columns in node.over
                per_block |= node.op == "index" and node.attr is self.counters.get(self.sweep.columns)
                self.varies[node] = per_block or any(self.varies[arg] for arg in node.args)
        return self.varies[root]

    def recall(self, key: object) -> Node | None:
        return next((scope.known[key] for scope in reversed(self.scopes) if key in scope.known), None)

    # ---- values ---------------------------------------------------------------------------------

    def count_users(self, roots: Iterable[Node]) -> None:
        for node in walk(roots, lambda node: node not in self.users):
            if node not in self.users:
                self.users[node] = 0
                self.users.update(node.args)

    def layout(self, axes: Iterable[Axis]) -> Dim:
        rank = {self.sweep.rows: 2 if self.rows_last else -1, self.sweep.columns: 0}
        rank |= {band: rank[axis] for axis, band in self.bands.axes.items()}
        return tuple(sorted((axis for axis in axes if axis in self.blocks), key=lambda axis: rank.get(axis, 1)))

    def declare(self, like: Node, value: Node, axes: Dim | None = None) -> Node:
        """A new variable that holds `value`, named and shaped after `like`."""
        target = var(_name(like), self.layout(like.axes) if axes is None else axes, value.dtype)
        assert is_laid_out_for(target, value), "which no printer could spell"
        self.emit(Let(target, cast(value, target.dtype), like.label))
        return target

    def variable(self, node: Node, axes: Iterable[Axis] = ()) -> Node:
        """The node's value in a variable, spread over these axes too."""
        value, shape = self.value(node), self.layout(node.axes.union(axes))
        if value.op == "var" and layout(value) == shape:
            return value
        if shape != self.layout(node.axes):
            return self.declare(node, value, shape)
        with self.outermost_for(node):
            self.scopes[-1].known[node] = self.declare(node, value)
            return self.scopes[-1].known[node]

    def value(self, node: Node) -> Node:
        """An expression for the node over tile variables."""
        if (known := self.recall(node)) is not None:
            return known
        if node.op in _LEAVES:
            return make(node.op, (), self.widths.dtype(node), node.attr)
        with self.outermost_for(node):
            result = self.reduction(node) if node.over else self.elementwise(node)
            named = node.label is not None and node.label.name is not None
            # A pipeline may run a slow function ahead of the rest, during a product.
            is_slow = self.target.is_hopper and node.is_large and node.is_approximate
            if result.op != "var" and (node.op == "load" or self.users[node] > 1 or named or is_slow):
                result = self.declare(node, result)
            self.scopes[-1].known[node] = result
        return result

    def argument(self, node: Node, user: Node) -> Node:
        """What would be repeated along an axis or a loop of its user is computed once, into a variable."""
        same_place = node.axes == user.axes and self.varies_by_block(node) == self.varies_by_block(user)
        return self.value(node) if same_place or node.op in _LEAVES else self.variable(node)

    def subscripts(self, nodes: Iterable[Node], by_rows: bool = False) -> tuple[Node, ...]:
        """A view keeps its affine subscripts. A gather takes every one that varies in the tile from a variable."""
        nodes = tuple(nodes)
        is_view = all(map(affine, nodes))
        if by_rows:
            return (*self.subscripts(nodes[:-1]), nodes[-1])
        return tuple(x if is_view or (affine(x) and not self.layout(x.axes)) else self.variable(x) for x in nodes)

    def elementwise(self, node: Node) -> Node:
        if node.op == "load":
            by_rows = (
                is_row_lookup(node) and node.args[-1].axes <= self.sizes.keys() and len(self.layout(node.axes)) == 2
            )
            return make("load", self.subscripts(node.args, by_rows), self.widths.dtype(node), node.attr)
        if terms := terms_in_place(node):
            total = self.inner_reduction(terms[0])
            for term in terms[1:]:
                self.inner_reduction(term, total)
            return total
        if node.op == "scan":
            x = self.variable(node.args[0], node.axes)
            x = self.declare(node, cast(x, node.dtype)) if x.dtype != node.dtype else x
            return self.declare(node, make("scan", (x,), x.dtype, node.attr))
        if cheaper := (
            with_exact_scale_last(node, self.users)
            or rounded_anyway(node)
            or in_base_two(node, self.sweep.keeps_ties)
            or power_by_logarithm(node)
            or cheaper_comparison(node, self.sweep.columns, self.widths)
            or sum_by_lines(node, self.sweep.columns)
            or self.widths.clamp_before_cast(node)
            or (self.target.is_hopper and self.widths.cast_by_lines(node))
        ):
            return self.derived(cheaper)
        args = [self.argument(arg, node) for arg in node.args]
        if node.op == "cast":
            return cast(args[0], self.widths.dtype(node))
        # Shifts are not narrowed: their counts may pass 31.
        if INT in (self.widths.dtype(node), *(arg.dtype for arg in args)) or node.op.startswith("shift"):
            args = [cast(arg, INT) if arg.dtype == INT32 else arg for arg in args]
        dtype = node.dtype if node.op not in OPS or OPS[node.op].predicate else args[-1].dtype
        attr = None if node.attr == ROUGH and not self.target.approximates else node.attr
        result = make(node.op, tuple(args), args[0].dtype if node.op == "narrow" else dtype, attr)
        return cast(result, self.widths.dtype(node))

    # ---- reductions -----------------------------------------------------------------------------

    def reduction(self, node: Node) -> Node:
        x, over = node.args[0], node.over
        if node.op == "take":
            at = self.variable(node.args[1], node.axes)
            return self.declare(node, make("take", (self.variable(x), at), node.dtype, over))
        if node.op == "argmax":
            hit = x.apply("eq", reduce("max", x, over, node.args[1])) | x.apply("ne", x)
            nowhere = -torch.iinfo(self.widths.dtype(node)).max
            # A slice may lie wholly past the end. It then gives the lowest integer, which has no negative.
            return self.derived(-reduce("max", hit.where(-node.args[1], nowhere), over).apply("maximum", nowhere))
        if node.op == "pivot" and not long_axes(over):
            return self.derived(reduce("max", x, over).apply("maximum", torch.finfo(x.dtype).min))
        if cheaper := with_exact_scale_last(node, self.users):
            return self.derived(cheaper)
        if long_axes(over):
            return self.block_reduction(node)
        if node.op == "centre":
            return self.derived(reduce("sum", x, over) / const(extent(over), x.dtype))
        return self.inner_reduction(node)

    def derived(self, node: Node) -> Node:
        self.count_users([node])
        return self.value(node)

    def block_reduction(self, node: Node, onto: Node | None = None) -> Node:
        """Reduce along the one tile axis among `node.over`. The others are at one position."""
        if product := as_matrix_product(node):
            target = onto or var(_name(node), self.layout(node.axes), node.dtype)
            self.product(target, product, onto and const(1, node.dtype), node.label)
            return target
        x = self.argument(node.args[0], node.args[0])
        over = frozenset(self.layout(node.over))
        x = cast(x, self.widths.dtype(node))
        return self.declare(node, make(node.op, (x,), x.dtype, over)) if over else x

    def inner_reduction(self, node: Node, onto: Node | None = None) -> Node:
        """Reduce short axes whole: a feature within the tile if it fits, and the others by loops.

        A matrix product may be added `onto` a variable.
        """
        product = as_matrix_product(node)
        # What is known of a tile may leave a sum over heads small, though they are no feature.
        is_along_feature = is_row_reduction(node) and node.over <= self.feature_blocks.keys()
        feature = product.depth if product else next(iter(node.over)) if is_along_feature else None
        block, size = self.feature_blocks[feature] if feature else (0, 0)
        if node.over == {feature} and feature in self.blocks and block >= size:
            return self.block_reduction(node, onto)

        # Axes that are looped over here may be in use outside.
        fresh = rebind(node, node.over)
        self.count_users([fresh])
        renamed = dict(zip(ordered(node.over), ordered(fresh.over), strict=True))
        self.adopt_features(node, fresh)
        looped = [axis for axis in ordered(fresh.over) if axis is not renamed.get(feature) or block < size]  # type: ignore[arg-type]
        if feature:
            self.blocks[renamed[feature]], self.sizes[renamed[feature]] = block, size
        if not looped:
            return self.block_reduction(fresh, onto)
        start = const(0, node.dtype) if node.op == "sum" else lowest(node.dtype)
        total = onto or self.declare(node, start)
        with self.loops(tuple(looped)):
            if product := as_matrix_product(fresh):
                self.product(total, product, const(1, node.dtype), node.label)
            else:
                term = cast(self.block_reduction(fresh), total.dtype)
                self.emit(Let(total, total.apply("add" if node.op == "sum" else "maximum", term)))
        return cast(total, self.widths.dtype(node))

    def adopt_features(self, node: Node, fresh: Node) -> None:
        for old, new in zip(ordered(node.over), ordered(fresh.over), strict=True):
            if old in self.feature_blocks:
                self.feature_blocks[new] = self.feature_blocks[old]

    def product(self, target: Node, product: MatrixProduct, keep: Node | None, label: Label | None) -> None:
        is_turned = self.target.rows_last and not self.rows_last and product.width is self.sweep.columns
        if self.target.rows_last and not self.rows_last and product.width is self.sweep.rows:
            return self.product(
                target, product._replace(left=product.right, right=product.left, width=self.sweep.columns), keep, label
            )
        left = self.variable(product.left)
        key, axes = (product.right, "by depth"), (product.depth, product.width)
        # Vectors then run along the product's width.
        if (product.depth in self.like_rows or is_turned) and axes != self.layout(product.right.axes):
            with self.outermost_for(product.right):
                right = self.scopes[-1].known[key] = self.recall(key) or self.declare(
                    product.right, self.elementwise(product.right), axes
                )
        else:
            right = self.variable(product.right)
        self.emit(Product(target, left, right, product.depth, keep, label, product.limbs))


def _name(node: Node) -> str:
    if node.op in ("var", "load"):
        return node.attr.name
    return node.name_or("t")


def _accumulation(old: Node, step: Node) -> tuple[Node, Node, Node, MatrixProduct] | None:
    """(start, keep, sum, its product), if the step is start * keep + a matrix product.

    `start` is `old`, perhaps cleared where `keep` is 0.
    """
    product = as_matrix_product(step.args[1]) if step.op == "add" else None
    if product is None:
        return None
    kept, total = step.args
    if kept is old:
        return old, const(1, old.dtype), total, product
    if kept.op != "mul":
        return None
    start, keep = kept.args
    return (start, keep, total, product) if start in (old, cleared(old, keep)) else None
