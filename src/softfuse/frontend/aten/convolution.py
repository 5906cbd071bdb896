"""Small convolutions over a large value."""

from __future__ import annotations

import functools
import math
from typing import Any

from softfuse import compat
from softfuse.errors import Unsupported
from softfuse.frontend.aten.moves import is_long
from softfuse.frontend.aten.table import Call, lowers
from softfuse.frontend.aten.windows import spanned, steps_for_a_tap, taps_of, window_dims, windows_of
from softfuse.frontend.values import Value
from softfuse.ir.axes import extent, simplified
from softfuse.ir.nodes import Node, const, position, sum_over

_MOST_TAPS = 32  # with more, the scores are sooner stored than found again for each
_MOST_STEPS = 128  # of all taps. They multiply along a chain of convolutions, and these take half a minute to compile


@lowers("reduction", "convolution")
def convolution(call: Call, x: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
    """A sum of shifted copies, and over the channels of each group."""
    stride, padding, dilation, transposed, _, groups = options
    sizes = [extent(dim) for dim in weight.dims[2:]]
    if not x.is_large or transposed or is_long(x.dims[1]):
        raise Unsupported("takes a transposed convolution, or one whose channels are a long axis")
    if not all(isinstance(count, int) for count in sizes) or math.prod(sizes) > _MOST_TAPS:
        raise Unsupported(
            f"convolves with more than {_MOST_TAPS} taps", "Use a smaller window, or convolve the operands instead."
        )
    if math.prod(sizes) > 1 and math.prod(sizes) * steps_for_a_tap(x) > _MOST_STEPS:
        raise Unsupported("convolves in a way that would find each score too often", "Use fewer or smaller windows.")
    windows = windows_of(call, x, len(sizes), sizes, stride, padding, dilation)
    x = spanned(call, x, windows, 0)
    members, outputs = extent(weight.dims[1]), simplified(compat.expression(call.result.shape[1]) // groups)
    channels = call.shapes.regroup(x.dims[1], [groups, members])
    if channels is None:
        raise Unsupported("convolves groups of channels that are laid out unevenly")
    (group, mixed), new, x = channels, call.shapes.dim(outputs), call.shapes.current(x)
    lengths = window_dims(call, x, windows)

    def term(tap: tuple[int, ...], shifted: Node) -> Node:
        places = dict(enumerate([position(group + new), position(mixed), *map(const, tap)]))
        return sum_over(shifted * call.shapes.at(weight, places), mixed)

    total = functools.reduce(Node.__add__, (term(*tap) for tap in taps_of(call, x, windows, lengths)))
    total = total + call.shapes.at(bias, {0: position(group + new)}) if bias else total
    return call.shapes.current(Value(total, (x.dims[0], group + new, *lengths), x.dtype))
