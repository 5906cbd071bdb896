"""Sizes as the front end's heuristics see them, and the guards that keep a short call from deciding for long ones."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx

from softfuse import compat
from softfuse.ir.axes import evaluate

FULL_GROWN = 2**24  # what is no seed with dynamic sizes this long never becomes one


def example_of(node: Any) -> Any:
    value = node.meta.get("val")
    return value[0] if isinstance(value, tuple | list) and value else value


def _declared_in(size: Any) -> dict[Any, int]:
    """No guard may narrow a range that the user has declared, so such a size counts as the top of it."""
    if not isinstance(size, torch.SymInt) or not (declared := compat.declared_limits(size.node.shape_env)):
        return {}
    return {x: int(min(declared[x], FULL_GROWN)) for x in size.node.expr.free_symbols if x in declared}


def _assumed(size: Any) -> Any:
    if not (limits := _declared_in(size)) or compat.hint(size) is None:
        return compat.hint(size)
    return evaluate(size.node.expr, compat.symbol_hints(size) | limits)


def hinted_shape(node: Any) -> list[Any]:
    if "hinted_shape" not in node.meta:
        value = example_of(node)
        node.meta["hinted_shape"] = list(map(_assumed, value.shape)) if isinstance(value, Tensor) else []
    return node.meta["hinted_shape"]


def numel(node: fx.Node) -> int:
    return math.prod(size or 0 for size in hinted_shape(node))


def two_longest(node: fx.Node) -> list[int]:
    return sorted(size or 0 for size in hinted_shape(node))[-2:]


def area(node: fx.Node) -> int:
    return math.prod(two_longest(node))


def grown(node: Any, length: int) -> list[Any]:
    """Its shape if no dynamic size were less than `length`."""
    sizes = zip(hinted_shape(node), getattr(example_of(node), "shape", ()), strict=False)
    return [max(hint, length) if isinstance(size, torch.SymInt) and hint else hint for hint, size in sizes]


def is_less(a: Any, b: Any) -> bool:
    """Dynamo traces again if the answer changes."""
    return _assumed(a) < _assumed(b) if _declared_in(a) or _declared_in(b) else bool(a < b)


def now_or_guarded(length: int, sizes: Iterable[Any]) -> bool:
    """Whether what holds from `length` on holds now. If not, the graph is traced again when its sizes get there.

    Or else a graph that was traced for a short call would leave all later ones unfused, in quadratic memory.
    """
    for size in sizes:
        if isinstance(size, torch.SymInt) and (_assumed(size) or length) < length:
            is_less(size, length)
    return not length
