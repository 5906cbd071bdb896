"""Elementwise ATen ops: elementary functions and activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from softfuse.errors import Unsupported
from softfuse.frontend.aten.pointwise import by_op, operands, pointwise
from softfuse.frontend.aten.table import Call, lowers, rounded
from softfuse.frontend.values import Value
from softfuse.ir.nodes import ROUGH, Node, const, logaddexp, with_precision


def _power(x: Node, y: Node) -> Node:
    n = y.number
    if n is not None and 0 < abs(n) <= 8 and n == int(n):
        product = functools.reduce(Node.__mul__, [x] * int(abs(n)))
        return product if n > 0 else 1 / product
    if not x.dtype.is_floating_point:
        if (base := x.number) and base > 1 and base.bit_count() == 1:  # a negative power is 0, as is such a shift
            count = y if base == 2 else y.apply("maximum", -1).apply("minimum", 64) * (base.bit_length() - 1)
            return const(1, x.dtype).apply("shift_left", count)
        raise Unsupported("raises an integer to a varying power")
    return x.apply("sqrt") if n == 0.5 else 1 / x.apply("sqrt") if n == -0.5 else x.apply("pow", y)


def _hardtanh(x: Node, low: Any = -1, high: Any = 1) -> Node:
    return (x <= low).where(low, (x >= high).where(high, x))


def _gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return x * 0.5 * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).apply("tanh") + 1)
    return x * 0.5 * ((x * math.sqrt(0.5)).apply("erf") + 1)


def _softplus(x: Node, beta: Any = 1, threshold: Any = 20) -> Node:
    return (x * beta > threshold).where(x, -(-(x * beta)).apply("logsigmoid") / beta)


def _elu(x: Node, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Node:
    return (x > 0).where(x, (x.apply("at_most", 0) * input_scale).apply("expm1") * alpha) * scale


def _times_logarithm(op: str, pole: int) -> Callable[[Node, Node], Node]:
    def formula(x: Node, y: Node) -> Node:
        is_idle = x.apply("eq", 0) & ((y <= pole) | y.apply("eq", math.inf))
        return x * is_idle.where(pole + 1, y).apply(op)

    return formula


def _logit(x: Node, margin: Node | None = None) -> Node:
    x = x if margin is None else (x < margin).where(margin, (x > 1 - margin).where(1 - margin, x))
    return (x / (1 - x)).apply("log")


def _sinc(x: Node) -> Node:
    angle = x.apply("eq", 0).where(1, x * math.pi)
    return x.apply("eq", 0).where(1, angle.apply("sin") / angle)


def _hypot(a: Node, b: Node) -> Node:
    """Scaled where a square would leave the range: by a power of two, so that (5, 12) still gives 13."""
    size, limit = a.apply("abs") + b.apply("abs"), 2.0 ** (round(math.log2(torch.finfo(a.dtype).max)) * 3 // 8)
    scale = (size > limit).where(const(limit**-1.5, a.dtype), (size < 1 / limit).where(const(limit**1.5, a.dtype), 1))
    return ((a * scale) * (a * scale) + (b * scale) * (b * scale)).apply("sqrt") / scale


for _name in (
    *("sqrt", "exp", "exp2", "expm1", "log", "log2", "log1p", "sigmoid", "erf", "sin", "cos"),
    *("atan", "atan2", "asin", "acos", "asinh", "acosh", "atanh"),
):
    pointwise(_name, by_op(_name))
_FORMULAS: dict[str, Callable[..., Node]] = {
    "pow": _power,
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "log10": lambda x: x.apply("log") * (1 / math.log(10)),
    "tan": lambda x: x.apply("sin") / x.apply("cos"),
    "sinh": lambda x: (x.apply("expm1") - (-x).apply("expm1")) * 0.5,
    "cosh": lambda x: (x.apply("exp") + (-x).apply("exp")) * 0.5,
    "relu": lambda x: (x <= 0).where(0, x),
    "leaky_relu _prelu_kernel": lambda x, slope=0.01: (x > 0).where(x, x * slope),
    "threshold": lambda x, limit, fill: (x <= limit).where(fill, x),
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
    "silu": lambda x: x * x.apply("sigmoid"),
    "mish": lambda x: x * _softplus(x).apply("tanh"),
    "gelu": _gelu,
    "softplus": _softplus,
    "elu": _elu,
    "celu": lambda x, alpha=1.0: _elu(x, alpha, 1, 1 / alpha),
    "logaddexp": logaddexp,
    "logaddexp2": lambda a, b: logaddexp(a * math.log(2), b * math.log(2)) / math.log(2),
    "xlogy": _times_logarithm("log", 0),
    "special_xlog1py": _times_logarithm("log1p", -1),
    "special_entr": lambda x: (x < 0).where(-math.inf, -x * (x <= 0).where(1, x).apply("log")),
    "logit": _logit,
    "sinc": _sinc,
    "hypot": _hypot,
}
for _name, _formula in _FORMULAS.items():
    pointwise(_name, _formula)


@lowers("pointwise", "tanh")
def _tanh(call: Call, x: Value) -> Value:
    (node,), dims = operands(call, (x,), call.dtype)
    result = rounded(node.apply("tanh"), call.dtype)
    is_rough = call.dtype == torch.bfloat16 and result.inexact
    return Value(with_precision(result, ROUGH) if is_rough else result, dims, call.dtype)


@lowers("pointwise", "log_sigmoid_forward")
def log_sigmoid(call: Call, x: Value) -> tuple[Value, None]:
    return Value(rounded(x.expr.apply("logsigmoid"), x.dtype), x.dims, x.dtype), None
