"""Elementwise ATen ops: arithmetic, comparisons and selections."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from softfuse.errors import Unsupported
from softfuse.frontend.aten.table import Call, as_dtype, converted, lowers, rounded
from softfuse.frontend.values import Value
from softfuse.ir.affine import affine
from softfuse.ir.axes import Dim, is_symbolic, long_axes
from softfuse.ir.nodes import (
    BOOL,
    HALVES,
    INT,
    MASKING,
    Node,
    cast,
    compute_dtype,
    const,
    has_sign_bit,
    narrow,
    position,
    with_precision,
)
from softfuse.ir.transform import walk


def operands(call: Call, args: tuple, dtype: torch.dtype, exact_scalars: bool = False) -> tuple[list[Any], tuple]:
    """Tensors and numbers as nodes of one dtype over the same axes. Anything else is passed on as it is."""
    exprs, dims = call.shapes.broadcast([as_dtype(x, dtype) for x in args if isinstance(x, Value)])
    tensors, scalar = iter(exprs), compute_dtype(dtype) if exact_scalars else dtype
    return [next(tensors) if isinstance(x, Value) else converted(x, scalar) if _is_number(x) else x for x in args], dims


def _is_number(x: Any) -> bool:
    return isinstance(x, int | float) or is_symbolic(x)


def pointwise(names: str, formula: Callable[..., Node], exact_scalars: bool = True) -> None:
    """Half-precision arithmetic keeps a Python number in float32; selections and comparisons round it."""

    @lowers("pointwise", *names.split())
    def lower(call: Call, *args: Any, **options: Any) -> Value:
        nodes, dims = operands(call, args, call.dtype, exact_scalars)
        if call.dtype == BOOL and names not in _ON_BOOLEANS:
            nodes = [cast(x, INT) if isinstance(x, Node) else x for x in nodes]
        return Value(rounded(formula(*nodes, **options), call.dtype), dims, call.dtype)


def by_op(name: str) -> Callable[..., Node]:
    return lambda x, *others: x.apply(name, *others)


def magnitude(x: Node) -> Node:
    """Unlike `abs`, it has a slope at 0."""
    return (x < 0).where(-x, x)


def _clamp(x: Node, low: Node | None = None, high: Node | None = None) -> Node:
    x = x if low is None else x.apply("at_least", low)
    return x if high is None else x.apply("at_most", high)


def _trunc(x: Node) -> Node:
    return (x < 0).where(x.apply("ceil"), x.apply("floor")) if x.dtype.is_floating_point else x


def _rounding(name: str) -> Callable[..., Node]:
    return lambda x: x.apply(name) if x.dtype.is_floating_point else x


_ON_BOOLEANS = ("bitwise_and __and__", "bitwise_or __or__", "bitwise_xor __xor__", "bitwise_not")
for _names, _name in zip(_ON_BOOLEANS, ("and", "or", "xor", "not"), strict=True):
    pointwise(_names, by_op(_name))
for _name in ("mul", "neg", "abs", "maximum", "minimum"):
    pointwise(_name, by_op(_name))
for _name in ("floor", "ceil"):
    pointwise(_name, _rounding(_name))
_FORMULAS: dict[str, Callable[..., Node]] = {
    "round.default": _rounding("round"),
    "trunc": _trunc,
    "frac": lambda x: x - _trunc(x),
    "sign sgn": by_op("sign"),
    "bitwise_left_shift __lshift__": by_op("shift_left"),
    "bitwise_right_shift __rshift__": by_op("shift_right"),
    "reciprocal": lambda x: 1 / x,
    "fmax": lambda a, b: ((a >= b) | b.apply("ne", b)).where(a, b),
    "fmin": lambda a, b: ((a <= b) | b.apply("ne", b)).where(a, b),
    "copysign": lambda a, b: has_sign_bit(b).where(-a.apply("abs"), a.apply("abs")),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "lerp": lambda a, b, weight: a + (b - a) * weight,
    "addcmul": lambda x, a, b, value=1: x + a * b * value,
    "addcdiv": lambda x, a, b, value=1: x + a / b * value,
}
for _names, _formula in _FORMULAS.items():
    pointwise(_names, _formula)
pointwise("clamp clamp_min", _clamp, exact_scalars=False)
pointwise("clamp_max", lambda x, high: _clamp(x, None, high), exact_scalars=False)


def _is_like_a_mask(bias: Node, dims: Sequence[Dim]) -> bool:
    """Whether all heads share it, and it is made of tensors and conditions, with no distance or look-up."""
    numbers = walk([bias], lambda x: x.dtype != BOOL and not (x.op == "load" and all(map(affine, x.args))))
    is_shared = len(dims) > 2 and bool(dims[-3]) and dims[-3][-1] not in bias.axes
    return is_shared and bool(long_axes(bias.axes)) and all(x.op != "index" for x in numbers)


def _sum(op: str, reflected: bool = False) -> Callable[..., Value]:
    def lower(call: Call, a: Any, b: Any, alpha: Any = 1) -> Value:
        (x, y, scale), dims = operands(call, (b, a, alpha) if reflected else (a, b, alpha), call.dtype, True)
        if call.dtype == BOOL:
            return Value(x | (y & scale), dims, BOOL)
        total = x.apply(op, y * scale)
        # A huge mask absorbs the score that it is added to, and how much of it depends on the dtype.
        absorbs = call.dtype in HALVES and total.is_large and any(not z.inexact and z.axes for z in (x, y))
        if absorbs and op == "add" and total.inexact and _is_like_a_mask(y if x.inexact else x, dims):
            total = with_precision(total, MASKING)
        return Value(narrow(total, call.dtype) if absorbs else rounded(total, call.dtype), dims, call.dtype)

    return lower


lowers("pointwise", "add")(_sum("add"))
lowers("pointwise", "sub")(_sum("sub"))
lowers("pointwise", "rsub")(_sum("sub", reflected=True))


def _float_division(x: Node, y: Node, rounding_mode: str, remainder: bool) -> Node:
    """As in Python, a quotient that is rounded down is the one that goes with the exact remainder."""
    rest = x.apply("fmod", y)
    if rounding_mode == "trunc":
        return rest if remainder else _trunc(x / y)
    wraps = rest.apply("ne", 0) & (rest < 0).apply("xor", y < 0)
    if remainder:
        return wraps.where(rest + y, rest)
    quotient = (x - rest) / y - cast(wraps, x.dtype)
    below = quotient.apply("floor")
    nearest = below + cast(quotient - below > 0.5, x.dtype)  # a half goes down, as in eager
    return y.apply("eq", 0).where(x / y, quotient.apply("eq", 0).where((x / y).apply("round") * 0, nearest))


def _division(default: str | None, remainder: bool = False) -> Callable[..., Value]:
    def lower(call: Call, a: Any, b: Any, rounding_mode: str | None = default) -> Value:
        (x, y), dims = operands(call, (a, b), call.dtype, not (remainder and call.dtype in HALVES))
        if rounding_mode is None:
            return Value(rounded(x / y, call.dtype), dims, call.dtype)
        if call.dtype in HALVES and not remainder:  # eager's depends on the device, and on which side is a tensor
            raise Unsupported("rounds a quotient in half precision", "Convert to float32 first.")
        if x.dtype != INT:
            return Value(rounded(_float_division(x, y, rounding_mode, remainder), call.dtype), dims, call.dtype)
        call.requirements.append(y.apply("ne", 0))
        if rounding_mode == "floor":
            result = x.apply("mod" if remainder else "floordiv", y)
        else:
            is_negative = (x < 0).apply("xor", y < 0)  # `abs` would overflow at the lowest integer
            result = (x + is_negative.where(y - y.apply("sign"), 0)).apply("floordiv", y)
            result = x - result * y if remainder else result
        return Value(rounded(result, call.dtype), dims, call.dtype)

    return lower


lowers("pointwise", "div", "true_divide")(_division(None))
lowers("pointwise", "floor_divide")(_division("floor"))
lowers("pointwise", "remainder")(_division("floor", remainder=True))
lowers("pointwise", "fmod")(_division("trunc", remainder=True))


def _common_dtype(*args: Any) -> torch.dtype:
    def stand_in(x: Any) -> Any:
        if isinstance(x, Value):
            return torch.empty([1] * len(x.dims), dtype=x.dtype, device="meta")
        return (1 if x.is_integer else 1.0) if is_symbolic(x) else x

    return torch.result_type(stand_in(args[0]), stand_in(args[-1]))


def _predicate(name: str, formula: Callable[..., Node], dtype: torch.dtype | None = None) -> None:
    @lowers("pointwise", name)
    def lower(call: Call, *args: Any) -> Value:
        nodes, dims = operands(call, args, dtype or _common_dtype(*args))
        return Value(formula(*nodes), dims, BOOL)


def _is_infinite(x: Node) -> Node:
    return x.apply("abs").apply("eq", math.inf) if x.dtype.is_floating_point else const(False, BOOL)


for _name in ("lt", "le", "eq", "ne"):
    _predicate(_name, by_op(_name))
for _name in ("and", "or", "xor", "not"):
    _predicate(f"logical_{_name}", by_op(_name), BOOL)
_predicate("gt", Node.__gt__)
_predicate("ge", Node.__ge__)
_predicate("isnan", lambda x: x.apply("ne", x))
_predicate("signbit", has_sign_bit)
_predicate("isinf", _is_infinite)
_predicate("isneginf", lambda x: _is_infinite(x) & (x < 0))
_predicate("isposinf", lambda x: _is_infinite(x) & (x > 0))


@lowers("pointwise", "where.self")
def where(call: Call, condition: Value, yes: Any, no: Any) -> Value:
    yes, no = (x if isinstance(x, Value) else Value(converted(x, call.dtype), (), call.dtype) for x in (yes, no))
    values = [as_dtype(condition, BOOL), as_dtype(yes, call.dtype), as_dtype(no, call.dtype)]
    (c, a, b), dims = call.shapes.broadcast(values)
    return Value(c.where(a, b), dims, call.dtype)


@lowers("pointwise", "masked_fill")
def masked_fill(call: Call, x: Value, mask: Value, fill: Any) -> Value:
    return where(call, mask, fill, x)


@lowers("pointwise", "nan_to_num")
def nan_to_num(call: Call, x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    y = x.expr
    if x.dtype.is_floating_point:
        most = torch.finfo(x.dtype).max
        y = y.apply("eq", math.inf).where(converted(most if posinf is None else posinf, x.dtype), y)
        y = x.expr.apply("eq", -math.inf).where(converted(-most if neginf is None else neginf, x.dtype), y)
        y = x.expr.apply("ne", x.expr).where(converted(nan or 0, x.dtype), y)
    return Value(y, x.dims, x.dtype)


@lowers("pointwise", "_to_copy")
def to_dtype(call: Call, x: Value, **options: Any) -> Value:
    return as_dtype(x, call.dtype)


def _triangle(keeps: Callable[[Node, Node], Node]) -> Callable[..., Value]:
    def lower(call: Call, x: Value, diagonal: Any = 0) -> Value:
        rows, columns = map(position, x.dims[-2:])
        return Value(keeps(columns, rows + const(diagonal)).where(x.expr, const(0, x.expr.dtype)), x.dims, x.dtype)

    return lower


lowers("pointwise", "tril")(_triangle(Node.__le__))
lowers("pointwise", "triu")(_triangle(Node.__ge__))
