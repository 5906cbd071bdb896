"""Marks where gradients stop, and takes the marks away."""

from __future__ import annotations

from softfuse.ir.nodes import Node, make
from softfuse.ir.transform import replace, rewrite, walk


def detached(root: Node) -> Node:
    """The same value with no gradient. Marking the loads leaves every formula above them open to rewriting."""
    loads = [node for node in walk([root], lambda node: node.op != "detach") if node.op in ("load", "detach")]
    table = {x: x if x.op == "detach" else make("detach", (x,), x.dtype) for x in loads if x.dtype.is_floating_point}
    return replace([root], table)[0]


def drop_detach(node: Node) -> Node | None:
    return node.args[0] if node.op == "detach" else None


def attached(root: Node) -> Node:
    return rewrite([root], drop_detach)[0]
