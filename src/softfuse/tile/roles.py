"""Deals a kernel's statements out to the producer and the consumers of a pipeline.

The producer finds the live tiles, and hands each over with its matrices and its column terms. A consumer has one flat
loop, and does what a ticket says: where the tile is, and whether it is full.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from softfuse.ir.affine import affine
from softfuse.ir.axes import Axis, Dim
from softfuse.ir.nodes import FLOAT, LIKELY, Node, const, load, make
from softfuse.ir.transform import replace, walk
from softfuse.plan.biases import is_bias, is_by_offset
from softfuse.plan.hopper import Pipeline, Unfit
from softfuse.tile.folding import Folder
from softfuse.tile.integers import DIVISIONS, INT32, power_of_two_divisor
from softfuse.tile.statements import (
    Kernel,
    Let,
    Loop,
    Product,
    Statement,
    Store,
    Visit,
    downstream,
    is_slow,
    layout,
    reads,
    writes,
)


class Level(NamedTuple):
    """One of the loops around the tiles, and what it does before the next."""

    axis: Axis
    statements: list[Statement]


class Work(NamedTuple):
    """What a consumer does between a tile's products. A product stands in it where its operands are ready.

    `loads` are under way while the scores are multiplied. `early` turns the first scores into `carried`, while the
    others are still being multiplied.
    """

    loads: list[Statement]
    early: list[Statement]
    carried: Node | None
    rest: list[Statement]

    @property
    def statements(self) -> list[Statement]:
        return [*self.loads, *self.early, *self.rest]


class Works(NamedTuple):
    """For each kind of tile. That at an edge would serve for all."""

    at_edge: Work
    masked: Work
    full: Work


@dataclass(frozen=True)
class Roles:
    rows: Axis
    columns: Axis
    passes: Axis | None
    kind: Node | None
    has_masks: bool  # which a full tile does without
    resident: list[Let]  # matrices that are loaded once
    streamed: list[Let]  # and those that are loaded for each tile
    biases: dict[Let, Dim]  # which are loaded for each tile too, each with the axes of its descriptor
    masks: list[Let]  # those of them that a full tile does without
    staged: list[Node]  # the column terms
    published: list[Node]  # what the producer must be told about the rows
    looks_blindly: bool  # whether its first pass does without
    aliases: dict[Node, Node]  # for a variable of the full tile, the same in the partial one
    # The producer:
    survey: list[Statement]
    levels: list[Level]
    staging: list[Statement]
    inaccurate: Node | None  # the columns that send a tile the way of one at an edge
    # A consumer:
    before: list[Statement]
    scores: list[Product]  # those with one target are the pieces of one product
    works: Works
    sums: list[Product]
    cleared: set[Node]  # the sums that start again from 0, even if infinite, where their factor is 0
    additions: dict[Node, Store]  # for the sums that are added to memory
    after: list[Statement]

    @property
    def matrices(self) -> list[Let]:
        return [*self.resident, *self.streamed]

    @property
    def in_registers(self) -> set[Node]:
        """What a consumer reads, other than as the matrices of a product."""
        works = (x for work in self.works for x in work.statements)
        return {x for statement in (*self.before, *works) for x in _inputs(statement)}

    @property
    def edges(self) -> list[Axis]:
        """The axes whose ragged ends only a tile at an edge need mind."""
        by_offset = any(isinstance(x, Let) and is_by_offset(x.value) for x in self.works.at_edge.loads)
        return [self.columns, self.rows] if self.additions or by_offset else [self.columns]

    @property
    def outer(self) -> list[Axis]:
        """The streamed axes but the columns."""
        return [level.axis for level in self.levels if not self.kind or level.axis not in layout(self.kind)]


def assign_roles(kernel: Kernel, pipeline: Pipeline, folds_exponents: bool) -> Roles:
    before, levels, innermost, after = _unnested(kernel.body)
    rows, columns, passes = kernel.grid[-1], innermost.axis, kernel.passes
    between = [x for level in levels for x in level.statements]
    if not all(isinstance(x, Let | Store) for x in (*before, *between, *after)):
        raise Unfit("has a product or a loop outside its tiles")
    kind, partial, full, aliases = _bodies(innermost)
    state = {*_written(partial)}.intersection(_written(before))
    scores, sums, additions = _products(partial, state, columns)
    clearings = [x for x in partial if isinstance(x, Let) and x.target in _written(sums)]
    assert all(x.value.op == "where" and x.value.args[2] is x.target for x in clearings), "which a consumer does itself"
    cleared = {x.target for x in clearings}
    partial, full = (
        [x for x in body if isinstance(x, Product) or cleared.isdisjoint(writes(x))] for body in (partial, full)
    )
    resident, streamed = _matrices(before, partial, [*scores, *sums], columns)
    loads = {load(x.value.attr, x.value.args): x for x in partial if isinstance(x, Let) and is_bias(x.value)}
    biases = {loads[bias]: axes for bias, axes in pipeline.biases if bias in loads}

    terms = [x for x in dict.fromkeys(_column_terms([*partial, *full], state, rows, columns)) if x not in aliases]
    folder = Folder({x: aliases.get(x, x) for x in _with_aliases(terms, aliases)} if folds_exponents else {})
    bodies = [partial, masked := folder.fold(partial), folder.fold(full) if full else masked]
    inaccurate = folder.inaccurate()
    terms += _written(folder.lets)
    given = _with_aliases([*terms, *_written([*resident, *streamed, *biases, *scores])], aliases)
    results = list(dict.fromkeys(_written(scores)))
    first, others = (_with_aliases(own, aliases) for own in (results[:1], results[1:]))
    deferred = _with_aliases([loads[bias].target for bias in pipeline.deferred if bias in loads], aliases)
    works = Works(*(_work([*between, *body], state, given, first, others, deferred) for body in bodies))
    *in_others, in_full = ({aliases.get(x, x) for y in work.statements for x in _inputs(y)} for work in works)
    in_tile, masks = in_full.union(*in_others), [x for x in biases if x.target not in in_full]
    if in_tile.intersection(_written(sums)) or any(len(layout(x)) == 2 and rows not in x.axes for x in in_tile):
        raise Unfit("does elementwise work on the matrices that it streams or adds up")

    staged = [x for x in terms if x in in_tile]
    flags = [inaccurate] if inaccurate else []
    staging = _needed([*partial, *full, *folder.lets, *flags], [*staged, *_written(flags)], stores=False)
    # What needs a whole matrix is left to the consumers, which have the registers for it.
    heavy = state.union(_written(x for x in before if any(len(layout(y)) == 2 for y in reads(x))))
    surveyed = [*filter(None, [kind]), *_read(staging)]
    produced = _needed([*before, *between], surveyed, heavy, stores=False)
    published = [x for x in _read([*produced, *staging]) if x in heavy]
    if any(layout(x) != (rows,) for x in published) or any(len(layout(x)) == 2 for x in _written(produced)):
        raise Unfit("needs whole matrices to find its dead tiles")

    at_first = _needed(_in_first_pass(produced, passes), surveyed, heavy, stores=False)
    looks_blindly = heavy.isdisjoint(_read([*at_first, *staging]))

    after = _needed(after, (), given)
    if not {*_written(resident)}.isdisjoint(_read(after)):
        raise Unfit("reads a matrix after its last tile, when the next task's has taken its place")
    return Roles(
        rows, columns, passes, kind, bool(full), resident, streamed, biases, masks, staged, published, looks_blindly,
        aliases,
        survey=[x for x in (*before, *(levels[0].statements if passes else ())) if x in produced],
        levels=[Level(axis, [x for x in own if x in produced]) for axis, own in levels if axis is not passes],
        staging=staging, inaccurate=inaccurate.target if inaccurate else None,
        before=_needed(before, [*in_tile, *state, *published, *_read(after)], given),
        scores=scores, works=works, sums=sums, cleared=cleared, additions=additions, after=after,
    )  # fmt: skip


def _read(body: Iterable[Statement]) -> list[Node]:
    return list(dict.fromkeys(x for statement in body for x in reads(statement)))


def _written(body: Iterable[Statement]) -> list[Node]:
    return [x for statement in body for x in writes(statement)]


def _with_aliases(variables: list[Node], aliases: dict[Node, Node]) -> set[Node]:
    return {*variables, *(x for x, same in aliases.items() if same in variables)}


def _in_first_pass(body: list[Statement], passes: Axis | None) -> list[Statement]:
    """The same statements, simplified for the first of the passes."""
    known: dict[Node, Node] = {}
    simplified: list[Statement] = []
    for let in body:
        assert isinstance(let, Let)
        known |= {x: const(0, x.dtype) for x in walk([let.value]) if x.op == "index" and x.attr is passes}
        if known and not let.value.over and let.value.op != "load":
            let = Let(let.target, replace([let.value], known)[0])
            known |= {let.target: let.value} if let.value.number is not None else {}
        simplified.append(let)
    return simplified


def _bodies(tiles: Loop | Visit) -> tuple[Node | None, list[Statement], list[Statement], dict[Node, Node]]:
    """The kind of each tile, the bodies for a partial and a full one, and which of their variables are the same."""
    if not all(isinstance(x, Let | Store | Product) for x in tiles.body):
        raise Unfit("has a loop within each tile")
    if isinstance(tiles, Loop):
        return None, list(tiles.body), [], {}
    partial, full = list(tiles.partial), list(tiles.full)
    aliases = _aliases(partial, full)
    shares_products = _product_keys(full, aliases) == _product_keys(partial, {})
    return (tiles.kind, partial, full, aliases) if shares_products else (tiles.kind, partial, [], {})


def _products(
    body: list[Statement], state: set[Node], columns: Axis
) -> tuple[list[Product], list[Product], dict[Node, Store]]:
    """Those that give scores, with the most work behind them first; the others; and the stores of those."""
    products = [x for x in body if isinstance(x, Product)]
    scores = sorted((x for x in products if x.target.is_large), key=lambda x: -len(downstream(body, {x.target})))
    sums = [x for x in products if not x.target.is_large]
    additions = {x.value: x for x in body if isinstance(x, Store) and x.value in _written(sums)}
    if any(x.target not in (state if x.depth is columns else additions) for x in sums):
        raise Unfit("works on the result of a second product in each tile")
    return scores, sums, additions


def _matrices(
    before: list[Statement], body: list[Statement], products: list[Product], columns: Axis
) -> tuple[list[Let], list[Let]]:
    """The loads of the products' operands, before the tiles and in them."""
    operands = {side for x in products for side in (x.left, x.right) if not side.is_large}

    def loads(statements: list[Statement]) -> list[Let]:
        lets = [x for x in statements if isinstance(x, Let) and x.target in operands and x.value.op == "load"]
        return [x for x in lets if all(map(affine, x.value.args)) and layout(x.target)[0].long]

    resident, streamed = loads(before), loads(body)
    if len(resident) + len(streamed) < len(operands) or any(columns not in x.target.axes for x in streamed):
        raise Unfit("multiplies a matrix that is not a plain piece of a tensor")
    return resident, streamed


