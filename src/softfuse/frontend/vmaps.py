"""`torch.vmap` within the captured code. It is traced like the rest, and PyTorch's rules turn it into batched ops."""

from __future__ import annotations

from torch import fx

from softfuse.frontend.labels import target_name

_DEPTH = {"_vmap_increment_nesting": 1, "_vmap_decrement_nesting": -1}
_OWN_CALLS = (*_DEPTH, "lazy_load_decompositions", "_add_batch_dim", "_remove_batch_dim")


def mapped_nodes(graph: fx.Graph) -> set[fx.Node]:
    """Those of Dynamo's nodes that run under a `vmap`."""
    found, depth = set(), 0
    for node in graph.nodes:
        depth += _DEPTH.get(target_name(node), 0) if is_part_of_vmap(node) else 0
        if depth:
            found.add(node)
    return found


def is_part_of_vmap(node: fx.Node) -> bool:
    return node.op == "call_function" and target_name(node) in _OWN_CALLS
