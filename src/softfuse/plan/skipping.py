"""Sorts a sweep's tiles into dead, partial and full ones.

Every update from a dead tile is the identity. In a full tile the masks change nothing, so it runs without them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from softfuse.algebra.exponents import UNDERFLOW
from softfuse.algebra.factors import as_matrix_product
from softfuse.algebra.online import companion, derive_recurrence
from softfuse.ir.axes import Axis, Dim, long_axes
from softfuse.ir.nodes import ALONG_AN_AXIS, BOOL, FALSE, LIKELY, TRUE, Node, const, index, lowest, size_of
from softfuse.ir.program import reads_a_cotangent
from softfuse.ir.transform import replace, walk
from softfuse.plan.constants import Constants, all_of, has_finite_mask
from softfuse.plan.ranges import Guesses, Ranges, StripRanges, Summary, block_count
from softfuse.plan.splitting import share_of
from softfuse.plan.sweep import Sweep

DEAD, PARTIAL, FULL = range(3)


class Strips(NamedTuple):
    """`live` says which columns of a partial tile count for each strip of `height` rows."""

    axis: Axis
    height: int
    live: Node


@dataclass(frozen=True)
class Skipping:
    """`kind` sorts the tiles along `tiles`. `when_full` has what some nodes are in a full tile.

    With a finite mask a tile is dead only beside a real score. There are then two `passes`: the first leaves out
    the tiles that look dead, and the second runs those of them that the maxima found so far do not clear.
    """

    tiles: Axis
    passes: Axis | None
    kind: Node
    when_full: Mapping[Node, Node]
    summaries: tuple[Summary, ...]
    strips: Strips | None


def plan_skipping(
    sweep: Sweep, blocks: Mapping[Axis, int], strip: int | None = None, guesses: bool = False
) -> Skipping | None:
    if sweep.crossing or not sweep.has_tiles:
        return None
    tiles = block_count(sweep.columns, blocks[sweep.columns])
    ranges = Ranges(sweep, blocks, tiles)
    maxima = {x: state for x, state in sweep.recurrence.finish.items() if x.op in ("pivot", "max")}
    maxima = {x: state for x, state in maxima.items() if x.dtype.is_floating_point}
    ranges.floors = {x: const(1 if x.op == "max" else 0, x.dtype) for x in maxima}  # guesses; a maximum beats a 0
    constants = Constants(ranges)
    looks_dead = _dead(sweep, constants)
    when_full = dict(_settled(sweep, constants))
    if looks_dead is FALSE and not when_full and not sweep.split:
        return None
    whole = (index(tiles) + 1) * blocks[sweep.columns] <= size_of(sweep.columns)
    full = all_of([whole, *(constants.when(node, value.number) for node, value in when_full.items())])

    ranges.floors = {x: ranges.over_rows(state).low or state for x, state in maxima.items()}
    is_dead = _dead(sweep, Constants(ranges))
    if guesses and is_dead is not looks_dead:
        looks_dead = _dead(sweep, Constants(Guesses(ranges)))
    is_dead = FALSE if looks_dead is FALSE else is_dead  # a first pass that runs all leaves none to a second
    passes = None if is_dead is looks_dead else Axis(2, 2)
    skip = index(passes).apply("eq", 0).where(looks_dead, ~looks_dead | is_dead) if passes else is_dead
    if sweep.split:
        skip |= share_of(sweep, index(tiles), blocks[sweep.columns]).apply("ne", index(sweep.split))
    kind = skip.where(const(DEAD), full.where(const(FULL), const(PARTIAL)))
    strips = _strips(sweep, ranges, maxima, strip) if strip and when_full else None
    used = {node.attr for node in walk([kind, *([strips.live] if strips else [])]) if node.op == "load"}
    summaries = tuple(x for x in ranges.summaries.values() if x.buffer in used)
    return Skipping(tiles, passes, kind, when_full, summaries, strips)


def _strips(sweep: Sweep, coarse: Ranges, maxima: Mapping[Node, Node], height: int) -> Strips | None:
    count = coarse.blocks[sweep.rows] // height
    if count < 2 or sweep.has_numbered_blocks or any(sweep.rows not in x.axes for x in sweep.recurrence.init):
        return None
    axis = Axis(count, count)
    ranges = StripRanges(coarse, axis, height)
    ranges.floors = {x: ranges.over_rows(state).low or state for x, state in maxima.items()}
    live = ~_dead(sweep, Constants(ranges))
    return Strips(axis, height, live) if sweep.columns in live.axes else None


def surely_dead(updates: list[Node], pair: Dim, blocks: Mapping[Axis, int]) -> tuple[Axis, Node, tuple[Summary, ...]]:
    """When a tile changes none of these reductions, whatever the others hold. Also the tiles' axis and summaries."""
    rows, columns = pair
    tiles, nothing = block_count(columns, blocks[columns]), derive_recurrence(frozenset(), [], {})
    ranges = Ranges(Sweep((), rows, (columns,), Axis(1, 1), nothing, (), (), ()), blocks, tiles)
    maxima = (companion(x) or x for x in updates if x.op in ("pivot", "max", "argmax"))
    ranges.floors = {x: lowest(x.dtype) for x in maxima if x.dtype.is_floating_point}
    constants = Constants(ranges)
    dead = all_of(dict.fromkeys(_changes_nothing(update, constants) for update in updates))
    used = {node.attr for node in walk([dead]) if node.op == "load"}
    return tiles, dead, tuple(x for x in ranges.summaries.values() if x.buffer in used)