def _unnested(body: Sequence[Statement]) -> tuple[list[Statement], list[Level], Loop | Visit, list[Statement]]:
    def has_tiles(x: Statement) -> bool:
        return isinstance(x, Loop | Visit) and (x.axis.long or any(map(has_tiles, x.body)))

    at, loop = next((at, x) for at, x in enumerate(body) if isinstance(x, Loop) and has_tiles(x))
    levels, innermost = [], loop
    while not innermost.axis.long:
        *own, inner = innermost.body
        assert isinstance(inner, Loop | Visit)
        levels.append(Level(innermost.axis, own))
        innermost = inner  # type: ignore[assignment]
    return list(body[:at]), levels, innermost, list(body[at + 1 :])


def _meanings(body: Iterable[Statement]) -> dict[Node, Node]:
    """Each variable as one expression of what is defined outside."""
    found: dict[Node, Node] = {}

    def written_out(root: Node) -> Node:
        new: dict[Node, Node] = {}
        for node in walk([root]):
            new[node] = found.get(node) or make(node.op, tuple(map(new.__getitem__, node.args)), node.dtype, node.attr)
        return new[root]

    for x in body:
        if isinstance(x, Let):
            found[x.target] = make("let", (written_out(x.value),), x.target.dtype, layout(x.target))
        elif isinstance(x, Product) and x.target.is_large:
            terms = (x.left, x.right, x.target) if x.keep else (x.left, x.right)
            found[x.target] = make("product", tuple(map(written_out, terms)), x.target.dtype, x.depth)
    return found


