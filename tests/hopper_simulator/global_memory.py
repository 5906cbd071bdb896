"""Pointers into the storage of CPU tensors."""

import numpy as np
import torch

from .errors import BadAccess
from .tensors import DTYPES, PointerType, Tensor, bfloat16, int1, to_tensor


def pointer_to(tensor: torch.Tensor) -> Tensor:
    dtype = int1 if tensor.dtype is torch.bool else DTYPES[str(tensor.dtype).removeprefix("torch.")]
    storage = torch.empty(0, dtype=torch.uint16 if dtype is bfloat16 else tensor.dtype).set_(tensor.untyped_storage())
    # By DLPack, because .numpy() would forbid resizing the storage for ever.
    return Tensor(np.int64(tensor.storage_offset()), PointerType(dtype, np.from_dlpack(storage)))


def select(pointer: Tensor, mask, value) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mask, the offsets that it lets through, and the value in every lane."""
    dtype, storage = pointer.dtype
    mask = to_tensor(True if mask is None else mask, int1)
    offsets, mask, value = np.broadcast_arrays(pointer.data, mask.data, to_tensor(value, dtype).data)
    offsets = offsets[mask]
    if (outside := offsets[(offsets < 0) | (offsets >= storage.size)]).size:
        raise BadAccess(f"element {outside[0]} is outside a storage of {storage.size}")
    return mask, offsets, value


def load(pointer: Tensor, mask=None, other=None, **hints) -> Tensor:
    dtype, storage = pointer.dtype
    undefined = float("nan") if dtype.is_floating() else 0
    mask, offsets, result = select(pointer, mask, undefined if other is None else other)
    result = result.copy()
    result[mask] = dtype.decode(storage[offsets])
    return Tensor(result, dtype)


def store(pointer: Tensor, value, mask=None, **hints):
    dtype, storage = pointer.dtype
    mask, offsets, value = select(pointer, mask, value)
    storage[offsets] = dtype.encode(value[mask])


def atomic_add(pointer: Tensor, val, mask=None, sem=None, scope=None) -> Tensor:
    dtype, storage = pointer.dtype
    before = load(pointer, mask)
    mask, offsets, value = select(pointer, mask, val)
    if dtype is bfloat16:
        offsets, lanes = np.unique(offsets, return_inverse=True)
        sums = dtype.decode(storage[offsets]) + np.bincount(lanes, value[mask])
        storage[offsets] = dtype.encode(dtype.round(sums))
    else:
        np.add.at(storage, offsets, value[mask])
    return before
