"""The tile IR: what one block of a kernel does, as statements about tiles.

A tile variable is a `var` node with at most two axes, in the order of its layout. Expressions are IR nodes
over such variables. Lanes past the end of an axis hold anything, and must never reach a result.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from softfuse.ir.axes import Axis, Dim, Symbols, evaluate
from softfuse.ir.nodes import Label, Node
from softfuse.ir.transform import walk
from softfuse.plan.ranges import Summary


@dataclass(frozen=True, eq=False)
class Let:
    """target = value. A load, a reduction, a take or a scan along the tile is the whole of its value."""

    target: Node
    value: Node
    label: Label | None = None


@dataclass(frozen=True, eq=False)
class Product:
    """target = target * keep + sum over `depth` of left * right. Without `keep`, only the sum.

    With two `limbs`, `left` is rounded to the dtype of `right`, and what that takes from it is multiplied too.
    """

    target: Node
    left: Node
    right: Node
    depth: Axis
    keep: Node | None = None
    label: Label | None = None
    limbs: int = 1

    @property
    def factor(self) -> Node | None:
        """`keep`, if that is a variable."""
        return self.keep if self.keep and self.keep.op == "var" else None


@dataclass(frozen=True, eq=False)
class Store:
    """Write or add a variable to the elements that the `load` node `place` would read."""

    place: Node
    value: Node
    add: bool = False


@dataclass(frozen=True, eq=False)
class Loop:
    """Over the blocks of a tile axis, or the positions of any other."""

    axis: Axis
    body: tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class Visit:
    """Run the blocks of `axis` that `kind` lists, each by the body for its kind. Without `full`, `partial` serves."""

    axis: Axis
    kind: Node
    partial: tuple[Statement, ...]
    full: tuple[Statement, ...]

    @property
    def body(self) -> tuple[Statement, ...]:
        return self.partial + self.full


@dataclass(frozen=True, eq=False)
class Strip:
    """Run `body` on the `height` rows of the block that `number` picks, from their first `live` column to the last."""

    rows: Axis
    height: int
    number: Axis
    live: Node
    body: tuple[Statement, ...]


Statement: TypeAlias = Let | Product | Store | Loop | Visit | Strip


@dataclass(frozen=True, eq=False)
class Kernel:
    """`blocks` has the tile's extent along each tile axis. `sizes` has the sizes that the kernel is built for.

    `counters` gives some tile axes another axis, whose position is the number of their current block.
    A task is one position of `owned` and one `part`. It runs every `part.size`-th position of `grid`.
    """

    owned: Dim
    part: Axis
    grid: Dim
    blocks: Mapping[Axis, int]
    sizes: Mapping[Axis, int]
    body: tuple[Statement, ...]
    summaries: tuple[Summary, ...]
    counters: Mapping[Axis, Axis]
    rows_last: bool
    passes: Axis | None  # of the outermost loop, if dead tiles get a second look
    keeps_ties: bool

    @property
    def batch(self) -> Dim:
        """The axes at one position of which a block works."""
        return tuple(axis for axis in (*self.owned, *self.grid) if axis not in self.blocks)

    @cached_property
    def loads(self) -> list[Let]:
        return [x for x in every_statement(self.body) if isinstance(x, Let) and x.value.op == "load"]

    @cached_property
    def places(self) -> set[Node]:
        """Where it reads or writes."""
        stored = (x.place for x in every_statement(self.body) if isinstance(x, Store) and x.place.op == "load")
        return {*stored, *(x.value for x in self.loads)}

    def tasks(self, symbols: Symbols) -> int:
        """On a GPU, which has one for each position of `grid` too."""
        return math.prod(-(-evaluate(x.size, symbols) // self.blocks.get(x, 1)) for x in (*self.owned, *self.grid))

    def tile_axes(self, node: Node) -> frozenset[Axis]:
        return node.axes.intersection(self.blocks)


def layout(variable: Node) -> Dim:
    return variable.attr.axes


def is_laid_out_for(target: Node, value: Node) -> bool:
    """Elementwise work spans two axes at most, and transposes nothing."""
    axes = layout(target)
    if value.op in ("load", "take"):
        return len(axes) <= 2
    tiles = {layout(x) for x in walk([value]) if x.op == "var" and len(layout(x)) == 2}
    return len(tiles) <= 1 and len(axes) <= 2 and (bool(value.over) or tiles <= {axes})


def is_slow(let: Let) -> bool:
    return let.target.is_large and any(x.is_approximate for x in walk([let.value]))


def every_statement(body: Iterable[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, Loop | Visit | Strip):
            yield from every_statement(statement.body)


def expressions(statement: Statement) -> tuple[Node, ...]:
    match statement:
        case Let():
            return (statement.value,)
        case Product():
            return (statement.left, statement.right, *((statement.keep, statement.target) if statement.keep else ()))
        case Store():
            return (statement.place, statement.value)
        case Visit():
            return (statement.kind,)
        case Strip():
            return (statement.live,)
    return ()


def reads(statement: Statement) -> list[Node]:
    roots = [x for inner in every_statement([statement]) for x in expressions(inner)]
    return [node for node in walk(roots) if node.op == "var"]


def writes(statement: Statement) -> list[Node]:
    return list(dict.fromkeys(x.target for x in every_statement([statement]) if isinstance(x, Let | Product)))


def downstream(body: Iterable[Statement], sources: set[Node]) -> set[Node]:
    """These variables, and those that are made from them."""
    for statement in body:
        if not sources.isdisjoint(reads(statement)):
            sources = sources.union(writes(statement))
    return sources
