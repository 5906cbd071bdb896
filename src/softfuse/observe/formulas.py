"""A value together with the tensors that it reads: enough to compute any part of it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from softfuse import compat
from softfuse.errors import Unsupported, report_fallback
from softfuse.frontend.aten.moves import is_long, pick, replaced
from softfuse.frontend.aten.products import lengthened
from softfuse.frontend.lowered import Lowered
from softfuse.frontend.values import ONE_ROW, Shapes, Value, without_flat
from softfuse.ir import transform
from softfuse.ir.affine import affine
from softfuse.ir.axes import Axis, Dim, Symbols, extent, hinted_extent, is_symbolic
from softfuse.ir.interpret import operands_of, run_program
from softfuse.ir.nodes import Buffer, Node, const, index, load, make, position
from softfuse.ir.ops import OPS
from softfuse.ir.program import Program, output_of
from softfuse.observe.runs import Run
from softfuse.runtime.launch import Setting
from softfuse.runtime.region import Region

# Up to this many elements in any one value, PyTorch is done before a kernel would be built.
SMALL = 2**22
_SHORTEST_LONG, _MOST_PICKED = 32, 16


@dataclass(frozen=True)
class Formula:
    value: Value
    sources: Mapping[Buffer, Callable[[], Tensor]]
    device: torch.device

    @property
    def shape(self) -> torch.Size:
        return torch.Size(extent(dim) for dim in self.value.dims)

    def function(self) -> Callable[[Symbols], Tensor]:
        value = self.value
        program = Program((output_of(value.expr, "value", value.dims, value.dtype),))
        setting = Setting(self.device, "inspect", lambda cause: report_fallback(f"softfuse {cause}.", False))
        region = Region(program, setting) if _widest(value.expr) > SMALL else None

        def run(symbols: Symbols) -> Tensor:
            tensors = [self.sources[buffer]().detach().to(self.device).resolve_neg() for buffer in program.inputs]
            with torch.no_grad(), compat.no_autocast():
                if region:
                    return region(tensors, symbols)[0]
                return run_program(program, dict(zip(program.inputs, tensors, strict=True)), symbols, self.device)[0]

        return run

    def computed(self) -> Tensor:
        if 0 in self.shape:
            return torch.empty(self.shape, dtype=self.value.dtype, device=self.device)
        return self.function()({})

    @property
    def is_small(self) -> bool:
        return not self.value.is_large or _widest(self.value.expr) <= SMALL

    def has_maximum_along(self, dim: int) -> bool:
        """A part must then round its scores as that did, or a huge one would overflow beside its own maximum."""
        maxima = (x for x in transform.walk([self.value.expr]) if x.op in ("pivot", "max") and x.inexact)
        return any(x.over.intersection(self.value.dims[dim]) for x in maxima)

    def at(self, dim: int, place: Node, axes: Sequence[Axis]) -> Formula:
        """With one dimension read at `place`, which varies along these new axes."""
        dims = replaced(self.value, dim, tuple(axes))
        compares = _compares_along(self.value.expr, self.value.dims[dim])
        if hinted_extent(axes) <= _MOST_PICKED and (compares or self.has_maximum_along(dim)):
            short = {axis: axis.fresh(long=False) for axis in axes}
            expr = pick(self.value.expr, self.value.dims[dim], transform.rename(place, short))
            dims = tuple(tuple(short.get(axis, axis) for axis in own) for own in dims)
        elif compares:
            raise Unsupported("compares scores with others of their row")
        else:
            expr = without_flat(Shapes({}, None).at(self.value, {dim: place}))
        return replace(self, value=Value(expr, dims, self.value.dtype))

    def part(self, dim: int, places: range | Tensor) -> Formula:
        """Raises `Unsupported` if all of the dimension is needed, as it is along a sort."""
        if isinstance(places, range) and places == range(self.shape[dim]):
            return self
        if len(places) == 1:
            return self.at(dim, const(int(places[0])), ())
        axis = Axis(len(places), len(places), is_long(self.value.dims[dim]))
        if isinstance(places, range):
            return self.at(dim, index(axis) * places.step + places.start, [axis])
        buffer = Buffer("places", (len(places),), places.dtype)
        listed = replace(self, sources={**self.sources, buffer: lambda: places})
        return listed.at(dim, load(buffer, [index(axis)]), [axis])


def _compares_along(root: Node, dim: Dim) -> bool:
    """A score that is computed again on its own may round differently, and then no longer equal its row's maximum."""
    nodes = transform.walk([root])
    tests = [x for x in nodes if x.op in OPS and OPS[x.op].predicate and all(arg.inexact for arg in x.args)]
    gaps = {x for x in nodes if x.op == "max" and x.inexact and x.over.intersection(dim)}
    for node in nodes:  # `s - top == 0` compares them too
        if not (gaps.isdisjoint(node.args) or node.over or node.is_approximate):
            gaps.add(node)
    tests += (x for x in gaps if x.is_stepwise)
    return any(x.over.intersection(dim) for x in nodes) and any(x.axes.intersection(dim) for x in tests)


