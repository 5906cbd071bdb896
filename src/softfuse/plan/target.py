"""What the planner knows about a back end."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    # Few threads can each keep partial sums of a whole output, so one sweep serves both long axes.
    keeps_partials: bool
    # Matrix products take half-precision operands as they are.
    multiplies_halves: bool
    # Vectors run along rows, which makes reductions over columns vertical.
    rows_last: bool


CPU = Target(keeps_partials=True, multiplies_halves=False, rows_last=True)
GPU = Target(keeps_partials=False, multiplies_halves=True, rows_last=False)
