"""The table of elementwise ops: each one's meaning, derivative and range."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch

if TYPE_CHECKING:
    from softfuse.ir.nodes import Node


@dataclass(frozen=True)
class Op:
    """`derivative(g, y, *args)` gives each argument's cotangent from the result `y` and its cotangent `g`.

    `monotone` says how the result moves when any argument rises, which bounds its range. A `stepwise` op
    can turn one bit of rounding into a different result, and a `kinked` one into a different gradient. An
    `approximate` one is not correctly rounded.
    """

    meaning: Callable[..., torch.Tensor]
    derivative: Callable[..., tuple[Node | None, ...]] | None = None
    monotone: Literal["rising", "falling"] | None = None
    predicate: bool = False
    stepwise: bool = False
    kinked: bool = False
    approximate: bool = False


def _share_between_ties(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    share = a.apply("eq", b).where(g * 0.5, g)
    return a.apply("eq", y).where(share, 0), b.apply("eq", y).where(share, 0)


def _to_either(g: Node, is_first: Node, is_second: Node) -> tuple[Node, Node]:
    """Beside a NaN, it is neither."""
    return is_first.where(g, 0), is_second.where(g, 0)


def _power(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    flat = a.apply("eq", 0) & (b >= 0)
    return b.apply("eq", 0).where(0, g * (b * a.apply("pow", b - 1))), g * flat.where(0, y * a.apply("log"))


def _angle(g: Node, angle: Node, y: Node, x: Node) -> tuple[Node, Node]:
    square = x * x + y * y
    share = square.apply("eq", 0).where(0, g / square)
    return share * x, -(share * y)


def _smooth(meaning: Callable[..., torch.Tensor], slope: Callable[[Node, Node], Node], monotone: Any = "rising") -> Op:
    return Op(meaning, lambda g, y, x: (g * slope(x, y),), monotone, approximate=True)


def _comparison(meaning: Callable[..., torch.Tensor]) -> Op:
    return Op(meaning, predicate=True, stepwise=True)


def _rounding(meaning: Callable[..., torch.Tensor]) -> Op:
    return Op(meaning, monotone="rising", stepwise=True)


def _divisor(b: torch.Tensor) -> torch.Tensor:
    """Integer division by zero is caught by a check on the region; here it must only not trap."""
    return torch.where(b == 0, 1, b)


SCRAMBLED_RANGE = 2**30


def _scramble(x: torch.Tensor) -> torch.Tensor:
    """The middle of Wellons' lowbias32. Its ends add nothing where it is applied twice, and the high bits decide."""
    x = x.long() * 0x7FEB352D & 0xFFFFFFFF
    return _high_bits_of_product(x ^ (x >> 15), 0x846CA68B)


def _high_bits_of_product(a: torch.Tensor, b: torch.Tensor | int) -> torch.Tensor:
    """Of one that wraps around at 32 bits."""
    return (a.long() * b & 0xFFFFFFFF) >> 2


