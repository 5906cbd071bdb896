"""Tails of the normal distribution, where `1 - erf(x)` would lose every bit."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch

from softfuse.frontend.aten.pointwise import magnitude
from softfuse.frontend.aten.rows import any_pointwise
from softfuse.frontend.aten.table import Call, as_dtype, lowers, rounded
from softfuse.frontend.values import Value
from softfuse.ir.nodes import Node, const

# log(erfcx(z) / t) in powers of 2t - 1, the highest first, for t = 2 / (2 + z). It is fitted by least squares at
# Chebyshev points, and is within 2e-8 for every z >= 0.
_FIT = (
    *(-8.72838101e-05, 8.00073816e-06, 0.000573766372, -0.000227910966, -0.00228876524, 0.00179406625),
    *(0.00880882537, -0.00988001932, -0.0468936406, 0.0473438876, 0.672643155, -0.671794092),
)
_VANISHED = 30  # erfc is 0 from here on. With an infinity, its gradient would be NaN


def _scaled_tail(z: Node) -> tuple[Node, Node]:
    """erfc(z) * exp(z^2) = factor * exp(exponent), for z >= 0."""
    t = 2 / (z + 2)
    return t, functools.reduce(lambda total, c: total * (t * 2 - 1) + c, _FIT[1:], const(_FIT[0], z.dtype))


def _tail(z: Node) -> Node:
    z = (z > _VANISHED).where(_VANISHED, z)
    factor, exponent = _scaled_tail(z)
    return factor * (exponent - z * z).apply("exp")


def _erfc(x: Node) -> Node:
    tail = _tail(magnitude(x))
    return (x < 0).where(2 - tail, tail)


def _log_ndtr(x: Node) -> Node:
    z = magnitude(x) * math.sqrt(0.5)
    below = (x < 0).where(z, 0)
    factor, exponent = _scaled_tail(below)
    return (x < 0).where((factor * 0.5).apply("log") + exponent - below * below, (_tail(z) * -0.5).apply("log1p"))


def _in_single_precision(name: str, formula: Callable[[Node], Node]) -> None:
    @lowers("pointwise", name)
    def lower(call: Call, x: Value) -> Value:
        if call.dtype == torch.float64:
            return any_pointwise(call, x)
        return Value(rounded(formula(as_dtype(x, call.dtype).expr), call.dtype), x.dims, call.dtype)


_in_single_precision("erfc", _erfc)
_in_single_precision("special_log_ndtr", _log_ndtr)
