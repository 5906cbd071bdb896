"""Gathers elementwise statements into chains, which a GPU thread finishes for one score before it starts the next.

Triton otherwise does each op for all of a thread's scores, and ptxas keeps much of that order. A value that two ops
read then takes a register for each score.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from softfuse.ir.nodes import Node
from softfuse.ir.ops import OPS
from softfuse.ir.transform import walk
from softfuse.tile.statements import (
    Kernel,
    Let,
    Product,
    Statement,
    Store,
    every_statement,
    expressions,
    layout,
    reads,
    writes,
)


class Chain(NamedTuple):
    lets: tuple[Let, ...]

    @property
    def inputs(self) -> list[Node]:
        """The leaves of its formulas that it has not found itself."""
        found: dict[Node, bool] = {}
        for let in self.lets:
            found |= {x: True for x in walk([let.value]) if not x.args and x not in found}
            found.setdefault(let.target, False)
        return [x for x, is_given in found.items() if is_given]

    def outputs(self, kernel: Kernel) -> list[Node]:
        others = (x for x in every_statement(kernel.body) if x not in self.lets)
        wanted = set(walk(x for statement in others for x in expressions(statement)))
        return [x.target for x in self.lets if x.target in wanted or x is self.lets[-1]]


def in_chains(body: Iterable[Statement]) -> Iterator[Statement | Chain]:
    """A statement between two links goes ahead of their chain if it can, and else behind it."""
    body = list(body)
    subscripts = _behind_subscripts(body)
    while body:
        links, behind, end = _first_chain(body, subscripts)
        if _is_worth_it(links):
            yield from (x for x in body[:end] if x not in links and x not in behind)
            yield Chain(tuple(links))
            body = [*behind, *body[end:]]
        else:
            yield from body[:end]
            body = body[end:]


def _behind_subscripts(body: list[Statement]) -> set[Node]:
    """In one chain with the scores, these would seem to wait for the product. Triton then cannot pipeline the loop."""
    found: set[Node] = set()
    for let in (x for x in reversed(body) if isinstance(x, Let)):
        if let.value.op == "load" or let.target in found:
            found.update(reads(let))
    return found


def _first_chain(body: list[Statement], subscripts: set[Node]) -> tuple[list[Let], list[Statement], int]:
    """Its links, the statements between them that must wait for it, and where it ends."""
    links: list[Let] = []
    behind: list[Statement] = []
    for statement in body:
        if isinstance(statement, Let) and _is_link(statement):
            kinds = {(layout(x.target), x.target in subscripts) for x in (*links[:1], statement)}
            if _must_follow(statement, behind) or len(kinds) > 1:
                break
            links.append(statement)
        elif links and isinstance(statement, Let) and statement.value.over and links[-1].target in reads(statement):
            break  # or its terms would wait in registers, beside the results of later links
        elif links and (not isinstance(statement, Let) or _must_follow(statement, [*links, *behind])):
            behind.append(statement)
    end = body.index(links[-1]) + 1 if links else len(body)
    return links, [x for x in behind if x in body[:end]], end


def _is_link(let: Let) -> bool:
    axes, nodes = layout(let.target), walk([let.value])
    is_formula = all(x.op in OPS or x.op in ("cast", "narrow") for x in nodes if x.args)
    return is_formula and len(axes) == 2 and let.target.is_large and let.value.axes.issuperset(axes)


def _must_follow(let: Let, earlier: Sequence[Statement]) -> bool:
    """Memory is not tracked, so nothing passes a loop, and no load passes a store."""
    used = {let.target, *reads(let)}
    return any(
        not isinstance(x, Let | Product | Store)
        or (isinstance(x, Store) and let.value.op == "load")
        or not used.isdisjoint(writes(x))
        or let.target in reads(x)
        for x in earlier
    )


def _is_worth_it(links: list[Let]) -> bool:
    """ptxas finds a good order itself for a formula of single instructions that reads at most one value twice."""
    nodes = [x for x in walk(x.value for x in links) if x.is_large]
    readers = Counter(x for node in nodes for x in set(node.args) if x.is_large and x.dtype.is_floating_point)
    return sum(count > 1 for count in readers.values()) > 1 or any(x.is_routine for x in nodes)
