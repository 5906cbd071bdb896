"""Keeps the user's `clone` of an argument, which may be edited before the backward pass reads it again."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, fx

from softfuse import compat
from softfuse.frontend.edits import example
from softfuse.frontend.labels import target_name
from softfuse.frontend.seeds import origin
from softfuse.frontend.sizes import numel

_library = torch.library.Library("softfuse", "FRAGMENT")
_library.define("snapshot(Tensor x) -> Tensor")
_library.impl("snapshot", torch.clone, "CompositeExplicitAutograd")
torch.library.register_autograd("softfuse::snapshot", lambda context, gradient: gradient, lib=_library)


def snapshot(x: Tensor) -> Tensor:
    """AOTAutograd would save the original, and make a plain `clone` again from that."""
    return torch.ops.softfuse.snapshot(x) if compat.is_tracing() else x.clone()


def keep_snapshots(graph: fx.Graph, edited: Container[Any]) -> None:
    """A region reads through any other copy: one that is edited, expanded or laid out anew."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default):
        source, argument = node.meta.get("source"), origin(node)
        is_users = (
            source is not None
            and target_name(source) == "clone"
            and "memory_format" not in source.kwargs
            and compat.storage(example(source)) not in edited
        )
        if is_users and argument.op == "placeholder" and numel(node) <= numel(argument):
            node.target = snapshot
