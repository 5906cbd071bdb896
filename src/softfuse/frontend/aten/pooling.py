"""Pooling of a large value: over blocks of any size, or over small windows that may overlap."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from softfuse import compat
from softfuse.errors import Unsupported
from softfuse.frontend.aten.moves import is_long, replaced
from softfuse.frontend.aten.table import Call, lowers, rounded
from softfuse.frontend.values import Value
from softfuse.ir.axes import Dim, Size, extent, flatten
from softfuse.ir.nodes import Node, cast, clamped, const, position, reduce, sum_over
from softfuse.ir.transform import walk

# Each tap finds its scores again, with every product and short sum that is in them. So does a block that is this small.
_MOST_REPEATS = 9


class _Windows(NamedTuple):
    """Along one dimension of a `length`: `count` of them, each with `size` elements."""

    length: Size
    count: Size
    size: Size
    stride: Size
    padding: Size = 0
    dilation: Size = 1

    @property
    def are_blocks(self) -> bool:
        return (self.stride, self.dilation) == (self.size, 1)

    @property
    def span(self) -> Size:
        """From the start of the first to the end of the last."""
        return (self.count - 1) * self.stride + (self.size - 1) * self.dilation + 1

    def elements(self, place: Node, with_padding: bool) -> Node:
        start, margin = place * const(self.stride) - const(self.padding), self.padding if with_padding else 0
        stop = (start + const(self.size)).apply("minimum", const(self.length + margin))
        return stop - start.apply("maximum", const(-margin))


def _windows(call: Call, x: Value, rank: int, size: Any, stride: Any = (), *others: Any) -> list[_Windows]:
    if not x.is_large or not x.dtype.is_floating_point:
        raise Unsupported("pools integers, or a value that is not large")
    result = call.result[0] if isinstance(call.result, tuple | list) else call.result
    options = ([x] * rank if not isinstance(x, Sequence) else x for x in (size, stride or size, *others))
    columns = ([*x] * (rank // len(x)) for x in options)
    lengths, counts = map(extent, x.dims[-rank:]), map(compat.expression, result.shape[-rank:])
    return [_Windows(*row) for row in zip(lengths, counts, *columns, strict=True)]


def _spanned(call: Call, x: Value, dim: int, windows: _Windows, fill: float) -> Value:
    """Unlike `pad`, it needs no guard on whether the last window ends inside, and so no graph for each case."""
    if windows.padding == 0 and call.shapes.equal(windows.span, windows.length):
        return x
    new = call.shapes.dim(windows.span, is_long(x.dims[dim]))
    place = position(new) - const(windows.padding)
    is_inside = (place >= 0) & (place < const(windows.length))
    expr = is_inside.where(call.shapes.at(x, {dim: clamped(place, windows.length)}), fill)
    return Value(expr, replaced(x, dim, new), x.dtype)


def _taps(call: Call, x: Value, windows: list[_Windows], fill: float) -> tuple[list[Node], Dim, tuple[Dim, ...]]:
    """A window's elements, in order: several expressions, or one along some axes. Also the result's dimensions."""
    batch, taps = len(x.dims) - len(windows), math.prod(w.size for w in windows)
    steps = max(1, sum(bool(node.is_large and node.over) for node in walk([x.expr], lambda node: node.is_large)))
    is_cheap = isinstance(taps, int) and taps * steps <= _MOST_REPEATS
    for dim, own in enumerate(windows, batch):
        x = _spanned(call, x, dim, own, fill)
    if all(w.are_blocks for w in windows) and (is_cheap or (steps <= 2 and call.shapes.hint(taps) > _MOST_REPEATS)):
        parts = [call.shapes.regroup(dim, [w.count, w.size]) for dim, w in zip(x.dims[batch:], windows, strict=True)]
        if len(found := [part for part in parts if part]) == len(parts):
            x = call.shapes.current(x)
            return [x.expr], flatten(part[1] for part in found), (*x.dims[:batch], *(part[0] for part in found))
    if not is_cheap:
        raise Unsupported(
            "pools in a way that would find each score too often",
            "Pool plain scores once, over windows that are small or do not overlap.",
        )
    x = call.shapes.current(x)
    dims = [call.shapes.dim(w.count, is_long(dim)) for dim, w in zip(x.dims[batch:], windows, strict=True)]
    places = (
        [position(dim) * const(w.stride) + const(tap * w.dilation) for tap in range(w.size)]
        for dim, w in zip(dims, windows, strict=True)
    )
    shifted = [call.shapes.at(x, dict(enumerate(place, batch))) for place in itertools.product(*places)]
    return shifted, (), (*x.dims[:batch], *dims)


def _maximum(rank: int, call: Call, x: Value, size: Any, stride: Any = (), padding: Any = 0, *others: Any) -> Value:
    """The first of equal values gets the gradient."""
    taps, over, dims = _taps(call, x, _windows(call, x, rank, size, stride, padding, *others[:1]), -math.inf)
    top = functools.reduce(lambda a, b: ((b > a) | b.apply("ne", b)).where(b, a), taps)
    return Value(reduce("max", top, over, position(over)) if over else top, dims, x.dtype)


def _mean(
    rank: int,
    call: Call,
    x: Value,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    with_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    windows = _windows(call, x, rank, size, stride, padding)
    taps, over, dims = _taps(call, x, windows, 0)
    total = sum_over(functools.reduce(Node.__add__, taps), over)
    counts = (w.elements(position(dim), with_padding) for dim, w in zip(dims[-rank:], windows, strict=True))
    count = functools.reduce(Node.__mul__, counts) if divisor is None else const(divisor)
    return Value(rounded(total / cast(count, total.dtype), x.dtype), dims, x.dtype)


def _with_indices(rank: int, *args: Any) -> tuple[Value, None]:
    return _maximum(rank, *args), None


for _rank in (1, 2, 3):
    lowers("reduction", f"max_pool{_rank}d")(functools.partial(_maximum, _rank))
    lowers("reduction", f"max_pool{_rank}d_with_indices")(functools.partial(_with_indices, _rank))
    lowers("reduction", f"avg_pool{_rank}d")(functools.partial(_mean, _rank))
