"""Activation checkpoints are taken out of the graph while regions are found, and then put back.

A mask that is built before a checkpoint can then be recomputed inside it, and equal layers share their regions.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import fx

from softfuse import compat


def _is_checkpoint(node: fx.Node) -> bool:
    return node.target is compat.CHECKPOINT


def without_checkpoints(module: fx.GraphModule) -> fx.GraphModule:
    """Each node's `checkpoints` numbers those that it was in, from the outermost."""
    if not any(map(_is_checkpoint, module.graph.nodes)):
        return module
    graph, numbers = fx.Graph(), itertools.count()

    def inline(body: Any, prefix: str, given: dict[fx.Node, Any], inside: tuple[int, ...]) -> Any:
        new = dict(given)
        for node in body.graph.nodes:
            args: Any = fx.node.map_arg(node.args, new.get)  # type: ignore[arg-type]
            if node.op == "output":
                return args[0]
            if _is_checkpoint(node):
                name = node.args[0].target
                inner = getattr(body, name)
                bound = dict(zip(inner.graph.find_nodes(op="placeholder"), args[1:], strict=True))
                new[node] = inline(inner, f"{prefix}{name}.", bound, (*inside, next(numbers)))
            elif node.target is operator.getitem and _is_checkpoint(node.args[0]):
                new[node] = args[0][args[1]]
                if variables := node.meta.get("variables"):
                    new[node].meta["variables"] = [*new[node].meta.get("variables", ()), *variables]
            elif node not in new and not (node.op == "get_attr" and all(map(_is_checkpoint, node.users))):
                new[node] = graph.node_copy(node, new.__getitem__)
                new[node].meta["checkpoints"] = inside
                if node.op in ("get_attr", "call_module"):
                    new[node].target = prefix + node.target

    graph.output(inline(module, "", {}, ()))
    return fx.GraphModule(module, graph)


def checkpoints_of(node: fx.Node) -> tuple[int, ...]:
    """For a node of the ATen graph."""
    return node.meta["source"].meta.get("checkpoints", ()) if "source" in node.meta else ()


def outline(graph: fx.Graph, root: torch.nn.Module, nodes: list[fx.Node], needed: set[fx.Node]) -> dict[Any, fx.Node]:
    """Move the last nodes of a graph into a checkpoint. Returns what stands for those that are `needed` later."""
    results = [node for node in nodes if node in needed]
    if not results:
        return {}
    body, own = fx.Graph(), set(nodes)
    given = list(dict.fromkeys(arg for node in nodes for arg in node.all_input_nodes if arg not in own))
    new = {node: body.placeholder(f"given_{at}") for at, node in enumerate(given)}
    for node in nodes:
        new[node] = body.node_copy(node, new.__getitem__)
    body.output(tuple(new[node] for node in results))
    for node in reversed(nodes):
        graph.erase_node(node)
    module = compat.with_negative_bases_named(fx.GraphModule(root, body))
    call = graph.call_function(_checkpointed(module), tuple(given))
    return {node: graph.call_function(operator.getitem, (call, at)) for at, node in enumerate(results)}


def _checkpointed(body: fx.GraphModule) -> Callable:
    def checkpoint(*args: Any) -> Any:
        if compat.is_tracing():
            return compat.CHECKPOINT(body, *args, use_reentrant=False)
        return torch.utils.checkpoint.checkpoint(body, *args, use_reentrant=False)

    return checkpoint


def runnable(module: fx.GraphModule) -> fx.GraphModule:
    """Dynamo's graph, fit to run op by op: on its own, a checkpoint would draw other random numbers the second time."""
    if not any(map(_is_checkpoint, module.graph.nodes)):
        return module
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in filter(_is_checkpoint, graph.nodes):
        body: Any = node.args[0]
        node.target, node.args, node.kwargs = _checkpointed(runnable(getattr(module, body.target))), node.args[1:], {}
    return fx.GraphModule(module, graph)