def _dead(sweep: Sweep, constants: Constants) -> Node:
    if sweep.written:
        return FALSE
    updates = [*sweep.recurrence.finish, *(output.value for output in sweep.shared)]
    return all_of(dict.fromkeys(_changes_nothing(update, constants) for update in updates))


def _changes_nothing(update: Node, constants: Constants) -> Node:
    x = update.args[0]
    if update.op in ("sum", "scatter"):
        product = as_matrix_product(update)
        return constants.when(product.left if product else x, 0)
    if update.op not in ("pivot", "max", "argmax"):
        return FALSE
    if not x.dtype.is_floating_point:
        return constants.when(x, False) if x.dtype == BOOL else FALSE
    found = constants.ranges.floors[companion(update) or update]
    dead = constants.when(x, -math.inf)
    if has_finite_mask(x):
        dead |= constants.below(x, found + UNDERFLOW[x.dtype])
    if update.op != "pivot":  # whose sums need more than a lower score
        for number, condition in constants.cases(x).items():
            if number > -math.inf:
                dead |= condition & (found > number)
    return dead


def _wraps_around(node: Node) -> bool:
    def is_banded(root: Node) -> bool:
        return any(product.across for x in walk([root]) if (product := as_matrix_product(x)))

    return node.op == "where" and all(map(is_banded, node.args[1:]))


def _read_in_other_heads(sweep: Sweep) -> set[Node]:
    """What a tile also evaluates at other positions of a batch axis, where it need not be full."""
    found: set[Node] = set()
    for node in set(sweep.nodes).difference(x.value for x in sweep.shared):
        along = {node.attr.axis} if node.op in ALONG_AN_AXIS else node.over
        if along and not long_axes(along):
            found.update(x for x in walk(node.args) if not x.axes.isdisjoint(along))
    return found


def _settled(sweep: Sweep, constants: Constants) -> Iterator[tuple[Node, Node]]:
    """Each mask, with the value under which it lets the scores through."""
    # What a shift wraps around is mostly masked, and has masks of its own that never hold together with the others.
    unwrapped = {node.args[0]: TRUE for node in sweep.nodes if _wraps_around(node)}
    wishes = {condition: {value} for condition, value in unwrapped.items()}
    for node in walk(replace(sweep.program.values, unwrapped), lambda x: x.inexact or bool(x.over) or not x.is_large):
        if not (node.inexact and node.is_large):
            continue
        if node.op == "where" and (node.args[1].axes == set()) != (node.args[2].axes == set()):
            wishes.setdefault(node.args[0], set()).add(TRUE if node.args[1].axes else FALSE)
        if node.op == "where" and node.args[0].attr == LIKELY:
            wishes.setdefault(node.args[0], set()).add(TRUE)
        for arg in node.args if node.op in ("add", "sub", "mul") else ():
            # A gradient that is 0 in empty rows is no mask, and would keep all other tiles from being full.
            if not arg.inexact and not reads_a_cotangent(arg):
                wishes.setdefault(arg, set()).add(const(node.op == "mul", arg.dtype))
    scalars, elsewhere = {*sweep.batch, *sweep.streamed, sweep.rows}, _read_in_other_heads(sweep)
    for mask, (value, *others) in wishes.items():
        # Padded keys are rows in the sweep of their gradient.
        varies = sweep.columns in mask.axes or (mask.dtype == BOOL and sweep.rows in mask.axes)
        applies = varies and not others and not mask.inexact and mask.axes <= scalars
        if applies and mask not in elsewhere and constants.when(mask, value.number) is not FALSE:
            yield mask, value
