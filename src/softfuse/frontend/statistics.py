"""Decides where a statistic of rows leaves its region, because it would otherwise be found again.

A look-up would find it for each position that is asked for. Beside its own stored copy, a second region would find it,
and round it otherwise.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from torch import Tensor, fx

from softfuse import compat
from softfuse.frontend.seeds import FARTHEST, is_float, kind

if TYPE_CHECKING:
    from softfuse.frontend.lower import Tracked


class Statistics:
    """`tracked` grows as the graph is lowered."""

    def __init__(self, tracked: Mapping[fx.Node, Tracked]) -> None:
        self.tracked = tracked
        self._outcomes: dict[fx.Node, frozenset[fx.Node]] = {}  # what PyTorch makes of stored ones, with their seeds

    def note(self, node: fx.Node) -> None:
        """Each node in turn, once it has been lowered or left to PyTorch."""
        given = (self.tracked[x] for x in node.all_input_nodes if x in self.tracked)
        seeds = self._seeds_behind(node).union(*(x.seeds for x in given if not x.has_features))
        results = compat.tree_leaves(node.meta.get("val")) if seeds and node not in self.tracked else ()
        if any(isinstance(x, Tensor) and x.is_floating_point() for x in results):
            self._outcomes[node] = seeds

    def are_stored_for(self, node: fx.Node, sources: Mapping[fx.Node, Tracked]) -> bool:
        is_looked_up = kind(node) == "lookup" and node.args[0] in sources
        stored = self._seeds_behind(node)
        meets_stored = any(x.seeds & stored for x in sources.values())
        return (is_looked_up or meets_stored) and not self._is_compared_with_scores(node)

    def _seeds_behind(self, node: fx.Node) -> frozenset[fx.Node]:
        return frozenset().union(*(self._outcomes.get(x, ()) for x in node.all_input_nodes))

    def _is_compared_with_scores(self, node: fx.Node) -> bool:
        """Through elementwise work alone. It must then have their last bits."""
        has_met = {node: False}
        for later in itertools.islice(_after(node), FARTHEST):
            met = [has_met[x] for x in later.all_input_nodes if x in has_met]
            if met and kind(later) in ("view", "move", "pointwise"):
                scores = (x in self.tracked and self.tracked[x].is_large for x in later.all_input_nodes)
                has_met[later] = any(met) or any(scores)
                if has_met[later] and not is_float(later):
                    return True
        return False


def _after(node: fx.Node) -> Iterator[fx.Node]:
    while (node := node.next).op != "output":
        yield node
