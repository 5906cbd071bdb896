"""Turns a program into steps: sweeps for what is large, and small programs between them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TypeAlias

import sympy
import torch

from softfuse.algebra.factors import as_matrix_product, stored_dtypes
from softfuse.algebra.online import Recurrence, as_moment, derive_recurrence
from softfuse.ir.affine import affine
from softfuse.ir.axes import Axis, hinted_extent, long_axes, ordered
from softfuse.ir.nodes import FLOAT, HALVES, Buffer, Node, index, load
from softfuse.ir.program import Output, Program, output_of, reads_a_cotangent
from softfuse.ir.transform import dependents, frontier, replace, walk
from softfuse.plan.batches import RowBatches
from softfuse.plan.grouping import Group, needs_sweep, next_group, split_reduction
from softfuse.plan.hopper import FEATURE_MULTIPLE, has_pipeline
from softfuse.plan.lines import rounded_alike, with_line_sweeps
from softfuse.plan.mixing import with_stored_mixings
from softfuse.plan.offsets import WIDEST_BAND, Diagonals, any_by_offset
from softfuse.plan.partials import crossing_states, partial_sums
from softfuse.plan.rankings import taken_at_ranks
from softfuse.plan.scans import scan_by_blocks
from softfuse.plan.strands import with_joined_products
from softfuse.plan.summed_scores import add_in_place, sum_over_batch_last
from softfuse.plan.sweep import Sweep, are_few, is_row_lookup, is_row_reduction, whole_axes
from softfuse.plan.tables import copies_of, in_copies
from softfuse.plan.target import Target
from softfuse.plan.unrolling import mixed_axes, nest_sum, unroll, write_out_short_reduction
from softfuse.plan.upcasts import scores_of_halves, weights_in_limbs
from softfuse.plan.wide import in_row_batches

Step: TypeAlias = Sweep | Program | RowBatches


def schedule(program: Program, target: Target) -> list[Step]:
    if steps := in_row_batches(program, target) or with_stored_mixings(program, target):
        return [*steps]
    program = program.rewritten(functools.partial(scores_of_halves, target))  # not earlier: a GEMM would round them
    joined = with_joined_products(program.rewritten(sum_over_batch_last) if target.shares_products else program, target)
    joined = joined.rewritten(functools.partial(weights_in_limbs, target))
    joined = joined.rewritten(add_in_place) if target.multiplies_halves and not target.keeps_ties else joined
    mixed = mixed_axes(joined, target)
    joined = joined.rewritten(nest_sum) if target.keeps_ties else joined
    unrolled = unroll(joined, mixed).rewritten(write_out_short_reduction)
    planned = _Scheduler(unrolled.rewritten(scan_by_blocks), target).finish()
    if unrolled != joined and any(_length(x) > target.longest_sweep for x in planned if isinstance(x, Sweep)):
        planned = _Scheduler(joined.rewritten(scan_by_blocks), target).finish()
    if target.shares_products and not all(map(_shares_well, planned)):
        return schedule(program, dataclasses.replace(target, shares_products=False))
    planned = rounded_alike(planned) if target.keeps_ties else planned
    return [*(with_line_sweeps(planned, target.keeps_ties) if target.is_hopper else planned)]


def _length(sweep: Sweep) -> int:
    return len(sweep.products) * sum(node.is_large for node in sweep.nodes)


def _shares_well(step: Step) -> bool:
    """Without a pipeline, atomics cost more than another sweep."""
    if not isinstance(step, Sweep) or step.needs_pytorch or not any(x.depth is step.rows for x in step.products):
        return True
    return has_pipeline(step)


class _Scheduler:
    def __init__(self, program: Program, target: Target) -> None:
        self.target = target
        self.pending = list(program.outputs)
        self.steps: list[Sweep | Program] = []
        self.banded: set[Buffer | Axis] = set()
        self.copies: set[Axis] = set()

    def finish(self) -> list[Sweep | Program]:
        self.use_tables(any_by_offset([output.value for output in self.pending]))
        while group := next_group(self.pending, self.target):
            # Each preparation changes the nodes, so the group is then chosen again.
            if wider := [node for node in group.owned if node.over != group.streamed]:
                self.substitute({node: split_reduction(node, group.streamed) for node in wider})
            elif ranked := taken_at_ranks([output.value for output in self.pending], group):
                self.substitute(ranked)
            elif self.store_taken(group) or self.use_bands(group) or self.use_diagonals(group):
                continue
            elif copied := self.tables_in_copies(group):
                self.substitute(copied)
            elif operands := self.operands(group) or self.operands_of_epilogue(group):
                self.store_operands(operands)
            else:
                self.steps.append(self.sweep(group))
        return self.steps + ([Program(tuple(self.pending))] if self.pending else [])

    def substitute(self, table: Mapping[Node, Node]) -> None:
        values = replace((output.value for output in self.pending), table)
        self.pending = list(Program(tuple(self.pending)).with_values(values).outputs)

    def store_taken(self, group: Group) -> bool:
        """A kernel takes from a computed value by loading from a buffer that holds it."""
        table = {}
        for node in frontier(group.members, lambda node: node.op == "take" and node not in group.owned):
            (source, at), (axis,) = node.args, node.over
            others = sorted(ordered(source.axes - {axis}), key=lambda other: other.long)
            output = output_of(source, "taken", ((other,) for other in (axis, *others)))
            self.steps.append(Program((output,)))
            table[node] = load(output.buffer, (at, *map(index, others)))
        self.substitute(table)
        return bool(table)

    def use_bands(self, group: Group) -> bool:
        """A banded product reads or fills a buffer with a row for each diagonal, and a margin at both ends."""
        diagonals = Diagonals(group.rows, group.columns, WIDEST_BAND)
        for node in walk(group.members):
            product = as_matrix_product(node)
            if product is None or product.across is None:
                continue
            if node.op == "scatter" and self.banded.isdisjoint(node.attr.targets):
                self.banded.add(diagonals.axis)
                self.substitute({node: diagonals.sum_first(node) or node})
                return True
            if node.op == "sum" and product.right.attr not in self.banded:
                dtype = self.operand_dtype(product.right, product.feature)
                output, view = diagonals.table(product.right, product.feature, dtype=dtype)
                self.banded.add(output.buffer)
                self.steps.append(Program((output,)))
                self.substitute({product.right: view})
                return True
        return False

    def use_diagonals(self, group: Group) -> bool:
        diagonals = Diagonals(group.rows, group.columns)
        scatters = (node for node in group.shared if node.op == "scatter")
        table = {node: staged for node in scatters if (staged := diagonals.sum_first(node))}
        self.substitute(table)
        return bool(table) or self.use_tables(diagonals.tabulate(group.members))

    def tables_in_copies(self, group: Group) -> dict[Node, Node]:
        if self.target.keeps_partials or whole_axes(group.members):  # which need no atomics
            return {}
        found = {x: axis for x in group.shared if self.copies.isdisjoint(x.axes) and (axis := copies_of(x, group.rows))}
        self.copies.update(found.values())
        return {node: in_copies(node, group.rows, axis) for node, axis in found.items()}

    def use_tables(self, tables: Mapping[Node, tuple[Output, Node]]) -> bool:
        if tables:
            self.steps.append(Program(tuple(output for output, _ in tables.values())))
            self.substitute({node: reader for node, (_, reader) in tables.items()})
        return bool(tables)

    def operands(self, group: Group) -> dict[Node, torch.dtype]:
        """The small values that the kernel must find in memory, with the dtype to store them in."""
        members = set(group.members)
        found: dict[Node, torch.dtype] = {}

        def enter(node: Node) -> bool:
            if product := as_matrix_product(node):
                sides = [side for side in (product.left, product.right) if not side.is_large and not _is_view(side)]
                if are_few(group.rows):  # a copy would cost more than the one use of it
                    sides = [side for side in sides if not (group.columns in side.axes and is_row_lookup(side))]
                found.update({side: self.operand_dtype(side, product.feature) for side in sides})
            elif (
                not node.is_elementwise
                and not node.is_large
                and node not in members
                and (self.may_be_compared(node) or not _fits_prologue(node, group, self.target))
            ):
                found[node] = node.dtype
            elif node.args and node.op != "load" and group.rows not in node.axes and self.computed_earlier(node):
                found[node] = node.dtype  # or else every tile would compute it again
            elif self.target.is_hopper and node.op == "div" and long_axes(node.axes) == (group.columns,):
                found[node] = node.dtype  # an exact division takes more registers than a producer has
            return node not in found

        walk(group.members, enter)
        return found

    def operands_of_epilogue(self, group: Group) -> dict[Node, torch.dtype]:
        """Small reductions that meet a product's result. Found later, they would cost another pass over it."""
        roots = [output.value for output in self.pending]
        results = dependents(roots, lambda x: x in group.owned and as_matrix_product(x) is not None)
        waiting = dependents(roots, needs_sweep)
        met = (x for node in walk(roots) if node in results and node.is_elementwise for x in node.args)
        beside = frontier((x for x in met if x not in waiting), lambda x: not x.is_elementwise)
        return {x: x.dtype for x in beside if not long_axes(x.axes)}

    def may_be_compared(self, node: Node) -> bool:
        """Such a value comes from PyTorch for rows too, as it does for columns."""
        return self.target.keeps_ties and not reads_a_cotangent(node)

    def operand_dtype(self, side: Node, feature: Axis) -> torch.dtype:
        """Rows that are only looked up keep their dtype, or a CPU would multiply them in another way than the rest."""
        stored = stored_dtypes(side, feature)
        is_half = side.dtype == FLOAT and len(stored) == 1 and stored <= {*HALVES}
        return stored.pop() if is_half and (self.target.multiplies_halves or side.op == "load") else side.dtype

    def store_operands(self, operands: Mapping[Node, torch.dtype]) -> None:
        outputs = {}
        for node, dtype in operands.items():
            # Features go last, where a kernel reads them fastest.
            axes = sorted(ordered(node.axes), key=lambda axis: 2 if axis in _features(self.pending) else axis.long)
            outputs[node] = output_of(node, node.name_or("operand"), ((axis,) for axis in axes), dtype)
        if rest := tuple(output for output in outputs.values() if not self.add_to_earlier_sweep(output)):
            self.steps.append(Program(rest))
        self.substitute({node: output.read() for node, output in outputs.items()})

    def computed_earlier(self, node: Node) -> Sweep | None:
        """A sweep that computes this value of its rows anyway, and so can store it for almost nothing."""
        if self.may_be_compared(node):  # in chunks, PyTorch would store its own rounding of what a kernel used
            return None
        sweeps = (step for step in self.steps if isinstance(step, Sweep) and node.dtype.is_floating_point)
        return next((x for x in sweeps if node.axes == {*x.batch, x.rows} and node in x.nodes), None)

    def add_to_earlier_sweep(self, output: Output) -> bool:
        if sweep := self.computed_earlier(output.value):
            self.steps[self.steps.index(sweep)] = dataclasses.replace(sweep, owned=(*sweep.owned, output))
        return sweep is not None

    def sweep(self, group: Group) -> Sweep:
        assert whole_axes(group.members) <= {group.columns}, "a chunk has only some of the rows"
        batch = ordered(group.space - group.streamed - {group.rows})
        streamed = (*ordered(group.streamed - {group.columns}), group.columns)
        recurrence = _recurrence(group.streamed, [] if whole_axes(group.members) else group.owned)
        part = Axis(sympy.Dummy("parts", integer=True), 1)
        down = _recurrence(frozenset({group.rows}), group.crossing) if group.crossing else None
        crossing, merged = crossing_states(down, part) if down else ((), {})
        for_pipeline = self.target.shares_products and not whole_axes(group.members)
        shared, totals = partial_sums(group.shared, [output.value for output in self.pending], part, for_pipeline)
        self.pending = [output for output in self.pending if output not in group.written]
        owned, stored = self.epilogue(group, frozenset({*batch, group.rows}))
        self.substitute(stored | totals | merged)
        return Sweep(
            batch, group.rows, streamed, part, recurrence, owned, tuple(group.written), shared, crossing, down,
            keeps_ties=self.target.keeps_ties, plain_weights=self.target.plain_weights,
        )  # fmt: skip

    def epilogue(self, group: Group, grid: frozenset[Axis]) -> tuple[tuple[Output, ...], dict[Node, Node]]:
        """Take what follows the reductions as far as a block can, and store that instead of them."""
        roots = [output.value for output in self.pending]
        shapes = [grid, *(node.axes for node in group.owned)]
        after = dependents(roots, set(group.owned).__contains__)
        local = set(group.owned)
        for node in walk(roots):
            if node.is_elementwise and local.issuperset(node.args) and any(node.axes <= shape for shape in shapes):
                local.add(node)
        here = after & local

        done = [output for output in self.pending if output.value in here and output.value.axes == {*output.axes}]
        self.pending = [output for output in self.pending if output not in done]
        used = walk((output.value for output in self.pending), _outside(here))
        stored = {node: output_of(node, node.name_or(node.op)) for node in used if node in here}
        return (*done, *stored.values()), {node: output.read() for node, output in stored.items()}


def _recurrence(over: frozenset[Axis], reductions: list[Node]) -> Recurrence:
    waiting = (node for node in reductions if any(map(needs_sweep, walk(node.args))))
    return derive_recurrence(over, reductions, {node: moment for node in waiting if (moment := as_moment(node))})


def _outside(nodes: set[Node]) -> Callable[[Node], bool]:
    return lambda node: node not in nodes


def _features(outputs: list[Output]) -> set[Axis]:
    return {product.feature for node in walk(o.value for o in outputs) if (product := as_matrix_product(node))}


def _is_view(node: Node) -> bool:
    return node.op == "load" and all(map(affine, node.args))


def _fits_prologue(node: Node, group: Group, target: Target) -> bool:
    """Whether a block can reduce this once, before its loop."""
    if target.is_hopper and hinted_extent(node.over) % FEATURE_MULTIPLE:  # a pipeline would need a copy
        return False
    grid = group.space - group.streamed
    flat = all(x.is_elementwise for x in walk(node.args))
    return is_row_reduction(node) and group.rows in node.axes and node.axes <= grid and flat