def _aliases(partial: list[Statement], full: list[Statement]) -> dict[Node, Node]:
    first = {meaning: x for x, meaning in reversed(_meanings(partial).items())}
    own = _written(partial)
    return {x: first[meaning] for x, meaning in _meanings(full).items() if meaning in first and x not in own}


def _product_keys(body: list[Statement], aliases: dict[Node, Node]) -> tuple[set[Node], list[tuple]]:
    """The two bodies can share their products if these are equal."""
    products = [x for x in body if isinstance(x, Product)]
    places = {x.value: x.place for x in body if isinstance(x, Store)}
    sums = [
        (places.get(x.target, x.target), aliases.get(x.right, x.right), bool(x.factor))
        for x in products
        if not x.target.is_large
    ]
    return {aliases.get(x.target, x.target) for x in products if x.target.is_large}, sums


def _inputs(statement: Statement) -> list[Node]:
    """What is read from registers."""
    if not isinstance(statement, Product):
        return reads(statement)
    return [x for x in (statement.left, statement.keep) if x and x.op == "var"]


def _column_terms(body: list[Statement], state: set[Node], rows: Axis, columns: Axis) -> list[Node]:
    """The vectors along the columns that are costly to find, and come from nothing that has rows."""
    lets = [x for x in body if isinstance(x, Let) and layout(x.target) == (columns,)]
    loaded = downstream(body, {x.target for x in lets if x.value.op in ("load", "cast") or _is_costly(x.value)})
    with_rows = downstream(body, {x for x in _read(body) if len(layout(x)) == 2 or x in state})
    terms = (x for x in lets if x.target in loaded - with_rows and rows not in x.value.over)
    return [x.target for x in terms if x.value.attr != LIKELY]  # which is as quick to find from its mask as to read


