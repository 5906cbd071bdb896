"""Products on the tensor cores, which read shared memory until a wait retires them."""

import numpy as np

from .errors import KernelError, StillPending
from .partitions import Stamp, current
from .shared_memory import SharedView
from .tensors import Tensor, float32

TF32_BITS = 0xFFFFE000


class Accumulator(Tensor):
    """Good only for a further product or a wait. Only `deps` keeps the compiler from moving a use above the wait."""

    def __init__(self, value: Tensor, product: Stamp | None = None):
        self.value, self.product, self.dtype = value, product, value.dtype

    @property
    def shape(self):
        return self.value.shape

    @property
    def data(self):
        raise StillPending(f"uses {self.product or 'an accumulator'}, which no wait has retired among its deps")


def warpgroup_mma_init(value: Tensor) -> Accumulator:
    return Accumulator(value)


def read_operand(operand: Tensor | SharedView, product: Stamp) -> np.ndarray:
    data = operand.read(product) if isinstance(operand, SharedView) else operand.data
    if operand.dtype is float32:
        return (data.view(np.uint32) & TF32_BITS).view(np.float32)
    return data.astype(np.float32 if operand.dtype.is_floating() else np.int32, copy=False)


def warpgroup_mma(a, b, acc, *, use_acc=True, precision=None, max_num_imprecise_acc=None, is_async=False):
    if not isinstance(b, SharedView):
        raise KernelError("the right operand of a wgmma must be in shared memory")
    (rows, depth), (other_depth, columns) = a.shape, b.shape
    if a.dtype is not b.dtype or depth != other_depth or acc.shape != (rows, columns):
        raise KernelError(f"{a.dtype} {a.shape} times {b.dtype} {b.shape} does not give {acc.shape}")
    current().record("wgmma", (rows, columns, depth))
    product = current().products.issue()
    # Rounded once, as the tile interpreter rounds, so that a score equals the maximum that another sweep found.
    data = (read_operand(a, product).astype("float64") @ read_operand(b, product)).astype("float32")
    if use_acc:
        data += (acc.value if isinstance(acc, Accumulator) else acc).data
    result = Accumulator(Tensor(acc.dtype.round(data), acc.dtype), product)
    return result if is_async else warpgroup_mma_wait(0, [result])


def warpgroup_mma_wait(num_outstanding=0, deps=None):
    if not deps:
        raise KernelError("warpgroup_mma_wait needs deps")
    partition = current()
    partition.record("wgmma_wait", num_outstanding)
    partition.products.wait(num_outstanding)

    def retire(dep):
        is_over = isinstance(dep, Accumulator) and (not dep.product or partition.clock.follows(dep.product))
        return dep.value if is_over else dep

    return retire(deps[0]) if len(deps) == 1 else tuple(map(retire, deps))
