"""Matrices that the tensor memory accelerator loads."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softfuse.emit.arguments import Binding, View, view_of
from softfuse.emit.triton.signature import Descriptor
from softfuse.ir.axes import Dim, evaluate, ordered
from softfuse.ir.nodes import BOOL, Buffer, index, load
from softfuse.plan.biases import TMA_RANK
from softfuse.runtime.launch import Buffers
from softfuse.tile.statements import Kernel, Let, layout

_ALIGNMENT = 16
_MOST_OVERLAP = 4  # of windows that are copied, as from `unfold`


class Layout(NamedTuple):
    """What decides how a tensor is loaded, and so the best tile."""

    start_aligned: bool
    bytes_aligned: bool  # its strides, as TMA needs them
    elements_aligned: bool  # its strides, as Triton needs them to load vectors through pointers
    steps: tuple[int, ...]  # its strides, with 2 for any above 1


def layout_of(tensor: Tensor) -> Layout:
    common = math.gcd(*(step for step in tensor.stride() if step > 1))
    return Layout(
        start_aligned=tensor.data_ptr() % _ALIGNMENT == 0,
        bytes_aligned=common * tensor.itemsize % _ALIGNMENT == 0,
        elements_aligned=common % _ALIGNMENT == 0,
        steps=tuple(min(step, 2) for step in tensor.stride()),
    )


def descriptor_axes(kernel: Kernel, let: Let) -> Dim:
    """A batch axis that only pads the kernel is kept, so that a batch of one prints the same."""
    view, tile = view_of(let.value), layout(let.target)
    others = ordered(view.axes.difference(kernel.batch, tile))
    return (*(axis for axis in kernel.batch if axis in view.axes or axis.size == 1), *others, *tile)


def matrix_axes(kernel: Kernel, let: Let, binding: Binding, buffers: Buffers, view: View | None = None) -> Dim:
    """As `needed_axes`, for an operand of a product, or for the `view` of its copy."""
    axes = descriptor_axes(kernel, let)
    return needed_axes(view or view_of(let.value), axes, binding, buffers) if _is_matrix(kernel, let) else ()


def _is_matrix(kernel: Kernel, let: Let) -> bool:
    tile = layout(let.target)
    return not view_of(let.value).gathered and len(tile) == 2 and tile[1] in kernel.sizes


def needed_axes(view: View, axes: Dim, binding: Binding, buffers: Buffers) -> Dim:
    """Those of the axes that a descriptor needs, or none if TMA cannot load the view. It takes no stride of 0."""
    expanded = [axis for axis in axes[:-2] if axis in view.axes and not view.stride(axis, binding)]
    *outer, last = axes = tuple(axis for axis in axes if axis not in expanded)
    width = view.buffer.dtype.itemsize
    steps = [view.stride(axis, binding) * width for axis in outer if axis in view.axes]
    address = buffers[view.buffer].data_ptr() + view.offset(binding) * width
    aligned = address % _ALIGNMENT == 0 and all(step > 0 and step % _ALIGNMENT == 0 for step in steps)
    return axes if aligned and len(axes) <= TMA_RANK and view.stride(last, binding) == 1 else ()


class Copy(NamedTuple):
    """A matrix with contiguous, aligned rows, that is made from the tensor of `source` at each call."""

    view: View
    source: Buffer
    make: Callable[[Tensor], Tensor]


def aligned_copy(kernel: Kernel, let: Let, binding: Binding) -> Copy | None:
    """Of just what the load reads. What is expanded stays so, unless a tile lies along it."""
    view, tile = view_of(let.value), layout(let.target)
    axes = [axis for axis in descriptor_axes(kernel, let) if axis in view.axes]
    shape, steps = [evaluate(x.size, binding.symbols) for x in axes], [view.stride(x, binding) for x in axes]
    span = 1 + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
    entries = math.prod(size for size, step in zip(shape, steps, strict=True) if step)
    if not _is_matrix(kernel, let) or min(steps) < 0 or entries > _MOST_OVERLAP * span:
        return None
    distinct = [size if step or axis in tile else 1 for axis, size, step in zip(axes, shape, steps, strict=True)]
    multiple, offset = _ALIGNMENT // view.buffer.dtype.itemsize, view.offset(binding)
    room = [*distinct[:-1], -(-shape[-1] // multiple) * multiple]  # TMA reads zeros past the features, not this padding

    def make(tensor: Tensor) -> Tensor:
        source = tensor.as_strided(distinct, steps, tensor.storage_offset() + offset)
        return tensor.new_empty(room)[..., : shape[-1]].copy_(source).expand(shape)

    buffer = Buffer(view.buffer.name, tuple(axis.size for axis in axes), view.buffer.dtype)
    return Copy(view_of(load(buffer, map(index, axes))), view.buffer, make)


def describer(
    kind: type, described: Descriptor, block: list[int], binding: Binding, *rest: Any
) -> Callable[[Tensor], Any]:
    """From the tensor of the view's buffer to a descriptor of this `kind`."""
    _, view, axes = described
    shape = [evaluate(axis.size, binding.symbols) for axis in axes]
    strides = [view.stride(axis, binding) for axis in axes]
    strides = [stride or max(strides) for stride in strides]  # an axis that only pads has one position
    offset = view.offset(binding)

    def describe(tensor: Tensor) -> Any:
        first = tensor.as_strided((), (), tensor.storage_offset() + offset)
        return kind(first.view(torch.uint8) if first.dtype == BOOL else first, shape, strides, block, *rest)

    return describe
