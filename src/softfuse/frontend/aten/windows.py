"""Windows that slide over a large value, as in a convolution or a pooling."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from softfuse import compat
from softfuse.frontend.aten.moves import is_long, replaced
from softfuse.frontend.aten.table import Call
from softfuse.frontend.values import Value
from softfuse.ir.axes import Dim, Size, extent
from softfuse.ir.nodes import Node, clamped, const, position
from softfuse.ir.transform import walk


class Windows(NamedTuple):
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


def windows_of(call: Call, x: Value, rank: int, *options: Any) -> list[Windows]:
    """Along the last dimensions. The options are the fields from `size` on, each for all dimensions or as a list."""
    result = call.result[0] if isinstance(call.result, tuple | list) else call.result
    columns = ([*x] * (rank // len(x)) if isinstance(x, Sequence) else [x] * rank for x in options)
    lengths, counts = map(extent, x.dims[-rank:]), map(compat.expression, result.shape[-rank:])
    return [Windows(*row) for row in zip(lengths, counts, *columns, strict=True)]


def steps_for_a_tap(x: Value) -> int:
    """Each tap finds its scores again, with every product and short sum that is in them."""
    return max(1, sum(bool(node.is_large and node.over) for node in walk([x.expr], lambda node: node.is_large)))


def spanned(call: Call, x: Value, windows: list[Windows], fill: float) -> Value:
    """Unlike `pad`, it needs no guard on whether the last window ends inside, and so no graph for each case."""
    for dim, own in enumerate(windows, len(x.dims) - len(windows)):
        if own.padding != 0 or not call.shapes.equal(own.span, own.length):
            new = call.shapes.dim(own.span, is_long(x.dims[dim]))
            place = position(new) - const(own.padding)
            is_inside = (place >= 0) & (place < const(own.length))
            expr = is_inside.where(call.shapes.at(x, {dim: clamped(place, own.length)}), fill)
            x = Value(expr, replaced(x, dim, new), x.dtype)
    return x


def window_dims(call: Call, x: Value, windows: list[Windows]) -> list[Dim]:
    return [call.shapes.dim(w.count, is_long(dim)) for dim, w in zip(x.dims[-len(windows) :], windows, strict=True)]


def taps_of(call: Call, x: Value, windows: list[Windows], dims: list[Dim]) -> Iterator[tuple[tuple[int, ...], Node]]:
    """Each place in a window, and the element there of what `spanned` gave."""
    for tap in itertools.product(*(range(w.size) for w in windows)):
        steps = zip(dims, windows, tap, strict=True)
        place = (position(dim) * const(w.stride) + const(at * w.dilation) for dim, w, at in steps)
        yield tap, call.shapes.at(x, dict(enumerate(place, len(x.dims) - len(windows))))
