"""Indexes a formula: the positions that are named along each dimension are computed, and PyTorch does the rest."""

from __future__ import annotations

import contextlib
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from softfuse.errors import Unsupported
from softfuse.observe.formulas import Formula


def indexed(formula: Formula, index: Any) -> Tensor:
    items = _one_for_each_dimension(index if isinstance(index, tuple) else (index,), formula.shape)
    slots = [at for at, item in enumerate(items) if item is not None and item is not ...]
    for dim in sorted(range(len(slots)), key=formula.has_maximum_along):
        places, within = _positions(items[slots[dim]], dim, formula.shape[dim])
        # Kernels round a score alike wherever it lies, and PyTorch does not. The maximum needs all of them anyway.
        if not (formula.has_maximum_along(dim) and formula.is_small):
            with contextlib.suppress(Unsupported):
                formula, items[slots[dim]] = formula.part(dim, places), within
    whole = formula.computed()
    return whole[tuple(x.to(whole.device) if isinstance(x, Tensor) else x for x in items)]


def _one_for_each_dimension(index: tuple, shape: torch.Size) -> list[Any]:
    """Lists become tensors, masks become positions, and `...` becomes slices."""
    items = [torch.as_tensor(x, dtype=None if len(x) else torch.long) if _is_listed(x) else x for x in index]
    used = sum(x.ndim if _is_mask(x) else x is not None and x is not ... for x in items)
    if used > len(shape):
        raise IndexError(f"too many indices for a tensor of dimension {len(shape)}")
    if sum(x is ... for x in items) > 1 or any(isinstance(x, bool) or (_is_mask(x) and not x.ndim) for x in items):
        raise IndexError("an index of a LazyTensor may have one `...`, and no single boolean")
    spelled: list[Any] = []
    for item in items:
        dim = sum(x is not None and x is not ... for x in spelled)
        if _is_mask(item) and item.shape != shape[dim : dim + item.ndim]:
            raise IndexError(f"a mask of shape {list(item.shape)} does not match dimension {dim} of {list(shape)}")
        if item is ...:  # even an empty one keeps the tensors on its two sides apart
            spelled += [slice(None)] * (len(shape) - used) or [...]
        else:
            spelled += item.nonzero(as_tuple=True) if _is_mask(item) else [item]
    return spelled


def _is_listed(item: Any) -> bool:
    return isinstance(item, list | tuple | range) or (isinstance(item, np.ndarray) and item.ndim > 0)


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8)


def _positions(item: Any, dim: int, size: int) -> tuple[range | Tensor, Any]:
    """The positions to compute, and the index that then gives the result."""
    if isinstance(item, slice):
        if (places := range(size)[item]).step < 0:
            raise ValueError("step must be greater than zero")
        return places, slice(None)
    if isinstance(item, Tensor) and item.is_floating_point():
        raise IndexError("tensors used as indices must hold integers or booleans")
    at = item.long() if isinstance(item, Tensor) else torch.tensor(operator.index(item))
    if (outside := at[(at < -size) | (at >= size)]).numel():
        raise IndexError(f"index {int(outside[0])} is out of bounds for dimension {dim} with size {size}")
    places, within = torch.unique(at % size, return_inverse=True)
    return places, within if at.ndim else 0
