"""Decides which rank computes which block of a pair of sharded axes, and in which round."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple


class Task(NamedTuple):
    """The spans and their owners are those of the pair's two axes. The worker is one of the owners."""

    worker: int
    owners: tuple[int, int]
    spans: tuple[range, range]

    @property
    def away(self) -> int:
        """The side that must travel."""
        return int(self.owners[0] == self.worker)


def rounds(spans: Sequence[tuple[range, range]], cost: Callable[[range, range], float]) -> list[list[Task]]:
    """Each rank has its `spans`, and starts with the block of those. In a round it has at most one other.

    Blocks that cost nothing are left out. The first side stays at home, unless sending half or all of it evens out
    the work, as it does under a causal mask.
    """
    ranks = len(spans)
    loads = [sum(cost(own[0], other[1]) for other in spans) for own in spans]
    live = [(a, b) for a, b in itertools.permutations(range(ranks), 2) if cost(spans[a][0], spans[b][1])]
    sent = dict.fromkeys(live, 0)  # halves

    def cut(block: tuple[int, int], halves: int) -> tuple[range, range]:
        whole = spans[block[0]][0]
        at = len(whole) * (2 - halves) // 2
        return whole[:at], whole[at:]

    def gain(block: tuple[int, int]) -> tuple[float, float]:
        before, after = (cost(cut(block, halves)[1], spans[block[1]][1]) for halves in (sent[block], sent[block] + 1))
        moved = after - before
        return moved * (loads[block[0]] - loads[block[1]] - moved), moved

    least = 0.002 * (sum(loads) / ranks) ** 2  # less than this is not worth a message
    while (block := max((x for x in live if sent[x] < 2), key=gain, default=None)) and gain(block)[0] > least:
        moved = gain(block)[1]
        loads[block[0]], loads[block[1]], sent[block] = (
            loads[block[0]] - moved,
            loads[block[1]] + moved,
            sent[block] + 1,
        )
    queues: list[list[Task]] = [[] for _ in spans]
    for a, b in live:
        for worker, span in zip((a, b), cut((a, b), sent[a, b]), strict=True):
            if span and cost(span, spans[b][1]):
                queues[worker].append(Task(worker, (a, b), (span, spans[b][1])))
    for queue in queues:  # as in a ring, so that no rank is asked by all at once
        queue.sort(key=lambda task: (task.worker - task.owners[task.away]) % ranks)
    return [list(filter(None, tasks)) for tasks in itertools.zip_longest(*queues)]
