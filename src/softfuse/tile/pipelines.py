"""Writes a sweep as the statements of a pipeline, with the shortcuts that its region allows."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from softfuse.algebra.lagging import only_scales_exponentials, with_lagging_pivots
from softfuse.ir.axes import Axis
from softfuse.plan.hopper import Pipeline
from softfuse.plan.sweep import Sweep
from softfuse.plan.target import HOPPER
from softfuse.tile.build import build_kernel
from softfuse.tile.lane_sums import with_sums_by_lane
from softfuse.tile.roles import Roles, assign_roles
from softfuse.tile.statements import Kernel


def tile_pipeline(sweep: Sweep, pipeline: Pipeline, sizes: Mapping[Axis, int], limit: int) -> tuple[Kernel, Roles]:
    # A gradient may subtract from weights that the region itself only sums, as that of a cross entropy does.
    folds_exponents = sweep.plain_weights and only_scales_exponentials(sweep.program.values)
    if sweep.plain_weights:
        sweep = dataclasses.replace(sweep, recurrence=with_lagging_pivots(sweep.recurrence))
    kernel = build_kernel(sweep, HOPPER, pipeline.blocks, sizes, limit)
    return kernel, with_sums_by_lane(assign_roles(kernel, pipeline, folds_exponents))
