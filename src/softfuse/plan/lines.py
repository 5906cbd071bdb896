"""Small steps as sweeps without tiles. PyTorch would go through memory once for each op."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import sympy

from softfuse.algebra.online import derive_recurrence
from softfuse.ir.axes import Axis, Dim, largest, long_axes, ordered
from softfuse.ir.nodes import Node, const
from softfuse.ir.ops import OPS
from softfuse.ir.program import Output, Program, reads_a_cotangent
from softfuse.ir.transform import substitute, walk
from softfuse.plan.sweep import Sweep, is_row_reduction

_FORMULAS = (*OPS, "const", "index", "size", "load", "cast", "narrow")


def as_line_sweeps(
    step: Program, wanted: Callable[[Output], bool], features: Collection[Axis] = (), parts: Collection[Axis] = ()
) -> list[Sweep | Program]:
    """For the `wanted` outputs that are made line by line. Each of `parts` has one position."""

    def only_part(node: Node) -> Node | None:
        is_total = node.op == "sum" and all(axis in parts for axis in node.over)
        return substitute(node.args[0], dict.fromkeys(node.over, const(0))) if is_total else None

    step = step.rewritten(only_part)
    by_grid: dict[frozenset[Axis], list[Output]] = defaultdict(list)
    rest: list[Output] = []
    for output in step.outputs:
        grid = frozenset(output.axes).difference(features)
        (by_grid[grid] if wanted(output) and _is_by_lines(output, features) else rest).append(output)
    sweeps = [_sweep(grid, outputs, features) for grid, outputs in by_grid.items()]
    return [*sweeps, *[Program(tuple(rest))] * bool(rest)]


def rounded_alike(steps: Sequence[Sweep | Program]) -> list[Sweep | Program]:
    """Gives kernels what follows from a function that a sweep evaluates too, such as the log of a column's sum.

    PyTorch's last bit would be saved, and the backward pass would find other scores with it.
    """
    sweeps = [step for step in steps if isinstance(step, Sweep)]
    functions = {x for sweep in sweeps for x in sweep.nodes if x.is_approximate}
    features = {axis for sweep in sweeps for axis in sweep.features}

    def is_shared(output: Output) -> bool:
        return features.isdisjoint(output.axes) and not functions.isdisjoint(walk([output.value]))

    return [x for step in steps for x in (as_line_sweeps(step, is_shared) if isinstance(step, Program) else [step])]


def with_line_sweeps(steps: Sequence[Sweep | Program], keeps_ties: bool) -> list[Sweep | Program]:
    """What may be compared stays in PyTorch: two kernels need not lay out a row alike, and so add it up alike."""
    sweeps = [step for step in steps if isinstance(step, Sweep) and not step.needs_pytorch]
    features = {x.feature for sweep in sweeps for x in sweep.products}.difference(*(x.batch for x in sweeps))
    parts = {sweep.part for sweep in sweeps}

    def is_wanted(output: Output) -> bool:
        return not features.issuperset(output.axes) and (not keeps_ties or reads_a_cotangent(output.value))

    divided = (as_line_sweeps(x, is_wanted, features, parts) if isinstance(x, Program) else [x] for x in steps)
    return list(itertools.chain(*divided))


def _is_by_lines(output: Output, features: Collection[Axis]) -> bool:
    nodes, rows = walk([output.value]), long_axes(output.axes)

    def fits(node: Node) -> bool:
        if node.op == "load" and _count(node.axes, features) and any(x.op == "load" for x in walk(node.args)):
            return False
        is_local = is_formula(node) or (is_row_reduction(node) and _count(node.over, features) == 1)
        return is_local and {*long_axes(node.axes)} <= {*rows} and _count(node.axes, features) < 2

    return len(rows) < 2 and _count(output.axes, features) < 2 and all(map(fits, nodes))


def is_formula(node: Node) -> bool:
    return node.op in _FORMULAS


def _count(axes: Collection[Axis], features: Collection[Axis]) -> int:
    return sum(axis in features for axis in axes)


def _sweep(grid: frozenset[Axis], outputs: list[Output], features: Collection[Axis]) -> Sweep:
    rows = largest(long_axes(grid) or ordered(grid) or [Axis(1, 1)])  # a table by offset has no long axis
    lanes = tuple(dict.fromkeys(axis for output in outputs for axis in output.axes if axis in features))
    return sweep_without_tiles(grid - {rows}, rows, outputs, lanes)


def sweep_without_tiles(
    batch: Iterable[Axis], rows: Axis, outputs: list[Output], lanes: Dim = (), pools: Mapping[Axis, Axis] | None = None
) -> Sweep:
    no_columns, nothing = (Axis(1, 1, long=True),), derive_recurrence(frozenset(), [], {})
    part = Axis(sympy.Dummy("parts", integer=True), 1)
    return Sweep(
        ordered(batch), rows, no_columns, part, nothing, tuple(outputs), (), (), lanes=lanes, pools=pools or {}
    )
