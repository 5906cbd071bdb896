"""The TMA engine. Data moves at once; the stamps say how long the hardware may take."""

from dataclasses import dataclass
from itertools import dropwhile

import numpy as np
import torch

from . import mbarrier
from .errors import BadAccess, KernelError
from .global_memory import pointer_to
from .partitions import current
from .shared_memory import SharedView
from .tensors import BlockType, Layout, int32, int64, to_tensor

ALIGNMENT = 16


@dataclass
class TensorDescriptor:
    base: torch.Tensor
    shape: list[int]
    strides: list[int]
    block_shape: list[int]
    layout: object = None

    @classmethod
    def from_tensor(cls, tensor, block_shape, layout=None):
        return cls(tensor, tensor.shape, tensor.stride(), block_shape, layout)


class Descriptor:
    """A descriptor as the kernel sees it."""

    def __init__(self, host: TensorDescriptor):
        pointer = pointer_to(host.base)
        self.dtype, storage = pointer.dtype
        shape, strides, self.block_shape = tuple(host.shape), tuple(host.strides), tuple(host.block_shape)
        if not 1 <= len(shape) == len(strides) == len(self.block_shape) <= 5 or min(shape) < 1 or strides[-1] != 1:
            raise BadAccess(f"TMA cannot describe blocks {self.block_shape} of {shape} with strides {strides}")
        byte_strides = [stride * storage.itemsize for stride in strides]
        row = self.block_shape[-1] * storage.itemsize
        if any(size % ALIGNMENT for size in (host.base.data_ptr(), row, *byte_strides[:-1])):
            raise BadAccess(f"a descriptor's base, strides and rows of a block must be multiples of {ALIGNMENT} bytes")
        if int(pointer.data) + np.dot(np.subtract(shape, 1), strides) >= storage.size:
            raise BadAccess(f"a descriptor of {shape} with strides {strides} reaches outside its storage")
        self.cells = np.lib.stride_tricks.as_strided(storage[pointer.data :], shape, byte_strides)
        self.shape = tuple(to_tensor(size, int32) for size in shape)
        self.strides = tuple(to_tensor(stride, int64) for stride in strides)
        self.block_type, self.layout = BlockType(self.dtype, self.block_shape), Layout()

    def overlap(self, corner: tuple[int, ...], view: SharedView) -> tuple[tuple, tuple]:
        """The part of a block that is within bounds, as slices of the tensor and of the block."""
        given, block = (list(dropwhile(lambda size: size == 1, shape)) for shape in (view.shape, self.block_shape))
        if (view.dtype, given) != (self.dtype, block):
            raise KernelError(f"blocks of {self.dtype} {self.block_shape} do not fit {view.dtype} {view.shape}")
        if corner[-1] * self.cells.itemsize % ALIGNMENT:
            raise BadAccess(f"the innermost coordinate {corner[-1]} is not a multiple of {ALIGNMENT} bytes")
        in_tensor, in_block = [], []
        for start, length, size in zip(corner, self.block_shape, self.cells.shape, strict=True):
            first = max(start, 0)
            stop = max(first, min(start + length, size))
            in_tensor.append(slice(first, stop))
            in_block.append(slice(first - start, stop - start))
        return tuple(in_tensor), tuple(in_block)


def coordinates(coord) -> tuple[int, ...]:
    if any(to_tensor(each).dtype.primitive_bitwidth > 32 for each in coord):
        raise KernelError("TMA takes coordinates of 32 bits")
    return tuple(map(int, coord))


def async_load(tensor_desc: Descriptor, coord, barrier: SharedView, result: SharedView, pred=True):
    if pred:
        corner, dtype = coordinates(coord), tensor_desc.dtype
        current().record("tma_load", corner)
        in_tensor, in_block = tensor_desc.overlap(corner, result)
        block = np.zeros(tensor_desc.block_shape, dtype.held_as)
        block[in_block] = dtype.decode(tensor_desc.cells[in_tensor])
        signalled, _ = mbarrier.use(barrier, "TMA load")
        result.write(block.reshape(result.shape), signalled.copy(tensor_desc.block_type.nbytes))


def async_store(tensor_desc: Descriptor, coord, src: SharedView):
    corner = coordinates(coord)
    if min(corner) < 0:
        raise BadAccess(f"a TMA store cannot start at the negative coordinates {corner}")
    current().record("tma_store", corner)
    in_tensor, in_block = tensor_desc.overlap(corner, src)
    block = src.read(current().stores.issue()).reshape(tensor_desc.block_shape)
    tensor_desc.cells[in_tensor] = tensor_desc.dtype.encode(block[in_block])


def store_wait(pendings: int, read_only=True):
    current().record("tma_store_wait", pendings)
    current().stores.wait(pendings)
