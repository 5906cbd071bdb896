"""What the planner knows about a back end."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from softfuse import compat


@dataclass(frozen=True)
class Target:
    # Few threads can each keep partial sums of a whole output, so one sweep serves both long axes.
    keeps_partials: bool
    # Matrix products take half-precision operands as they are.
    multiplies_halves: bool
    # Vectors run along rows, which makes reductions over columns vertical.
    rows_last: bool
    # The half-precision dtypes in which the vendor's GEMM is fast.
    gemm_halves: tuple[torch.dtype, ...]
    # Partial tiles are run in strips of this many rows, each cut to its live columns.
    strip: int | None = None
    # A printed tile's extents must be powers of two, so other features are cut in pieces.
    powers_of_two: bool = False
    # Tiles lie in registers, and not in a cache.
    tiles_in_registers: bool = False
    # It has instructions for the functions that may be rough.
    approximates: bool = False
    # Sweeps are planned for the pipelines of `hopper.py`.
    is_hopper: bool = False
    # One product of a sweep may be added up with atomics, so that a backward pass finds its scores only once.
    shares_products: bool = False
    # Short axes are written out only up to this many of a sweep's products times its large values.
    longest_sweep: float = math.inf
    # A kernel that would compute a score more often than this is slower than PyTorch on chunks.
    most_repeats: int = 16
    # Every sweep must round a score alike: see `ir/ties.py`.
    keeps_ties: bool = False
    # And as another region does, whatever else each of them computes.
    shares_scores: bool = False
    # Exponentials of scores may take shortcuts: see `algebra/lagging.py`.
    plain_weights: bool = False


CPU = Target(True, False, True, (torch.bfloat16,) * bool(compat.has_bfloat16_dot()), strip=16)
GPU = Target(
    keeps_partials=False,
    multiplies_halves=True,
    rows_last=False,
    gemm_halves=(torch.bfloat16, torch.float16),
    powers_of_two=True,
    tiles_in_registers=True,
    approximates=True,
    longest_sweep=3000,  # a longer one has only tiny tiles that spill, and takes Triton minutes
    most_repeats=128,  # an estimate: here a chunk's time goes on launches
)
HOPPER = replace(GPU, is_hopper=True, shares_products=True)
