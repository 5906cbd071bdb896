"""Finds the layers of Dynamo's graph that are equal, so that one trace can serve them all."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from softfuse import compat

# Below this many nodes a stand-in costs more than it saves.
_FEWEST_NODES = 16


class Layer:
    """Consecutive nodes that come from one module. Layers with the same `key` trace alike."""

    def __init__(self, nodes: list[fx.Node], marked: Callable[[fx.Node], Hashable]) -> None:
        own = set(nodes)
        self.nodes = nodes
        self.inputs = list(dict.fromkeys(arg for node in nodes for arg in node.all_input_nodes if arg not in own))
        self.outputs = [node for node in nodes if not own.issuperset(node.users)]
        number = {node: at for at, node in enumerate((*self.inputs, *nodes))}
        calls = (
            (node.target, repr(fx.node.map_arg((node.args, node.kwargs), lambda x: {"node": number[x]})), marked(node))
            for node in nodes
        )
        shapes = (_described(node.meta.get("example_value")) for node in number)
        named = tuple(len(node.meta.get("assignments", ())) for node in nodes)
        self.key: Hashable = (tuple(calls), tuple(shapes), named, tuple(map(number.get, self.outputs)))

    def as_module(self) -> tuple[fx.GraphModule, list[fx.Node]]:
        """The layer on its own, and its nodes there."""
        graph, new = fx.Graph(), {}
        for node in self.inputs:
            new[node] = graph.placeholder(node.name)
            new[node].meta.update(node.meta, assignments=())
        for node in self.nodes:
            new[node] = graph.node_copy(node, new.__getitem__)
            new[node].meta["assignments"] = [(new[holder], x) for holder, x in node.meta.get("assignments", ())]
        graph.output([new[node] for node in self.outputs])
        return fx.GraphModule(self.nodes[0].graph.owning_module or {}, graph), [new[node] for node in self.nodes]


def _described(value: Any) -> Hashable:
    if not isinstance(value, Tensor):
        return repr(value) if isinstance(value, (*compat.SYMBOLIC, int, float)) else type(value).__name__
    sizes = tuple(map(compat.expression, (*value.shape, *value.stride())))
    return sizes, value.dtype, value.device, value.requires_grad, isinstance(value, torch.nn.Parameter)


def repeated_layers(
    nodes: list[fx.Node], marked: Callable[[fx.Node], Hashable], stands_alone: Callable[[Layer], bool], depth: int = 0
) -> Iterator[Layer]:
    """The largest modules that occur twice or more."""
    groups = (
        list(group)
        for module, group in itertools.groupby(nodes, lambda x: list(x.meta.get("nn_module_stack", ()))[depth:][:1])
        if module
    )
    layers = [Layer(group, marked) for group in groups if len(group) >= _FEWEST_NODES]
    counts = Counter(layer.key for layer in layers)
    for layer in layers:
        if counts[layer.key] > 1 and stands_alone(layer):
            yield layer
        else:
            yield from repeated_layers(layer.nodes, marked, stands_alone, depth + 1)
