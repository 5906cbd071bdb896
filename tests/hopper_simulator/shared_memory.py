"""Shared memory, which remembers its accesses and refuses a conflict that nothing orders."""

from dataclasses import dataclass, field

import numpy as np

from .errors import BadAccess, DataRace, KernelError, MissingFence
from .partitions import Partition, Stamp, current
from .tensors import BlockType, DType, Layout, Tensor

UNWRITTEN_INTEGER = -0x5EED_5EED_5EED_5EED  # integers have no NaN, so they are held wide enough for a mark


@dataclass
class Allocation:
    accesses: dict = field(default_factory=dict)  # the last on each timeline: what follows it follows the earlier
    barriers: dict = field(default_factory=dict)


class SharedView:
    def __init__(self, allocation: Allocation, cells: np.ndarray, dtype: DType):
        self.allocation, self.cells, self.dtype, self.shape = allocation, cells, dtype, cells.shape
        self.type, self.layout, self.rank = BlockType(dtype, cells.shape), Layout(), cells.ndim
        self.address = cells.__array_interface__["data"][0]

    def view(self, cells: np.ndarray) -> "SharedView":
        return SharedView(self.allocation, cells, self.dtype)

    def index(self, index):
        return self.view(self.slice(index, 1).cells[0, ...])

    def slice(self, start, length, dim=0):
        start = int(start)
        if not 0 <= start <= self.shape[dim] - length:
            raise BadAccess(f"{start}:{start + length} is outside dimension {dim} of shared memory {self.shape}")
        return self.view(self.cells[(slice(None),) * dim + (slice(start, start + length),)])

    def permute(self, order):
        return self.view(self.cells.transpose(order))

    def reshape(self, shape):
        cells = self.cells.reshape(shape)
        if not np.may_share_memory(cells, self.cells):
            raise KernelError(f"no strides give this view of shared memory the shape {shape}")
        return self.view(cells)

    def load(self, layout=None):
        return Tensor(self.read(current().step("load")).copy(), self.dtype)

    def store(self, value: Tensor):
        if (value.dtype, value.shape) != (self.dtype, self.shape):
            raise KernelError(f"stores {value.dtype} {value.shape} to shared memory of {self.dtype} {self.shape}")
        self.write(value.data, current().step("store"))

    def _keep_alive(self):
        pass

    def read(self, stamp: Stamp) -> np.ndarray:
        self.access(stamp, writes=False)
        if not self.dtype.is_floating() and (self.cells == UNWRITTEN_INTEGER).any():
            raise BadAccess("reads integers from shared memory that nothing has written")
        return self.cells.astype(self.dtype.held_as, copy=False)

    def write(self, data: np.ndarray, stamp: Stamp):
        self.access(stamp, writes=True)
        self.cells[...] = data

    def access(self, stamp: Stamp, writes: bool):
        """An access begins now, and lasts until its stamp."""
        partition, accesses = current(), self.allocation.accesses
        crosses_proxy = stamp.timeline is not partition
        for (_, wrote, _), (cells, earlier) in accesses.items():
            if not (writes or wrote):
                continue
            if not partition.clock.follows(earlier):
                if np.shares_memory(cells, self.cells):
                    raise DataRace(f"{stamp.what} races with {earlier}")
            elif (
                crosses_proxy
                and isinstance(earlier.timeline, Partition)
                and not partition.is_fenced_from(earlier)
                and np.shares_memory(cells, self.cells)
            ):
                raise MissingFence(f"{stamp.what} needs a fence_async_shared after {earlier}")
        accesses[(self.address, self.shape, self.cells.strides), writes, stamp.timeline] = self.cells, stamp


def allocate_shared_memory(element_ty: DType, shape, layout=None, value=None) -> SharedView:
    unwritten = element_ty.held_as("nan") if element_ty.is_floating() else np.int64(UNWRITTEN_INTEGER)
    view = SharedView(Allocation(), np.full(shape, unwritten), element_ty)
    if value is not None:
        view.store(value)
    return view
