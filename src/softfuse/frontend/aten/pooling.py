"""Pooling of a large value: over blocks of any size, or over small windows that may overlap."""

from __future__ import annotations

import functools
import math
from typing import Any

from softfuse.errors import Unsupported
from softfuse.frontend.aten.table import Call, lowers, rounded
from softfuse.frontend.aten.windows import Windows, spanned, steps_for_a_tap, taps_of, window_dims, windows_of
from softfuse.frontend.values import Value
from softfuse.ir.axes import Dim, flatten
from softfuse.ir.nodes import Node, cast, const, position, reduce, sum_over

# Steps for all taps. A block that is this small finds its scores again too.
_MOST_REPEATS = 9


def _windows(call: Call, x: Value, rank: int, size: Any, stride: Any = (), *others: Any) -> list[Windows]:
    if not x.is_large or not x.dtype.is_floating_point:
        raise Unsupported("pools integers, or a value that is not large")
    return windows_of(call, x, rank, size, stride or size, *others)


def _taps(call: Call, x: Value, windows: list[Windows], fill: float) -> tuple[list[Node], Dim, tuple[Dim, ...]]:
    """A window's elements, in order: several expressions, or one along some axes. Also the result's dimensions."""
    batch, taps = len(x.dims) - len(windows), math.prod(w.size for w in windows)
    steps = steps_for_a_tap(x)
    is_cheap = isinstance(taps, int) and taps * steps <= _MOST_REPEATS
    x = spanned(call, x, windows, fill)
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
    dims = window_dims(call, x, windows)
    return [shifted for _, shifted in taps_of(call, x, windows, dims)], (), (*x.dims[:batch], *dims)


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
