"""What the nodes of Dynamo's graph edit in place, as their example values show it."""

from __future__ import annotations

import operator
from typing import Any

from torch import Tensor, fx

from softfuse import compat
from softfuse.errors import Unsupported
from softfuse.frontend.labels import label_of, target_name


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def tensors_in(value: Any) -> list[Tensor]:
    return [x for x in compat.tree_leaves(value) if isinstance(x, Tensor)]


def given_to(node: fx.Node) -> list[Tensor]:
    return tensors_in(list(map(example, node.all_input_nodes)))


def aliases_an_argument(node: fx.Node) -> bool:
    return not _given_storages(node).isdisjoint(map(compat.storage, tensors_in(example(node))))


def edited_by(node: fx.Node) -> Tensor | None:
    """The tensor that the node edits in place, if any."""
    name = target_name(node)
    if getattr(node.target, "__module__", "") == "_operator":  # where `and_` and `or_` edit nothing
        edits = name == "setitem" or (name[0] == "i" and hasattr(operator, name[1:]))
    else:
        edits = name.endswith("_") and not name.endswith("__")
    target = node.kwargs.get("out") or (
        node.args[0]
        if node.args and (edits or node.kwargs.get("inplace") or (name == "dropout" and node.args[3:] == (True,)))
        else None
    )
    value = example(target) if isinstance(target, fx.Node) and node.op != "placeholder" else None
    return value if isinstance(value, Tensor) else None


def require_visible_edits(module: fx.GraphModule) -> None:
    """A region reads its inputs late, and again in the backward pass. So tracing must see each edit of them."""
    for node in module.graph.nodes:
        if target_name(node) == "set_" and node.op != "placeholder":
            raise Unsupported(f"replaces a tensor's data at {label_of(node).place}", "Use `copy_` instead.")
    hidden = {node: found for node in module.graph.nodes if (found := _edited_unseen(module, node))}
    others = (_given_storages(x) - hidden.get(x, set()) for x in module.graph.nodes if hidden and x.op != "output")
    used = set[Any]().union(*others)
    for editor, storages in hidden.items():
        if not used.isdisjoint(storages):
            raise Unsupported(
                f"uses a tensor that is edited within the call at {label_of(editor).place}",
                "Pass that call a `clone`, and `copy_` it back.",
            )


def _given_storages(node: fx.Node) -> set[Any]:
    return set(map(compat.storage, given_to(node)))


def _edited_unseen(module: fx.GraphModule, node: fx.Node) -> set[Any]:
    """The running statistics of a norm, and what a subgraph edits, such as that of an `autograd.Function`."""
    if node.op.startswith("call") and target_name(node).endswith(("batch_norm", "instance_norm")):
        statistics = (*node.args[1:], *node.kwargs.values())
        given = tensors_in([example(x) for x in statistics if isinstance(x, fx.Node)])
        return {compat.storage(x) for x in given if not x.requires_grad}
    bodies = (operator.attrgetter(str(x.target))(module) for x in node.all_input_nodes if x.op == "get_attr")
    nested = (x for body in bodies if isinstance(body, fx.GraphModule) for x in body.modules())
    edited = (edited_by(inner) for x in nested if isinstance(x, fx.GraphModule) for inner in x.graph.nodes)
    return {compat.storage(x) for x in edited if x is not None} & _given_storages(node)
