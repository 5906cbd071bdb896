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
from softfuse.ir.axes import extent
from softfuse.ir.nodes import Node, const, position

# Each tap computes its scores again, which beats storing them only while the taps are few.
_MOST_TAPS = 32


@lowers("reduction", "convolution")
def convolution(call: Call, x: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
    """Channel by channel, as a sum of shifted copies."""
    stride, padding, dilation, transposed, _, groups = options
    taps, spatial = [extent(dim) for dim in weight.dims[2:]], range(2, len(x.dims))
    is_depthwise = not weight.dims[1] and all(call.shapes.equal(extent(y), groups) for y in (x.dims[1], weight.dims[0]))
    if not x.is_large or transposed or not is_depthwise or any(axis.long for axis in (*x.dims[0], *x.dims[1])):
        raise Unsupported("convolves other than channel by channel")
    if not all(isinstance(count, int) for count in taps) or math.prod(taps) > _MOST_TAPS:
        raise Unsupported(f"convolves with more than {_MOST_TAPS} taps")

    def each(values: Sequence[int]) -> list[int]:
        return list(values) * (len(spatial) // len(values))

    x = pad(call, x, [width for width in reversed(each(padding)) for _ in range(2)])
    sizes = [compat.expression(size) for size in call.result.shape]
    dims = (*x.dims[:2], *(call.shapes.dim(sizes[at], any(axis.long for axis in x.dims[at])) for at in spatial))

    def term(tap: tuple[int, ...]) -> Node:
        steps = zip(spatial, each(stride), tap, each(dilation), strict=True)
        shifted = call.shapes.at(x, {at: position(dims[at]) * step + offset * gap for at, step, offset, gap in steps})
        places = {0: position(dims[1]), **{at: const(offset) for at, offset in zip(spatial, tap, strict=True)}}
        return shifted * call.shapes.at(weight, places)

    total = functools.reduce(Node.__add__, map(term, itertools.product(*map(range, taps))))
    total = total + call.shapes.at(bias, {0: position(dims[1])}) if bias else total
    return call.shapes.current(Value(total, dims, x.dtype))
