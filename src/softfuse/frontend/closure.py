"""The nodes of an ATen graph that can be reached from some others."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from torch import fx


def closure(nodes: Iterable[fx.Node], neighbours: Callable[[fx.Node], Iterable[fx.Node]]) -> set[fx.Node]:
    """These, their neighbours, and so on."""
    found = set(waiting := list(nodes))
    while waiting:
        waiting += (new := set(neighbours(waiting.pop())) - found)
        found |= new
    return found
