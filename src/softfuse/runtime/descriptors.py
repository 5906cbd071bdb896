"""Matrices that the tensor memory accelerator loads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from softfuse.emit.arguments import Binding, View
from softfuse.emit.triton.signature import Descriptor, descriptor_axes
from softfuse.ir.axes import evaluate
from softfuse.runtime.launch import Buffers
from softfuse.tile.statements import Kernel, Let, layout

_ALIGNMENT, _RANK = 16, 5


def suits_tma(kernel: Kernel, let: Let, binding: Binding, buffers: Buffers) -> bool:
    view, tile = View(let.value), layout(let.target)
    if view.gathered or len(tile) != 2 or tile[1] not in kernel.sizes:
        return False
    *outer, last = axes = descriptor_axes(kernel, let)
    width = view.buffer.dtype.itemsize
    steps = [view.stride(axis, binding) * width for axis in outer if axis in view.axes]
    address = buffers[view.buffer].data_ptr() + view.offset(binding) * width
    aligned = address % _ALIGNMENT == 0 and all(step > 0 and step % _ALIGNMENT == 0 for step in steps)
    return aligned and len(axes) <= _RANK and view.stride(last, binding) == 1


def describer(
    kind: type, described: Descriptor, block: list[int], binding: Binding, *rest: Any
) -> Callable[[Tensor], Any]:
    """From the tensor of the view's buffer to a descriptor of this `kind`."""
    _, view, axes = described
    shape = [evaluate(axis.size, binding.symbols) for axis in axes]
    strides = [view.stride(axis, binding) for axis in axes]
    strides = [stride or max(strides) for stride in strides]  # an axis that only pads has one position
    offset = view.offset(binding)
    return lambda x: kind(x.as_strided((), (), x.storage_offset() + offset), shape, strides, block, *rest)
