"""Writes the inverses of circular and hyperbolic functions in ops that kernels have.

That happens after differentiation. Their own derivatives are shorter than those of these formulas, and have no poles
that cancel.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from softfuse.ir.nodes import FINE, Node, const, has_sign_bit, rebuild, with_precision
from softfuse.ir.transform import walk

_HUGE = 1e17  # 1 is lost beside it even in float64, and float32 still holds its square


def _log_of_sum(t: Node, rest: Node) -> Node:
    """log(1 + t + rest), where `rest` tends to `t` and may overflow."""
    return (t > _HUGE).where(t, t + rest).apply("log1p") + (t > _HUGE).where(const(math.log(2), t.dtype), 0)


def _asinh(x: Node) -> Node:
    return x.apply("sign") * _log_of_sum(x.apply("abs"), x * x / ((x * x + 1).apply("sqrt") + 1))


def _atanh(x: Node) -> Node:
    size = x.apply("abs")
    return x.apply("sign") * 0.5 * (size * 2 / (1 - size)).apply("log1p")


def _atan2(y: Node, x: Node) -> Node:
    height, width = y.apply("abs"), x.apply("abs")
    angle = height.apply("eq", width).where(height.apply("sign"), height / width).apply("atan")
    angle = has_sign_bit(x).where(math.pi - angle, angle)
    return has_sign_bit(y).where(-angle, angle)


INVERSES: dict[str, Callable[..., Node]] = {
    "atan2": _atan2,
    "asin": lambda x: (x / ((1 - x) * (x + 1)).apply("sqrt")).apply("atan"),
    "acos": lambda x: ((1 - x) / (x + 1)).apply("sqrt").apply("atan") * 2,
    "asinh": _asinh,
    "acosh": lambda x: _log_of_sum(x - 1, (x - 1).apply("sqrt") * (x + 1).apply("sqrt")),
    "atanh": _atanh,
}


def write_out_inverse(node: Node) -> Node | None:
    if node.op not in INVERSES:
        return None
    formula, new = INVERSES[node.op](*node.args), {x: x for x in node.args}
    for part in (x for x in walk([formula], lambda x: x not in node.args) if x not in node.args):
        new[part] = rebuild(part, map(new.__getitem__, part.args))
        if node.attr == FINE and part.is_routine:
            new[part] = with_precision(new[part], FINE)
    return new[formula]