def _is_costly(value: Node) -> bool:
    def is_long_division(node: Node) -> bool:
        return node.op in DIVISIONS and node.dtype == INT32 and not power_of_two_divisor(node)

    return any(x.op == "scramble" or x.is_approximate or is_long_division(x) for x in walk([value]))


def _needed(
    body: list[Statement], wanted: Iterable[Node], given: Collection[Node] = (), stores: bool = True
) -> list[Statement]:
    """The statements that lead to these variables, and to memory."""
    wanted, kept = set(wanted), []
    for statement in reversed(body):
        if stores if isinstance(statement, Store) else any(x in wanted and x not in given for x in writes(statement)):
            kept.append(statement)
            wanted.update(_inputs(statement))
    return kept[::-1]


def _work(
    body: list[Statement], state: set[Node], given: set[Node], first: set[Node], others: set[Node], deferred: set[Node]
) -> Work:
    """`first` and `others` are the variables that hold scores."""
    sums = {x.target for x in body if isinstance(x, Product) and not x.target.is_large}
    body = _needed([x for x in body if not (isinstance(x, Store) and x.value in sums)], state | sums, given)
    behind = downstream(body, state | first | others | deferred)
    tiles = [x.target for x in body if isinstance(x, Let) and x.value.op == "load" and x.target.is_large]
    loads = _needed(body, [x for x in tiles if x not in behind], given, stores=False)
    given = given.union(x for x in _written(loads) if x.is_large)  # a vector is found again, for each slice
    body = _needed(body, state | sums, given)
    reduced = {x.target for x in body if isinstance(x, Let) and x.value.over}
    free = downstream(body, first) - downstream(body, others | reduced | deferred) if others else set()
    free &= downstream(body, {x.target for x in body if isinstance(x, Let) and is_slow(x)})
    for let in (x for x in reversed(body) if isinstance(x, Let) and x.target in free and x.target.dtype == FLOAT):
        rest = _needed(body, state | sums, given | {let.target})
        if first.isdisjoint(x for statement in rest for x in _inputs(statement)):  # or both would take registers
            return Work(loads, _needed(body, [let.target], given, stores=False), let.target, rest)
    return Work(loads, [], None, body)
