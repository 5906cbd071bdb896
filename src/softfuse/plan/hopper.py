"""Pipelines for Hopper: one warp loads tiles into a ring of shared memory, and others multiply them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from softfuse.algebra.factors import MatrixProduct, as_matrix_product
from softfuse.algebra.moments import SHIFTS
from softfuse.ir.affine import affine
from softfuse.ir.axes import Axis
from softfuse.ir.nodes import BOOL, DOUBLE, HALVES, Node, const
from softfuse.ir.transform import replace, substitute, walk
from softfuse.plan.biases import Biases, by_tma, is_bias, is_by_offset, is_dense, is_narrow
from softfuse.plan.gpu_tiles import MOST_INSTRUCTIONS, WIDEST_ACCUMULATORS, instructions_for_a_score, padded
from softfuse.plan.skipping import Skipping, plan_skipping
from softfuse.plan.summed_scores import terms_in_place
from softfuse.plan.sweep import Sweep

ROWS = 128  # two warpgroups, each with the 64 rows of a matrix instruction
LONGEST_TILE = 128
SKELETONS = OVERLAPPED, IN_TURN, ATOMIC = ("overlapped", "in turn", "atomic")

SHARED_BYTES = 227 * 1024 - 1024  # the rest is Triton's, for arguments, padding and reductions
FEATURE_MULTIPLE = 8  # of a matrix that TMA can load without a copy
_MOST_STAGES = 4
_SLICE = 16  # columns, of which a thread has 4
# Of a consumer and of the producer. Two consumers and one producer may have 504.
_USUAL, _FOR_PRODUCER, _FOR_CONSUMERS = (232, 40), (224, 56), (240, 24)
_TIGHT = 200  # from here on, the producer gets no more than usual
_BOOKKEEPING = 24  # registers for addresses, counters and row statistics


class Unfit(Exception):
    """A sweep has no pipeline. The message completes a sentence that starts with "it"."""


class Pipeline(NamedTuple):
    """The skeletons differ in when the products that take the scores run:

    overlapped  one tile late, while the next tile's elementwise work is done
    in turn     at once, while the other warpgroup does its elementwise work
    atomic      at once, and one of them sums over the rows of both warpgroups and is added to memory

    The `biases` come through the ring with the matrices. Consumers load any others themselves, during the
    products unless they are `deferred` to where they are used.
    With several `slices`, they finish the elementwise work on a few columns at a time, which takes fewer registers.
    If it `is_frugal`, ptxas is told to spare registers. If it `is_persistent`, each block takes one task after another.
    """

    blocks: dict[Axis, int]
    skeleton: str
    stages: int
    registers: tuple[int, int]
    first_rows_first: bool
    biases: Biases
    reason: str
    deferred: tuple[Node, ...] = ()
    slices: int = 1
    is_frugal: bool = False
    is_persistent: bool = True

    @property
    def groups(self) -> int:
        """How many consumers there are, each with rows of its own."""
        return 1 if self.skeleton == ATOMIC else 2

    @property
    def releases_late(self) -> bool:
        """Whether a slot is given back in the middle of the next tile, where the warpgroups must meet anyway.

        One of them can then start that tile's products during the other's atomics. It takes a stage to spare.
        """
        return self.skeleton == ATOMIC and self.stages > 2

    @property
    def releases_keys(self) -> bool:
        """Whether the matrices that give the scores are given back ahead of their slot.

        With two stages, a whole slot would have less than one tile's time to load.
        """
        return self.skeleton == OVERLAPPED and self.stages == 2

    @property
    def warps(self) -> int:
        return 8 // self.groups


def has_pipeline(sweep: Sweep) -> bool:
    with contextlib.suppress(Unfit):
        return bool(pipelines(sweep, {axis: axis.hint for axis in sweep.features}))
    return False


def pipelines(sweep: Sweep, sizes: Mapping[Axis, int], biases: Biases | None = None) -> list[Pipeline]:
    """Best first: the longest tile that fits the registers, overlapped if it can be, with as many stages as fit.

    `biases` are those whose strides suit TMA, by default all.
    """
    if cause := next(_obstacles(sweep, sizes), None):
        raise Unfit(cause)
    widths = {axis: padded(size) for axis, size in sizes.items()}
    biases = by_tma(sweep.nodes) if biases is None else biases
    if not (found := [*_fitting(sweep, widths, biases)] or [*_fitting(sweep, widths, ())]):
        raise Unfit("needs more registers or shared memory than a multiprocessor has")
    # Each slice adds to a table by itself, and those atomics cost more than a shorter tile.
    adds_to_a_table = any(output.value.op == "scatter" for output in sweep.shared)
    return sorted(found, key=lambda pipeline: adds_to_a_table and pipeline.slices > 1)


def _fitting(sweep: Sweep, widths: Mapping[Axis, int], biases: Biases) -> Iterator[Pipeline]:
    skipping = plan_skipping(sweep, {sweep.rows: ROWS, sweep.columns: ROWS})
    from_the_top, in_ring = _first_rows_are_longest(sweep, skipping), dict(biases)
    others = [x for x in sweep.nodes if is_bias(x) and x not in in_ring and not _is_table_of_flags(x)]
    dense = tuple(filter(is_dense, others))
    masks = _masks(sweep, skipping, dense) if dense and skipping else ()
    can_slice = not any(x.op in SHIFTS for x in sweep.recurrence.finish)  # which would move within a product
    for columns, skeleton, is_sliced in itertools.product((LONGEST_TILE, 64, 32), _skeletons(sweep), (False, True)):
        fixed, stage = _bytes(sweep, widths, columns)
        stage += sum(ROWS * columns * x.attr.dtype.itemsize for x in in_ring)
        stages = min(_MOST_STAGES, (SHARED_BYTES - fixed) // stage)
        shortest = 64 if skeleton == ATOMIC else 32
        # So much elementwise work hides the cost of a shorter tile.
        is_too_long = columns > shortest and columns // 2 * instructions_for_a_score(sweep) > MOST_INSTRUCTIONS
        is_in_range = shortest <= columns <= max(shortest, sweep.longest_tile)
        if stages < 2 or not is_in_range or is_too_long or (is_sliced and not can_slice):
            continue
        slices, needed = columns // _SLICE if is_sliced else 1, _registers(sweep, widths, columns, skeleton)
        # An atomic pipeline has no smaller tile, and saves more than a few spills for a table cost.
        loaded = {x: columns // (4 if is_by_offset(x) else 2) for x in (dense if skeleton == ATOMIC else others)}
        would_cost_overlap = skeleton == OVERLAPPED and needed + sum(loaded.values()) > _FOR_CONSUMERS[0]
        deferred = dense if is_sliced else masks if would_cost_overlap else ()
        needed += sum(count // (2 * slices) if x in deferred else count for x, count in loaded.items())
        reason = f"{skeleton}: tiles of {ROWS} x {columns} need about {needed} registers and {stage // 1024} KiB each"
        reason += f", with {_SLICE} columns worked on at a time" * is_sliced
        blocks = {sweep.rows: ROWS, sweep.columns: columns, **widths}
        for is_frugal, share in itertools.product((False, True), _shares(needed, skips=skipping is not None)):
            yield Pipeline(blocks, skeleton, stages, share, from_the_top, biases, reason, deferred, slices, is_frugal)


def _masks(sweep: Sweep, skipping: Skipping, dense: Iterable[Node]) -> tuple[Node, ...]:
    """Those that a full tile does without, and that are narrow enough to load while a product is under way."""
    in_full = set(walk(replace(sweep.program.values, skipping.when_full)))
    return tuple(x for x in dense if is_narrow(x) and x not in in_full)


def _shares(needed: int, skips: bool) -> list[tuple[int, int]]:
    """In the order to try them, since each costs a compilation. A producer that skips tiles spills with the fewest."""
    tight = (_USUAL, _FOR_CONSUMERS) if skips else (_FOR_CONSUMERS, _USUAL)
    shares = (_USUAL, _FOR_PRODUCER, _FOR_CONSUMERS) if needed < _TIGHT else tight
    return [share for share in shares if needed <= share[0]]


def _is_table_of_flags(bias: Node) -> bool:
    """Mostly a mask of blocks, of which a thread reads few entries."""
    return bias.dtype == BOOL and not all(map(affine, bias.args))


def _operands(product: MatrixProduct) -> list[Node]:
    return [side for side in (product.left, product.right) if not side.is_large]


def _obstacles(sweep: Sweep, sizes: Mapping[Axis, int]) -> Iterator[str]:
    operands = [side for product in sweep.products for side in _operands(product)]
    if not sweep.has_tiles:
        yield "has no tiles"
    if sweep.has_few_rows:
        yield "has too few rows to keep the tensor cores busy"
    if all(product.depth.long for product in sweep.products):
        yield "has no matrix product that gives scores"
    if sweep.has_numbered_blocks or any(node.op in ("scan", "take") for node in sweep.nodes):
        yield "moves scores along a tile"
    if any(as_matrix_product(output.value) and not output.places for output in sweep.shared):
        yield "adds a product to a buffer that has no room for whole tiles"
    if not all(x.op == "load" and all(map(affine, x.args)) for x in operands):
        yield "multiplies rows that it looks up"
    if {x.attr.dtype for x in operands} not in ({dtype} for dtype in HALVES):
        yield "multiplies matrices that are not all bfloat16 or all float16"
    if any(node.dtype == DOUBLE and node.is_large for node in sweep.nodes):
        yield "works on scores in float64"
    if any(size > WIDEST_ACCUMULATORS for size in sizes.values()):
        yield f"has a head size that is over {WIDEST_ACCUMULATORS}"
    if sweep.rows.hint <= ROWS and any(size % FEATURE_MULTIPLE for size in sizes.values()):
        yield f"has too few rows to pay for a copy of matrices whose head size is no multiple of {FEATURE_MULTIPLE}"
    if sweep.loops_within_tiles:
        yield "loops over another axis within each tile, as a sum of the scores over heads or the batch does"


def _skeletons(sweep: Sweep) -> tuple[str, ...]:
    if any(product.depth is sweep.rows for product in sweep.products):
        return (ATOMIC,)
    late = {product.right for product in sweep.products if product.depth.long}
    early = {side for product in sweep.products if not product.depth.long for side in _operands(product)}
    return (OVERLAPPED, IN_TURN) if late and late.isdisjoint(early) else (IN_TURN,)


def _weights(products: Iterable[MatrixProduct]) -> int:
    """How many tiles of halves they multiply."""
    return sum(limbs for _, limbs in {(x.left, x.limbs) for x in products})


def _registers(sweep: Sweep, widths: Mapping[Axis, int], columns: int, skeleton: str) -> int:
    """A thread holds 1/128 of each tile of its warpgroup."""
    accumulators = sum(widths[x.width] // 2 for x in sweep.products if x.depth is sweep.columns)
    tiles = sum(not x.depth.long for x in sweep.products) - sum(bool(terms_in_place(x)) for x in sweep.nodes)
    scores = tiles * columns // 2
    weights = _weights(x for x in sweep.products if x.depth.long) * columns // 4
    added = sum(columns * widths[x.width] // 256 for x in sweep.products if x.depth is sweep.rows)
    in_flight = scores + weights if skeleton == OVERLAPPED else max(scores, weights + added)
    return accumulators + in_flight + _BOOKKEEPING


def _bytes(sweep: Sweep, widths: Mapping[Axis, int], columns: int) -> tuple[int, int]:
    """The shared memory for the whole sweep, and for each stage."""
    operands = {side: widths[product.feature] for product in sweep.products for side in _operands(product)}
    fixed = sum(ROWS * width for x, width in operands.items() if sweep.rows in x.axes)
    fixed += ROWS * columns * _weights(x for x in sweep.products if x.depth is sweep.rows)
    if any(x.op == "sum" and x.over == {sweep.rows} and not as_matrix_product(x) for x in sweep.nodes):
        fixed += ROWS * columns  # half as many lines, of twice the bytes
    stage = sum(columns * width for x, width in operands.items() if sweep.rows not in x.axes)
    vectors = (x for x in sweep.nodes if x.op == "load" and sweep.columns in x.axes and not x.is_large)
    return 2 * fixed, 2 * stage + columns * sum(max(4, x.dtype.itemsize) for x in vectors if x not in operands)


def _first_rows_are_longest(sweep: Sweep, skipping: Skipping | None) -> bool:
    """Whether a mask hides the corner of last rows and first columns, and not the opposite one."""

    def is_hidden(row: int, column: int) -> bool:
        corner = {sweep.rows: const(row), sweep.columns: const(column)}
        masks = skipping.when_full.items() if skipping else ()
        return any(substitute(mask, corner).number not in (None, visible.number) for mask, visible in masks)

    return is_hidden(sweep.rows.hint - 1, 0) and not is_hidden(0, sweep.columns.hint - 1)
