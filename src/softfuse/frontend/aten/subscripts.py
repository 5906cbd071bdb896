"""Makes a subscript safe to read at. One that is proved to be in range needs no check, and may stay a strided view."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import sympy

from softfuse import compat
from softfuse.algebra.bounds import LONGEST, intervals, positions_in_range, unknown
from softfuse.frontend.aten.table import Call
from softfuse.frontend.values import Shapes
from softfuse.ir.axes import Size, is_symbolic
from softfuse.ir.nodes import BOOL, INT, TRUE, Node, cast, clamped, const
from softfuse.ir.transform import walk

_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg,
    "maximum": compat.Max, "minimum": compat.Min, "floordiv": compat.FloorDiv, "mod": compat.PythonMod,
}  # fmt: skip


def checked(call: Call, index: Node, size: Size, wraps: bool) -> Node:
    """That it was in range becomes a requirement, unless that is proved."""
    if index.op == "cast" and index.args[0].op in ("floor", "ceil", "round") and isinstance(size, int) and size < 2**24:
        # A whole number is checked while it is a float, which vector units do faster than a 64-bit integer.
        return cast(clamped(_checked(call, index.args[0], size, wraps), size), INT)
    return _checked(call, index, size, wraps)


def _checked(call: Call, index: Node, size: Size, wraps: bool) -> Node:
    low, high = intervals([index], positions_in_range)[index]
    zero, lowest, last, end = (const(x, index.dtype) for x in (0, -size if wraps else 0, size - 1, size))

    def is_at_most(less: Node | None, more: Node | None) -> bool:
        if less is None or more is None:
            return False
        return (less <= more) is TRUE or _is_guarded(call.shapes, more - less, index)

    is_never_negative = is_at_most(zero, low)
    above, below = is_never_negative or (wraps and is_at_most(lowest, low)), is_at_most(high, last)
    call.requirements.append((TRUE if above else index >= lowest) & (TRUE if below else index < end))
    if wraps and not is_never_negative:
        index = (index < 0).where(index + end, index)
    return index if above and below else clamped(index, size)


def _is_guarded(shapes: Shapes, margin: Node, index: Node) -> bool:
    """Whether a formula of dynamic sizes is not negative now. If so, Dynamo traces again before it becomes so."""
    least = intervals([margin], lambda x: unknown(x) if x.dtype == BOOL else None)[margin].low  # of either branch
    if least is None or (formula := _as_size(least)) is None:
        return False
    # Bounds take it for granted that no run-time integer is large enough to wrap around.
    numbers = {x.attr for x in walk([index]) if x.op == "const" and x.dtype == INT and is_symbolic(x.attr)}
    room = (LONGEST + sign * x for x in sorted(numbers, key=str) for sign in (1, -1))
    return shapes.assumes_not_negative([formula, *room])


def _as_size(root: Node) -> sympy.Expr | None:
    sizes: dict[Node, Any] = {}
    for node in walk([root]):
        is_unsafe = node.op in ("floordiv", "mod") and not node.args[1].number
        if node.dtype != INT or node.op not in ("const", *_ON_SIZES) or is_unsafe:
            return None
        sizes[node] = sympy.sympify(node.attr) if node.op == "const" else _ON_SIZES[node.op](*map(sizes.get, node.args))
    return sizes[root]