def _widest(root: Node) -> int:
    formed, widest = {root}, 0
    for node in reversed(transform.walk([root])):
        if node in formed:
            formed.update(operands_of(node))
            widest = max(widest, hinted_extent(node.axes))
    return widest


def summed(terms: Sequence[Formula]) -> Formula:
    exprs, dims = (shapes := Shapes({}, None)).broadcast([term.value for term in terms])
    total = shapes.current(Value(functools.reduce(lambda a, b: a + b, exprs), dims, terms[0].value.dtype))
    return Formula(total, {x: source for term in terms for x, source in term.sources.items()}, terms[0].device)


def of_tensor(source: Callable[[], Tensor], like: Tensor) -> Formula:
    buffer, dims = Buffer("x", tuple(like.shape), like.dtype), tuple(map(Shapes({}, None).dim, like.shape))
    return Formula(Value(load(buffer, map(position, dims)), dims, like.dtype), {buffer: source}, like.device)


def of_run(run: Run, lowered: Lowered, value: Value, device: torch.device, given: Mapping[Buffer, Tensor]) -> Formula:
    """Its buffers are new ones, since several runs may share a graph."""
    try:
        value = lowered.shapes.unsheared(value)
    except Unsupported:
        value = lowered.shapes.current(value)
    nodes: dict[Any, fx.Node] = {x: node for table in (lowered.buffers, lowered.scalars) for node, x in table.items()}
    expr, sources, renamed = transform.substitute(without_flat(value.expr), {ONE_ROW: const(0)}), {}, {}
    for buffer in Program((output_of(expr, "value"),)).inputs:
        new = renamed[buffer] = replace(buffer)
        sources[new] = functools.partial(given.__getitem__, buffer)
        if buffer not in given:
            sources[new] = functools.partial(run.value, nodes[buffer])  # type: ignore[arg-type]

    def bound(node: Node) -> Node | None:
        if node.op == "const" and is_symbolic(node.attr):
            return const(node.attr.subs({x: run.value(nodes[x]) for x in node.attr.free_symbols}), node.dtype)
        return make("load", node.args, node.dtype, renamed[node.attr]) if node.attr in renamed else None

    value = replace(value, expr=transform.rewrite([expr], bound)[0])
    return Formula(_with_long_axes(value), sources, device)


def _with_long_axes(value: Value) -> Value:
    """A mask gets its long axes only when it meets the scores."""
    nodes = transform.walk([value.expr])
    is_plain = all(node.is_elementwise and not any(axis.long for axis in node.axes) for node in nodes)
    longest = sorted(value.axes, key=lambda axis: axis.hint)[-2:]
    is_stored = value.expr.op == "load" and all(map(affine, value.expr.args))
    if is_plain and not is_stored and len(longest) == 2 and longest[0].hint >= _SHORTEST_LONG:
        for axis in longest if not any(axis.long for axis in value.axes) else ():
            value = lengthened(value, (axis,))
    return value
