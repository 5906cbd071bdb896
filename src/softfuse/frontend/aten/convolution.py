"""Small convolutions over a large value."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from softfuse import compat
from softfuse.errors import Unsupported
from softfuse.frontend.aten.moves import pad
from softfuse.frontend.aten.table import Call, lowers
from softfuse.frontend.values import Value
from softfuse.ir.axes import extent, simplified
from softfuse.ir.nodes import Node, const, position, sum_over

# Each tap computes its scores again, which beats storing them only while the taps are few.
_MOST_TAPS = 32


@lowers("reduction", "convolution")
def convolution(call: Call, x: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
    """A sum of shifted copies, and over the channels of each group."""
    stride, padding, dilation, transposed, _, groups = options
    taps, spatial = [extent(dim) for dim in weight.dims[2:]], range(2, len(x.dims))
    if not x.is_large or transposed or any(axis.long for axis in x.dims[1]):
        raise Unsupported("takes a transposed convolution, or one whose channels are a long axis")
    if not all(isinstance(count, int) for count in taps) or math.prod(taps) > _MOST_TAPS:
        raise Unsupported(
            f"convolves with more than {_MOST_TAPS} taps", "Use a smaller window, or convolve the operands instead."
        )

    def each(values: Sequence[int]) -> list[int]:
        return list(values) * (len(spatial) // len(values))

    x = pad(call, x, [width for width in reversed(each(padding)) for _ in range(2)])
    sizes = [compat.expression(size) for size in call.result.shape]
    members, outputs = extent(weight.dims[1]), simplified(sizes[1] // groups)
    channels = call.shapes.regroup(x.dims[1], [groups, members])
    if channels is None:
        raise Unsupported("convolves groups of channels that are laid out unevenly")
    (group, mixed), new, x = channels, call.shapes.dim(outputs), call.shapes.current(x)
    lengths = (call.shapes.dim(sizes[at], any(axis.long for axis in x.dims[at])) for at in spatial)
    dims = (x.dims[0], group + new, *lengths)

    def term(tap: tuple[int, ...]) -> Node:
        steps = zip(spatial, each(stride), tap, each(dilation), strict=True)
        shifted = call.shapes.at(x, {at: position(dims[at]) * step + offset * gap for at, step, offset, gap in steps})
        places = dict(enumerate([position(dims[1]), position(mixed), *map(const, tap)]))
        return shifted * call.shapes.at(weight, places)

    terms = (sum_over(term(tap), mixed) for tap in itertools.product(*map(range, taps)))
    total = functools.reduce(Node.__add__, terms)
    total = total + call.shapes.at(bias, {0: position(dims[1])}) if bias else total
    return call.shapes.current(Value(total, dims, x.dtype))
