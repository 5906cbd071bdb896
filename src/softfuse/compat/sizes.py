"""Symbolic sizes, and what is known of them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_declared: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def expression(number: Any) -> Any:
    """A SymInt as an int or a sympy expression."""
    if not isinstance(number, SYMBOLIC):
        return number
    expr = _cancelled(number.node.expr)
    return int(expr) if expr.is_Integer else expr


@functools.lru_cache(maxsize=4096)
def _cancelled(expr: Any) -> Any:
    """The shape of a view keeps quotients such as `n**2 // n`, which would hide that two sizes are equal."""

    def divided(top: Any, bottom: Any) -> Any:
        ratio = sympy.cancel(top / bottom)
        return ratio if ratio.is_integer else FloorDiv(top, bottom)

    return expr.replace(FloorDiv, divided) if expr.has(FloorDiv) else expr


def first_expression(number: torch.SymInt) -> Any:
    """The expression before any guard proved it equal to another."""
    return number.node._expr


def hint(number: Any) -> Any:
    """The value seen at capture, or None if it depends on data."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def symbol_hints(number: torch.SymInt) -> dict[Any, int]:
    """The value seen at capture of each symbol in it."""
    return {x: int(number.node.shape_env.backed_var_to_val[x]) for x in number.node.expr.free_symbols}


def declared_limits(shape_env: Any) -> dict[Any, Any]:
    """The top of each range given to `mark_dynamic`. Dynamo raises if a guard narrows such a range."""
    if shape_env not in _declared:
        _declared[shape_env] = {
            first_expression(size): constraint.vr.upper
            for x in shape_env.tracked_fakes or ()
            for at, constraint in enumerate(getattr(x.symbolic_context, "constraint_sizes", None) or ())
            if hasattr(constraint, "vr") and isinstance(size := x.fake.shape[at], torch.SymInt)
        }
    return {shape_env.replace(symbol): top for symbol, top in _declared[shape_env].items()}


def is_known(shape_env: Any, claim: Any) -> bool:
    """Whether a claim about sizes is true without a guard."""
    return bool(shape_env._maybe_evaluate_static(claim))


def evaluate_symbolically(expr: Any, symbols: Mapping[Any, Any]) -> Any:
    return sympy_interp(PythonReferenceAnalysis, dict(symbols), expr)


def stride_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The dimensions from the largest stride down."""
    strides = [hint(stride) or float("inf") for stride in tensor.stride()]
    return tuple(sorted(range(tensor.ndim), key=lambda dim: -strides[dim]))


def is_marked_dynamic(tensor: torch.Tensor) -> bool:
    return any(name.startswith("_dynamo_") and "indices" in name for name in vars(tensor))
