"""Decides where a statistic of rows leaves its region, because it would otherwise be found again.

A look-up would find it for each position that is asked for. Beside its own stored copy, a second region would find it,
and round it otherwise. A stored one may be a score, so scores that meet it are rounded as it was.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from torch import Tensor, fx

from softfuse import compat
from softfuse.frontend.lowered import Tracked
from softfuse.frontend.seeds import kind


class Statistics:
    """`tracked` grows as the graph is lowered."""

    def __init__(self, tracked: Mapping[fx.Node, Tracked]) -> None:
        self.tracked = tracked
        self._outcomes: dict[fx.Node, frozenset[fx.Node]] = {}  # what PyTorch makes of stored ones, with their seeds

    def note(self, node: fx.Node) -> None:
        """Each node in turn, once it has been lowered or left to PyTorch."""
        seeds = self.seeds_behind(node.all_input_nodes)
        results = compat.tree_leaves(node.meta.get("val")) if seeds and node not in self.tracked else ()
        if any(isinstance(x, Tensor) and x.is_floating_point() for x in results):
            self._outcomes[node] = seeds

    def are_stored_for(self, node: fx.Node, sources: Mapping[fx.Node, Tracked]) -> bool:
        is_looked_up = kind(node) == "lookup" and node.args[0] in sources
        return is_looked_up or bool(self.met_again(node, sources))

    def met_again(self, node: fx.Node, sources: Mapping[fx.Node, Tracked]) -> frozenset[fx.Node]:
        """The seeds whose values meet here with something that was made of their stored statistics."""
        stored = self.seeds_behind(x for x in node.all_input_nodes if x not in self.tracked)
        return stored & frozenset().union(*(x.seeds for x in sources.values()))

    def seeds_behind(self, nodes: Iterable[fx.Node]) -> frozenset[fx.Node]:
        """Those whose scores or statistics they are, or are made of."""
        found = set[fx.Node]()
        for node in nodes:
            own = self.tracked.get(node)
            found.update(own.seeds if own and not own.has_features else self._outcomes.get(node, ()))
        return frozenset(found)
