"""Corrects PyTorch's symbolic numbers where their arithmetic is not Python's.

Dynamo works out shapes, guards and constants with them before any backend sees the graph, so this holds for all.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._sympy.functions import FloorDiv

_simplified_quotient = FloorDiv.eval.__func__  # type: ignore[attr-defined]


def mend_symbolic_arithmetic() -> None:
    torch.SymInt.__round__ = _rounded  # type: ignore[method-assign, assignment]
    FloorDiv.eval = classmethod(_nested_quotient)  # type: ignore[method-assign, assignment]


def _rounded(size: torch.SymInt, ndigits: int | None = None) -> torch.SymInt:
    """PyTorch's `round(n, -1)` is `n`."""
    if ndigits is None or ndigits >= 0:
        return size
    unit = 10 ** -int(ndigits)
    return (size + unit // 2 - 1 + size // unit % 2) // unit * unit  # a tie goes to the even multiple


def _nested_quotient(kind: type, top: Any, bottom: Any) -> Any:
    """(a // b) // c = a // (b * c) needs a positive c."""
    if isinstance(top, FloorDiv) and not bottom.is_nonnegative:
        return -kind(top - bottom - 1, -bottom) if bottom.is_negative else None
    return _simplified_quotient(kind, top, bottom)
