"""Small steps as sweeps without tiles. PyTorch would go through memory once for each op."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import sympy

from softfuse.algebra.online import derive_recurrence
from softfuse.ir.affine import Affine, affine
from softfuse.ir.axes import Axis, Dim, largest, long_axes, ordered
from softfuse.ir.nodes import Node, clamped, const, index, sum_over
from softfuse.ir.ops import OPS
from softfuse.ir.program import Output, Program, output_of, reads_a_cotangent
from softfuse.ir.transform import replace, substitute, walk
from softfuse.plan.sweep import Sweep, is_row_reduction

_FORMULAS = (*OPS, "const", "index", "size", "load", "cast", "narrow")


def as_line_sweeps(
    step: Program, wanted: Callable[[Output], bool], features: Collection[Axis] = ()
) -> list[Sweep | Program]:
    """For the `wanted` outputs that are made line by line."""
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
    small = walk(value for step in steps if isinstance(step, Program) for value in step.values)
    features |= {x.attr.targets[0] for x in small if _unslices(x) and x.over <= features}

    def is_wanted(output: Output) -> bool:
        return not features.issuperset(output.axes) and (not keeps_ties or reads_a_cotangent(output.value))

    def divided(step: Program) -> Iterator[Sweep | Program]:
        step = step.rewritten(functools.partial(_only_part, parts), functools.partial(_as_lookup, features))
        for stage in [step] if keeps_ties else _stages(step, features):
            yield from as_line_sweeps(stage, is_wanted, features)

    return [x for step in steps for x in (divided(step) if isinstance(step, Program) else [step])]


def _only_part(parts: Collection[Axis], node: Node) -> Node | None:
    """On a GPU, each of these axes has one position."""
    is_total = node.op == "sum" and all(axis in parts for axis in node.over)
    return substitute(node.args[0], dict.fromkeys(node.over, const(0))) if is_total else None


def _unslices(node: Node) -> Affine | None:
    """Where it puts its terms, if this is the gradient of a slice."""
    form = affine(node.args[1]) if node.op == "scatter" and len(node.args) == 2 else None
    if form is None or len(node.over) != 1 or form.steps.keys() != node.over:
        return None
    return form if all(isinstance(step, int) and step > 0 for step in form.steps.values()) else None


def _as_lookup(features: Collection[Axis], node: Node) -> Node | None:
    """Each element of a matrix has one source in the slice, or none."""
    if not (form := _unslices(node)) or _count(node.axes, features) != 1 or not all(map(is_formula, walk(node.args))):
        return None
    ((axis, step),), (target,) = form.steps.items(), node.attr.targets
    place = index(target) - const(form.offset)
    source = clamped(place.apply("floordiv", step), axis.size)
    return (source * step).apply("eq", place).where(substitute(node.args[0], {axis: source}), 0)


def _stages(step: Program, features: Collection[Axis]) -> Iterator[Program]:
    """Parts work on lines from the reductions that only PyTorch can take, as in the gradient of a head's gain."""

    def has_lines(node: Node) -> bool:
        return _count(node.axes, features) == 1 == len(long_axes(node.axes))

    def lines_first(node: Node) -> Node | None:
        inner = node.over.intersection(features)
        is_mixed = node.op == "sum" and inner and inner < node.over and has_lines(node.args[0])
        return sum_over(sum_over(node.args[0], inner), node.over - inner) if is_mixed else None

    step = step.rewritten(lines_first)
    while True:
        reductions = [x for x in walk(step.values) if x.over and not x.is_large]
        by_lines = [x for x in reductions if _is_line_reduction(x, features) and has_lines(x.args[0])]
        others = [x for x in reductions if not _is_line_reduction(x, features) and not has_lines(x)]
        on_lines = [x for x in walk(step.values) if has_lines(x) and is_formula(x)]
        cuts = {*by_lines}.intersection(walk(others)) | {*others}.intersection(walk(on_lines))
        first = [x for x in reductions if x in cuts and cuts.isdisjoint(walk(x.args))]
        if not first:
            break
        outputs = {x: output_of(x, x.name_or(x.op)) for x in first}
        yield Program(tuple(outputs.values()))
        step = step.with_values(replace(step.values, {x: output.read() for x, output in outputs.items()}))
    yield step


def _is_line_reduction(node: Node, features: Collection[Axis]) -> bool:
    return is_row_reduction(node) and _count(node.over, features) == 1


def _is_by_lines(output: Output, features: Collection[Axis]) -> bool:
    nodes, rows = walk([output.value]), long_axes(output.axes)

    def fits(node: Node) -> bool:
        if node.op == "load" and _count(node.axes, features) and any(x.op == "load" for x in walk(node.args)):
            return False
        is_local = is_formula(node) or _is_line_reduction(node, features)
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
