"""What the nodes of Dynamo's graph edit in place, as their example values show it."""

from __future__ import annotations

import contextlib
import inspect
import operator
from collections.abc import Iterable
from typing import Any

from torch import Tensor, fx

from softfuse import compat
from softfuse.errors import Unsupported
from softfuse.frontend.labels import label_of, target_name

_RESHAPING = (
    "squeeze_",
    "unsqueeze_",
    "t_",
    "transpose_",
    "swapaxes_",
    "swapdims_",
    "as_strided_",
    "resize_",
    "resize_as_",
)


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def tensors_in(value: Any) -> list[Tensor]:
    return [x for x in compat.tree_leaves(value) if isinstance(x, Tensor)]


def learns(x: Tensor) -> bool:
    """Under `vmap`, only the whole batch says so."""
    return compat.unwrapped(x).requires_grad


def given_to(node: fx.Node) -> list[Tensor]:
    return tensors_in(list(map(example, node.all_input_nodes)))


def aliases_an_argument(node: fx.Node) -> bool:
    return not _given_storages(node).isdisjoint(map(compat.storage, tensors_in(example(node))))


def edited_nodes(*nodes: fx.Node) -> list[fx.Node]:
    """Those whose tensors the nodes edit in place."""
    targets = compat.tree_leaves([_edited_arguments(x) for x in nodes if x.op in ("call_function", "call_method")])
    return [x for x in targets if isinstance(x, fx.Node) and tensors_in(example(x))]


def edited_by(*nodes: fx.Node) -> list[Tensor]:
    return tensors_in(list(map(example, edited_nodes(*nodes))))


def edited_storages(*nodes: fx.Node) -> set[Any]:
    return set(map(compat.storage, edited_by(*nodes)))


def reshaped_examples(nodes: Iterable[fx.Node]) -> set[int]:
    """The ids of those that an op such as `unsqueeze_` changes. They have their last shape, also at earlier nodes."""
    return set(map(id, edited_by(*(x for x in nodes if target_name(x) in _RESHAPING))))


def _edited_arguments(node: fx.Node) -> Any:
    name, target = target_name(node), node.target
    if isinstance(target, compat.OpOverload):
        declared = compat.schema(target).arguments
        given = dict(zip((x.name for x in declared), node.args, strict=False)) | node.kwargs
        return [given.get(x.name) for x in declared if x.alias_info and x.alias_info.is_write]
    given = _by_name(node)
    if getattr(target, "__module__", "") == "_operator":  # where `and_` and `or_` edit nothing
        edits = name == "setitem" or (name[0] == "i" and hasattr(operator, name[1:]))
    else:
        edits = (name.endswith("_") and not name.endswith("__")) or bool(given.get("inplace"))
    return given.get("out") or [*node.args, *given.values()][:edits]


def _by_name(node: fx.Node) -> dict[str, Any]:
    """The arguments that have a keyword, and all those of a function that is written in Python."""
    if inspect.isfunction(node.target):
        with contextlib.suppress(TypeError):
            return dict(inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments)
    return dict(node.kwargs)


def require_visible_edits(module: fx.GraphModule) -> None:
    """A region reads its inputs late, and again in the backward pass. So tracing must see each edit of them."""
    # Dynamo leaves these in its graph as they are, so tracing would make the edit for real.
    static = {compat.storage(x) for node in module.graph.find_nodes(op="get_attr") for x in tensors_in(example(node))}
    for node in module.graph.nodes:
        if static and not static.isdisjoint(edited_storages(node) | _edited_unseen(module, node)):
            raise Unsupported(
                f"edits a tensor with a static address at {label_of(node).place}",
                "Mark it with `guard=False`, or make that edit outside the fused code.",
            )
        if target_name(node) == "set_" and node.op != "placeholder":
            raise Unsupported(f"replaces a tensor's data at {label_of(node).place}", "Use `copy_` instead.")
        if target_name(node) not in _RESHAPING and any(map(_is_expanded, edited_by(node))):
            raise Unsupported(f"edits an expanded tensor at {label_of(node).place}", "Edit a `clone` of it.")
    hidden = {node: found for node in module.graph.nodes if (found := _edited_unseen(module, node))}
    others = (_given_storages(x) - hidden.get(x, set()) for x in module.graph.nodes if hidden and x.op != "output")
    used = set[Any]().union(*others)
    for editor, storages in hidden.items():
        if not used.isdisjoint(storages):
            raise Unsupported(
                f"uses a tensor that is edited within the call at {label_of(editor).place}",
                "Pass that call a `clone`, and `copy_` it back.",
            )


def _is_expanded(x: Tensor) -> bool:
    """Tracing would add up the edits of elements that share their memory."""
    return any(
        compat.hint(step) == 0 and (compat.hint(size) or 0) > 1 for size, step in zip(x.shape, x.stride(), strict=True)
    )


def _given_storages(node: fx.Node) -> set[Any]:
    return set(map(compat.storage, given_to(node)))


def running_statistics(node: fx.Node) -> set[Any]:
    """Their storages, if it is a norm."""
    if not node.op.startswith("call") or not target_name(node).endswith(("batch_norm", "instance_norm")):
        return set()
    given = tensors_in([example(x) for x in (*node.args[1:], *node.kwargs.values()) if isinstance(x, fx.Node)])
    return {compat.storage(x) for x in given if not x.requires_grad}


def _edited_unseen(module: fx.GraphModule, node: fx.Node) -> set[Any]:
    """The running statistics of a norm, and what a subgraph edits, such as that of an `autograd.Function`."""
    if statistics := running_statistics(node):
        return statistics
    bodies = (operator.attrgetter(str(x.target))(module) for x in node.all_input_nodes if x.op == "get_attr")
    nested = (x for body in bodies if isinstance(body, fx.GraphModule) for x in body.modules())
    inner = (y for x in nested if isinstance(x, fx.GraphModule) for y in x.graph.nodes)
    return edited_storages(*inner) & _given_storages(node)
