"""Joins the factors into which a view has cut a long axis, as when scores are viewed as a grid.

A tile would otherwise hold only one line of the grid.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias, TypeVar

from softfuse.frontend.values import Shapes, digits
from softfuse.ir.affine import affine
from softfuse.ir.axes import Axis, Dim, extent, hinted_extent, long_axes, same_size
from softfuse.ir.nodes import ALONG_AN_AXIS, INT, Buffer, Node, const, index, labelled, load
from softfuse.ir.program import Program
from softfuse.ir.transform import reduced_along, walk

Item = TypeVar("Item")
Strides: TypeAlias = Mapping[Buffer, Sequence[int]]  # as they were at capture

_ROWS = 128  # of the largest tiles; a line that fills one stays as it is
_FEWEST = 64  # a shorter axis fills no tile anyway, and may be that of decoding
_SMALL_COPY = 4  # times smaller than the scores


class Flattened(NamedTuple):
    """A buffer that is another with the dimensions from `first` to `last` as one."""

    of: Buffer
    first: int
    last: int


def with_whole_axes(program: Program, shapes: Shapes, strides: Strides) -> tuple[Program, dict[Buffer, Flattened]]:
    sources: dict[Buffer, Flattened] = {}
    for parts in _short_lines(shapes):
        if _may_join(program, parts) and (joined := _joined(program, parts, strides)):
            program, sources = joined[0], sources | joined[1]
            strides = {
                **strides,
                **{x: (*strides[y.of][: y.first], *strides[y.of][y.last :]) for x, y in joined[1].items()},
            }
    return program, sources


def _short_lines(shapes: Shapes) -> Iterator[Dim]:
    for axis in (x for x in shapes.splits if x.long):
        parts = shapes.factors((axis,))
        for run in (parts[first:] for first in range(len(parts) - 1)):
            if any(x.long and x.hint < _ROWS for x in run) and hinted_extent(run) > _FEWEST:
                yield run


def _may_join(program: Program, parts: Dim) -> bool:
    """Whether they are used, and reduced and stored only together."""
    own, nodes = frozenset(parts), walk(program.values)

    def parts_them(node: Node) -> bool:
        if node.op in ALONG_AN_AXIS:
            return node.attr.axis in own
        is_whole = own <= node.over and node.op in ("sum", "max", "argmax", "pivot")
        return not (is_whole or own.isdisjoint(node.over))

    dims = (dim for output in program.outputs for dim in output.dims if not own.isdisjoint(dim))
    is_used = any(own <= x.axes for x in nodes)
    return is_used and not any(map(parts_them, nodes)) and all(_start(dim, parts) is not None for dim in dims)


def _joined(program: Program, parts: Dim, strides: Strides) -> tuple[Program, dict[Buffer, Flattened]] | None:
    """Unless something would then have to be looked up, or found again, for each score."""
    whole, nodes = Axis(extent(parts), hinted_extent(parts), long=True), walk(program.values)
    places, flat = digits(index(whole), parts), _flattened(nodes, parts, strides)
    new: dict[Node, Node] = {}
    for node in nodes:
        args = [new[x] for x in node.args]
        if node.op == "load" and node.attr in flat:
            buffer, source = flat[node.attr]
            args[source.first : source.last + 1] = [index(whole)]
            new[node] = labelled(load(buffer, args), node.label)
        elif node.op == "index" and node.attr in places:
            new[node] = places[node.attr]
        else:
            by_parts = {axis: (whole,) for axis in parts if axis in node.over}
            new[node] = _along(node, parts, whole) or reduced_along(node, args, by_parts)
        is_looked_up = node.op == "load" and all(map(affine, node.args)) and not all(map(affine, new[node].args))
        is_repeated = not node.is_elementwise and whole in new[node].axes and not node.axes.issuperset(parts)
        if ((is_looked_up or is_repeated) and new[node].is_large) or len(long_axes(new[node].axes)) > 2:
            return None

    def joined(dim: Dim) -> Dim:
        first = _start(dim, parts)
        return dim if first is None else (*dim[:first], whole, *dim[first + len(parts) :])

    outputs = (replace(x, dims=tuple(map(joined, x.dims)), value=new[x.value]) for x in program.outputs)
    return Program(tuple(outputs)), dict(flat.values())


def _flattened(nodes: list[Node], parts: Dim, strides: Strides) -> dict[Buffer, tuple[Buffer, Flattened]]:
    """For each buffer that has a dimension for each part, and is read in no other way. Only a small one is copied."""
    loads: dict[Buffer, list[Node]] = defaultdict(list)
    for node in (x for x in nodes if x.op == "load"):
        loads[node.attr].append(node)
    scores, found = max(hinted_extent(x.axes) for x in nodes if x.op != "mul"), {}
    for buffer, reads in loads.items():
        first, *others = {_start(x.args, [*map(index, parts)]) for x in reads}
        if first is None or others:
            continue
        end, shape, steps = first + len(parts), buffer.shape, strides[buffer]
        is_view = all(steps[at] == steps[at + 1] * axis.hint for at, axis in enumerate(parts[1:], first))
        is_small = 0 not in steps and hinted_extent(reads[0].axes) * _SMALL_COPY <= scores
        if (is_view or is_small) and all(map(same_size, shape[first:end], (axis.size for axis in parts))):
            joined = replace(buffer, shape=(*shape[:first], extent(parts), *shape[end:]), order=None)
            found[buffer] = joined, Flattened(buffer, first, end - 1)
    return found


def _along(node: Node, parts: Dim, whole: Axis) -> Node | None:
    """A subscript that steps evenly through the parts, in terms of the whole."""
    form = affine(node) if node.dtype == INT and node.axes.issuperset(parts) else None
    if form is None:
        return None
    step = form.steps[parts[-1]]
    if not all(same_size(form.steps[axis], step * extent(parts[at + 1 :])) for at, axis in enumerate(parts)):
        return None
    steps = {**{axis: n for axis, n in form.steps.items() if axis not in parts}, whole: step}
    return sum((index(axis) * const(n) for axis, n in steps.items()), const(form.offset))


def _start(items: Sequence[Item], run: Sequence[Item]) -> int | None:
    return next((at for at in range(len(items)) if [*items[at : at + len(run)]] == [*run]), None)
