"""Leaves a row's running sum spread over the four threads that share the row, until the last tile.

Adding it up in each tile would take two shuffles, one after the other, just when the next products could start.
"""

from __future__ import annotations

import dataclasses

from softfuse.ir.axes import Axis
from softfuse.ir.nodes import FLOAT, Node, reduce, var
from softfuse.ir.transform import replace, use_counts
from softfuse.tile.roles import Roles, Work, Works
from softfuse.tile.statements import Let, Statement, expressions, layout

LANES = Axis(4, 4)


def with_sums_by_lane(roles: Roles) -> Roles:
    for start in [x for x in roles.before if isinstance(x, Let) and x.value.number == 0]:
        total = start.target
        if (layout(total), total.dtype) != ((roles.rows,), FLOAT) or total in roles.published:
            continue
        if all(updates := [_update(total, work, roles.columns) for work in roles.works]):
            own = dict.fromkeys([total, *(x for update in updates for x in update)])
            spread = {x: var(f"{x.attr.name}_by_lane", (roles.rows, LANES), FLOAT) for x in own}
            roles = dataclasses.replace(
                roles,
                before=[_spread(x, spread) for x in roles.before],
                works=Works(*(work._replace(rest=[_spread(x, spread) for x in work.rest]) for work in roles.works)),
                after=[Let(total, reduce("sum", spread[total], [LANES])), *roles.after],
            )
    return roles


def _update(total: Node, work: Work, columns: Axis) -> tuple[Node, ...]:
    """`new` and `term`, if the tile does `total = new = total * factor + term` and nothing else with the three."""
    values = {x.target: x.value for x in work.rest if isinstance(x, Let)}
    if (new := values.get(total)) not in values or values[new].op != "add":
        return ()
    kept, term = values[new].args
    is_linear = kept is total or (kept.op == "mul" and kept.args[0] is total)
    is_sum = term in values and (values[term].op, values[term].over) == ("sum", {columns})
    uses = use_counts(x for statement in work.statements for x in expressions(statement))
    is_alone = all(uses[x] == 1 for x in (total, new, kept, term))
    return (new, term) if is_linear and is_sum and values[term].args[0].is_large and is_alone else ()


def _spread(statement: Statement, spread: dict[Node, Node]) -> Statement:
    if not isinstance(statement, Let) or statement.target not in spread:
        return statement
    return Let(spread[statement.target], replace([statement.value], spread)[0], statement.label)