OPS: dict[str, Op] = {
    "add": Op(torch.add, lambda g, y, a, b: (g, g), "rising"),
    "sub": Op(torch.sub, lambda g, y, a, b: (g, -g)),
    "mul": Op(torch.mul, lambda g, y, a, b: (g * b, g * a)),
    "div": Op(torch.div, lambda g, y, a, b: (g / b, -(g * y) / b)),
    # a * b + c, rounded once. It comes after differentiation, and only in a pipeline.
    "fma": Op(lambda a, b, c: (a.double() * b + c).to(a.dtype)),
    "neg": Op(torch.neg, lambda g, y, x: (-g,), "falling"),
    # A matrix in half precision that eager multiplies in float32.
    "widen": Op(torch.positive, lambda g, y, x: (g,), "rising"),
    "abs": Op(torch.abs, lambda g, y, x: (g * x.apply("sign"),), kinked=True),
    "maximum": Op(torch.maximum, _share_between_ties, "rising", kinked=True),
    "minimum": Op(torch.minimum, _share_between_ties, "rising", kinked=True),
    # The same values as maximum and minimum, but a tie gives the whole gradient to the first argument.
    "at_least": Op(torch.maximum, lambda g, y, x, low: _to_either(g, x >= low, x < low), "rising", kinked=True),
    "at_most": Op(torch.minimum, lambda g, y, x, high: _to_either(g, x <= high, x > high), "rising", kinked=True),
    "where": Op(torch.where, lambda g, y, c, a, b: (None, c.where(g, 0), c.where(0, g))),
    "sqrt": Op(torch.sqrt, lambda g, y, x: (g / (y * 2),), "rising", approximate=True),  # in PyTorch, on a CPU
    "exp": _smooth(torch.exp, lambda x, y: y),
    "exp2": _smooth(torch.exp2, lambda x, y: y * math.log(2)),
    "expm1": _smooth(torch.expm1, lambda x, y: y + 1),
    "log": Op(torch.log, lambda g, y, x: (g / x,), "rising", approximate=True),
    "log2": Op(torch.log2, lambda g, y, x: (g / (x * math.log(2)),), "rising", approximate=True),
    "log1p": Op(torch.log1p, lambda g, y, x: (g / (x + 1),), "rising", approximate=True),
    "tanh": _smooth(torch.tanh, lambda x, y: 1 - y * y),
    "sigmoid": _smooth(torch.sigmoid, lambda x, y: y * (1 - y)),
    "logsigmoid": _smooth(torch.nn.functional.logsigmoid, lambda x, y: (-x).apply("sigmoid")),
    "erf": _smooth(torch.erf, lambda x, y: (-(x * x)).apply("exp") * (2 / math.sqrt(math.pi))),
    "atan": _smooth(torch.atan, lambda x, y: 1 / (x * x + 1)),
    "atan2": Op(torch.atan2, _angle, approximate=True),
    "asin": _smooth(torch.asin, lambda x, y: 1 / ((1 - x) * (x + 1)).apply("sqrt"), None),
    "acos": _smooth(torch.acos, lambda x, y: -(1 / ((1 - x) * (x + 1)).apply("sqrt")), None),
    "asinh": _smooth(torch.asinh, lambda x, y: 1 / (x * x + 1).apply("sqrt")),
    "acosh": _smooth(torch.acosh, lambda x, y: 1 / ((x - 1) * (x + 1)).apply("sqrt"), None),
    "atanh": _smooth(torch.atanh, lambda x, y: 1 / ((1 - x) * (x + 1)), None),
    "sin": _smooth(torch.sin, lambda x, y: x.apply("cos"), None),
    "cos": _smooth(torch.cos, lambda x, y: -x.apply("sin"), None),
    "pow": Op(torch.pow, _power, approximate=True),
    "fmod": Op(torch.fmod, lambda g, y, a, b: (g, -g * ((a - y) / b).apply("round")), stepwise=True),
    "sign": _rounding(torch.sign),
    "floor": _rounding(torch.floor),
    "ceil": _rounding(torch.ceil),
    "round": _rounding(torch.round),
    "lt": _comparison(torch.lt),
    "le": _comparison(torch.le),
    "eq": _comparison(torch.eq),
    "ne": _comparison(torch.ne),
    "and": Op(torch.bitwise_and),
    "or": Op(torch.bitwise_or),
    "xor": Op(torch.bitwise_xor),
    "not": Op(torch.bitwise_not, monotone="falling"),
    "shift_left": Op(torch.bitwise_left_shift),
    "shift_right": Op(torch.bitwise_right_shift),
    "scramble": Op(_scramble),
    "mingle": Op(_high_bits_of_product),
    # On integers only, and signed as in Python.
    "floordiv": Op(lambda a, b: torch.div(a, _divisor(b), rounding_mode="floor")),
    "mod": Op(lambda a, b: torch.remainder(a, _divisor(b))),
}
COMPARISONS = tuple(name for name, op in OPS.items() if op.predicate)
