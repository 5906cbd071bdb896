"""Summaries as sweeps without tiles. PyTorch would take a few launches for each, and read a matrix once for each."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from softfuse.ir.axes import Axis, long_axes
from softfuse.ir.nodes import Node, reduce
from softfuse.ir.program import Output
from softfuse.ir.transform import walk
from softfuse.plan.lines import is_formula, sweep_without_tiles
from softfuse.plan.ranges import Summary, block_count, least
from softfuse.plan.sweep import Sweep, is_row_reduction


def can_pool(summary: Summary) -> bool:
    def is_local(node: Node) -> bool:
        return is_formula(node) or (is_row_reduction(node) and bool(long_axes(node.axes)))

    return bool(long_axes(summary.value.axes)) and all(map(is_local, walk([summary.value])))


def pooling_sweeps(summaries: Iterable[Summary], blocks: Mapping[Axis, int]) -> list[Sweep]:
    """One for each grid. A vector joins a larger grid, whose blocks then store the same number several times."""
    grids: dict[frozenset[Axis], list[Summary]] = {}
    for summary in sorted(summaries, key=lambda x: -len(x.axes)):
        own = frozenset(summary.axes)
        is_vector = not summary.norm_along and not any(x.over or x.is_large for x in walk([summary.value]))
        larger = (grid for grid in grids if is_vector and own <= grid and not long_axes(grid - own))
        grids.setdefault(next(larger, own), []).append(summary)
    sweeps = []
    for grid, own_summaries in grids.items():
        numbers = {axis: block_count(axis, blocks[axis]) for axis in long_axes(grid)}
        outputs = [_output(summary, numbers) for summary in own_summaries]
        sweeps.append(sweep_without_tiles(grid.difference(numbers), next(iter(numbers)), outputs, pools=numbers))
    return sweeps


def _output(summary: Summary, numbers: Mapping[Axis, Axis]) -> Output:
    value = summary.value
    if summary.norm_along:
        value = reduce("sum", value * value, [summary.norm_along]).apply("sqrt")
    for axis in reversed([*numbers]):
        value = reduce("max", value, [axis]) if summary.greatest else least(value, axis)
    return Output(summary.buffer, tuple((numbers.get(axis, axis),) for axis in summary.axes), value)
