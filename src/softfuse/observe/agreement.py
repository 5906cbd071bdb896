"""The numerical contract, as a judgement on one tensor."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

# The error of a few numbers can be small by chance.
_FEW, _LUCK = 100, 8
_FAR = 0.1


class Agreement(NamedTuple):
    """Errors are norms of the difference from float64, relative to its norm. For integers, the share that differ."""

    name: str
    error: float
    eager_error: float
    ok: bool
    remark: str = ""


def judge(name: str, found: Iterable[Tensor], precision: float) -> Agreement:
    """`found` has softfuse's tensor, eager's, and that of float64."""
    ours, eager, truth = (x.detach() for x in found)
    if (ours.shape, ours.dtype) != (eager.shape, eager.dtype):
        return Agreement(name, torch.nan, torch.nan, False, "its shape or dtype is not eager's")
    if not ours.is_floating_point():
        error, eager_error = (float((x != truth).sum()) / max(1, x.numel()) for x in (ours, eager))
        return Agreement(name, error, eager_error, error <= 2 * eager_error + 1e-4)
    finite = ours.isfinite() & eager.isfinite() & truth.isfinite()
    size = float(truth[finite].norm()) or max(truth.numel(), 1) ** 0.5
    error, eager_error = (float((x.double() - truth)[finite].norm()) / size for x in (ours, eager))
    floor = (1e-12 if precision < 1e-10 else max(1e-5, precision / 2)) * (_LUCK if truth.numel() < _FEW else 1)
    is_noise = eager_error > 1  # as is a gradient that is 0 in exact arithmetic
    ok = error <= 3 * eager_error * (_LUCK if is_noise else 1) + floor
    if (~ours.isfinite() & eager.isfinite()).any():
        return Agreement(name, error, eager_error, False, "NaN or infinity where eager has none")
    if ours.isnan().any() or (name.endswith(".grad") and ours.isinf().any()):
        return Agreement(name, error, eager_error, False, "NaN or infinity, in eager too")
    if not name.endswith(".grad") and min(eager_error, float((ours - eager)[finite].double().norm()) / size) > _FAR:
        return Agreement(name, error, eager_error, False, "eager differs as much: does the call keep a state?")
    if (ours.isfinite() & ~eager.isfinite()).any():
        return Agreement(name, error, eager_error, ok, "eager has NaN or infinity that softfuse has not")
    return Agreement(name, error, eager_error, ok, "" if ok else "too far from float64")
