"""Gathers consecutive statements about tiles of one shape into one loop nest."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from softfuse.emit.arguments import view_of
from softfuse.ir.axes import Dim
from softfuse.ir.nodes import FLOAT, Node
from softfuse.ir.transform import walk
from softfuse.tile.statements import Kernel, Let, Product, Statement, Store, expressions, layout, reads, writes


@dataclass
class Nest:
    axes: Dim
    statements: list[Let | Store]
    product: Product | None = None  # whose results the nest takes from their registers

    @property
    def cost(self) -> int:
        """About how many instructions one vector takes."""
        nodes = walk(root for statement in self.statements for root in expressions(statement))
        return sum(50 if x.op == "load" else 15 if x.is_approximate else bool(x.args) for x in nodes)


class Accumulation(NamedTuple):
    """A product that is only added to a tensor."""

    product: Product
    store: Store


Item: TypeAlias = Nest | Accumulation | Statement

# An epilogue is unrolled 44 times, so a longer one costs more to compile than it saves.
LONGEST_UNROLLED = 40


def is_staged(node: Node, kernel: Kernel) -> bool:
    """Whether a load is a piece of a tensor, which is moved whole and not element by element."""
    return node.op == "load" and not view_of(node).axes.isdisjoint(kernel.blocks)


def _shape(statement: Statement, kernel: Kernel) -> Dim | None:
    """The axes of the loops that the statement needs, if it works element by element."""
    if isinstance(statement, Store):
        return layout(statement.value) if view_of(statement.place).gathered else None
    if not isinstance(statement, Let) or is_staged(statement.value, kernel) or statement.value.op in ("scan", "take"):
        return None
    if not statement.value.over:
        return layout(statement.target)
    axes = (*layout(statement.target), *statement.value.over)
    layouts = (layout(x) for x in walk([statement.value]) if x.op == "var" and len(layout(x)) == len(axes))
    # Rows are last in every layout that has them, or else first.
    return next(layouts, tuple(sorted(axes, key=lambda axis: (axis is kernel.grid[-1]) == kernel.rows_last)))


def nests(body: Iterable[Statement], kernel: Kernel) -> list[Nest | Statement]:
    """A statement that does not depend on an open nest moves ahead of it, so that the nest can go on."""
    done: list[Nest | Statement] = []
    for statement in body:
        shape, last = _shape(statement, kernel), done[-1] if done else None
        item = statement if shape is None else Nest(shape, [statement])  # type: ignore[list-item]
        if not isinstance(last, Nest):
            done.append(item)
            continue
        written = {x for earlier in last.statements for x in writes(earlier)}
        read = {x for earlier in last.statements for x in reads(earlier)}
        reduced = {x for x in written if layout(x) != last.axes}
        if isinstance(item, Nest) and shape == last.axes and reduced.isdisjoint(reads(statement)):
            last.statements += item.statements
        elif (
            len(last.axes) == 2
            and written.isdisjoint(reads(statement))
            and (written | read).isdisjoint(writes(statement))
        ):
            done.insert(-1, item)
        else:
            done.append(item)
    return done


def with_epilogues(items: list[Nest | Statement], uses: Mapping[Node, int], is_rare: bool) -> list[Item]:
    """Joins a product to the nest or the store that follows it. For rare tiles, an epilogue is not worth building."""
    done: list[Item] = []
    for item in items:
        at = next((at for at in reversed(range(len(done))) if _feeds(done[at], item)), None)
        product = None if at is None else done[at]
        if not isinstance(product, Product) or not all(_may_pass(product, x) for x in done[(at or 0) + 1 :]):
            done.append(item)
        elif isinstance(item, Nest) and not is_rare and _is_epilogue(item, product):
            done.remove(product)
            done.append(Nest(item.axes, item.statements, product))
        elif isinstance(item, Store) and item.add and uses[product.target] == 2:
            done.remove(product)
            done.append(Accumulation(product, item))
        else:
            done.append(item)
    return done


def _feeds(earlier: Item, item: Item) -> bool:
    is_new = isinstance(earlier, Product) and earlier.keep is None
    return is_new and any(earlier.target in reads(x) for x in statements_of(item))  # type: ignore[union-attr]


def _may_pass(product: Product, item: Item) -> bool:
    return all(product.target not in reads(x) and {*reads(product)}.isdisjoint(writes(x)) for x in statements_of(item))


def _is_epilogue(nest: Nest, product: Product) -> bool:
    if (
        nest.axes != layout(product.target)
        or product.target.dtype != FLOAT
        or not all(isinstance(x, Let) for x in nest.statements)
    ):
        return False
    along_lanes = any(nest.axes[-1] in x.over for statement in nest.statements for x in expressions(statement))
    return nest.cost <= LONGEST_UNROLLED and not along_lanes


def statements_of(item: Item) -> list[Statement]:
    if isinstance(item, Nest):
        return [*filter(None, [item.product]), *item.statements]
    return list(item) if isinstance(item, Accumulation) else [item]
