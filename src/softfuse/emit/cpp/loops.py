"""Gathers consecutive statements about tiles of one shape into one loop nest."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from softfuse.emit.arguments import View
from softfuse.ir.axes import Dim
from softfuse.ir.nodes import Node
from softfuse.ir.transform import walk
from softfuse.tile.statements import Kernel, Let, Statement, Store, layout, reads, writes


@dataclass
class Nest:
    axes: Dim
    statements: list[Let | Store]


def is_staged(node: Node, kernel: Kernel) -> bool:
    """Whether a load is a piece of a tensor, which is moved whole and not element by element."""
    return node.op == "load" and not View(node).axes.isdisjoint(kernel.blocks)


def _shape(statement: Statement, kernel: Kernel) -> Dim | None:
    """The axes of the loops that the statement needs, if it works element by element."""
    if isinstance(statement, Store):
        return layout(statement.value) if View(statement.place).gathered else None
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


def statements_of(item: Nest | Statement) -> list[Statement]:
    return list(item.statements) if isinstance(item, Nest) else [item]
