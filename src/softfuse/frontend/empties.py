"""Empty parts of a concatenation or an edit, as the scores of a memory that has no entries yet. A region skips them."""

from __future__ import annotations

from collections.abc import Container, Iterable

from torch import fx

from softfuse.frontend.closure import closure
from softfuse.frontend.seeds import is_float, kind, op_name
from softfuse.frontend.sizes import example_of, hinted_shape


def skipped_parts(node: fx.Node) -> set[fx.Node]:
    """There are none if an argument would then lose its gradient of zeros."""
    empty = set(filter(_is_empty, node.all_input_nodes)) if op_name(node) in ("cat", "slice_scatter") else set()
    return empty if empty and _learners(empty) <= _learners({*node.all_input_nodes} - empty) else set()


def is_needed(node: fx.Node, fused: Container[fx.Node]) -> bool:
    """Whether it has a use, other than to make a part that is skipped."""
    if not _is_empty(node):
        return any(kind(x) != "view" or is_needed(x, fused) for x in node.users)
    users = (x for x in node.users if x not in fused and not op_name(x).startswith("sym_"))
    return any(not _is_empty(x) or is_needed(x, fused) for x in users)


def _is_empty(node: fx.Node) -> bool:
    """If so, Dynamo traces again when it is no longer."""
    return 0 in hinted_shape(node) and bool(example_of(node).numel() == 0)


def _learners(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """The arguments with entries that may get a gradient through these."""
    found = closure(nodes, lambda x: x.all_input_nodes if _passes_gradients(x) else ())
    return {x for x in found if x.op == "placeholder" and is_float(x) and 0 not in hinted_shape(x)}


def _passes_gradients(node: fx.Node) -> bool:
    return bool(node.meta.get("is_recorded")) and op_name(node) != "detach" and not op_name(node).startswith("sym_")
