"""Takes the scores at ranked positions from the chunk that was ranked. A kernel would need a sweep for each rank."""

from __future__ import annotations

from collections.abc import Sequence

from softfuse.ir.nodes import Node, index, take
from softfuse.ir.transform import frontier, walk
from softfuse.plan.grouping import Group, needs_sweep
from softfuse.plan.sweep import whole_axes


def taken_at_ranks(roots: Sequence[Node], group: Group) -> dict[Node, Node]:
    """sum_j(where(j == r[a], x_j, 0)) = x[r][a], for the rankings r of this group."""
    table = {}
    for node in walk(roots) if any(x.op == "ranking" for x in group.owned) else ():
        if node.op != "sum" or node.over != {group.columns} or node.args[0].op != "where":
            continue
        (hit, x, otherwise), column = node.args[0].args, index(group.columns)
        if hit.op != "eq" or column not in hit.args or otherwise.number != 0:
            continue
        place = hit.args[hit.args[0] is column]
        if place.op != "take" or place.args[0].op != "ranking" or place.args[0] not in group.owned:
            continue
        (ranking, rank), (ranks,) = place.args, place.over
        is_at_hand = x.is_large and x.axes <= group.space and not frontier([x], needs_sweep)
        if is_at_hand and whole_axes([x]) <= {group.columns} and group.columns not in rank.axes:
            table[node] = take(take(x, group.columns, ranking), ranks, rank)
    return table
