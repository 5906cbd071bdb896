"""What is known of an ATen graph once its large values have been followed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import sympy
from torch import fx

from softfuse import compat
from softfuse.frontend.seeds import Seed, kind
from softfuse.frontend.values import Shapes, Value
from softfuse.ir.nodes import Buffer


@dataclass
class Tracked:
    """`value` may be a sequence. `requirements` must be true everywhere, or eager would have raised."""

    value: Any
    seeds: frozenset[fx.Node]
    requirements: tuple[Value, ...] = ()
    has_features: bool = False

    @property
    def is_large(self) -> bool:
        return any(isinstance(x, Value) and x.is_large for x in compat.tree_leaves(self.value))


@dataclass
class Obstacle:
    node: fx.Node
    seeds: frozenset[fx.Node]
    cause: str | None
    advice: str | None


@dataclass
class Lowered:
    """`computed` has every node that some expression recomputes. Those in `inlined` are not large in themselves."""

    shapes: Shapes
    seeds: Mapping[fx.Node, Seed]
    computed: set[fx.Node] = field(default_factory=set)
    tracked: dict[fx.Node, Tracked] = field(default_factory=dict)
    buffers: dict[fx.Node, Buffer] = field(default_factory=dict)
    scalars: dict[fx.Node, sympy.Symbol] = field(default_factory=dict)
    inlined: set[fx.Node] = field(default_factory=set)
    shared_scores: set[fx.Node] = field(default_factory=set)  # seeds that must have the same bits in every region
    obstacles: list[Obstacle] = field(default_factory=list)


def buffer_for(node: fx.Node, otherwise: str) -> Buffer:
    tensor, source = node.meta["val"], node
    while not (name := source.meta.get("label") and source.meta["label"].name) and kind(source) in ("view", "move"):
        source = source.all_input_nodes[0]
    return Buffer(
        name or otherwise, tuple(map(compat.expression, tensor.shape)), tensor.dtype, compat.stride_order(tensor)
    )
