"""The table of ATen ops that have a meaning in the IR."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from softfuse import compat
from softfuse.errors import LeftToEager
from softfuse.frontend.values import Shapes, Value
from softfuse.ir.axes import Dim, extent
from softfuse.ir.nodes import BOOL, HALVES, Node, cast, compute_dtype, const, narrow

# A view costs nothing in PyTorch. A move reads its operands at other positions. A creation has no operand.
Kind: TypeAlias = Literal[
    "view", "move", "creation", "pointwise", "lookup", "assignment", "random", "reduction", "product", "unknown"
]
ANY_POINTWISE = "*"


@dataclass
class Call:
    """What a lowering knows besides its arguments. `requirements` are what eager checks at run time."""

    shapes: Shapes
    op: Any
    result: Any
    requirements: list[Node] = field(default_factory=list)

    @property
    def dtype(self) -> torch.dtype:
        return (self.result[0] if isinstance(self.result, tuple | list) else self.result).dtype

    def require_shape(self, x: Value, dims: Sequence[Dim], broadcasts: bool = False) -> None:
        """For where eager checks an operand's shape, and fake tensors do not."""
        if len(x.dims) > len(dims) or (len(x.dims) < len(dims) and not broadcasts):
            raise LeftToEager
        pairs = zip(reversed(x.dims), reversed(dims), strict=False)
        if not all(self.shapes.equal(extent(own), extent(dim)) for own, dim in pairs if own or not broadcasts):
            raise LeftToEager


class Lowering(NamedTuple):
    kind: Kind
    function: Callable[..., Any]


TABLE: dict[Any, Lowering] = {}


def lowers(kind: Kind, *names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register for one overload, `"max.dim"`, or for all of an op's others, `"max"`."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        TABLE.update(dict.fromkeys(names, Lowering(kind, function)))
        return function

    return register


def lowering_of(target: Any) -> Lowering | None:
    return _lowering_of(target) if isinstance(target, compat.OpOverload) else None


@functools.cache
def _lowering_of(target: compat.OpOverload) -> Lowering | None:
    if target.namespace != "aten" or compat.schema(target).is_mutable:
        return None
    known = TABLE.get(target.__name__) or TABLE.get(target.__name__.partition(".")[0])
    is_pointwise = torch.Tag.pointwise in target.tags and torch.Tag.nondeterministic_seeded not in target.tags
    return known or (TABLE[ANY_POINTWISE] if is_pointwise and len(compat.schema(target).returns) == 1 else None)


def converted(x: Node | Any, dtype: torch.dtype) -> Node:
    """The value that a tensor of this dtype would hold."""
    node = cast(x, compute_dtype(dtype)) if isinstance(x, Node) else const(x, compute_dtype(dtype))
    return node if dtype == BOOL else narrow(node, dtype)


def as_dtype(value: Value, dtype: torch.dtype) -> Value:
    return value if value.dtype == dtype else Value(converted(value.expr, dtype), value.dims, dtype)


def rounded(x: Node, dtype: torch.dtype) -> Node:
    """An op's result. What follows from a product stays wide; masks and biases round as they do in eager."""
    return x if dtype in HALVES and x.inexact else converted(x, dtype)
