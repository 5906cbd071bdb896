"""Matrices that the tensor memory accelerator loads."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softfuse.emit.arguments import Binding, View, view_of
from softfuse.emit.triton.signature import Descriptor
from softfuse.ir.axes import Dim, evaluate, ordered
from softfuse.ir.nodes import BOOL
from softfuse.plan.biases import TMA_RANK
from softfuse.runtime.launch import Buffers
from softfuse.tile.statements import Kernel, Let, layout

_ALIGNMENT = 16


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


def matrix_axes(kernel: Kernel, let: Let, binding: Binding, buffers: Buffers) -> Dim:
    """As `needed_axes`, for an operand of a product."""
    view, tile = view_of(let.value), layout(let.target)
    is_matrix = not view.gathered and len(tile) == 2 and tile[1] in kernel.sizes
    return needed_axes(view, descriptor_axes(kernel, let), binding, buffers) if is_matrix else ()


def needed_axes(view: View, axes: Dim, binding: Binding, buffers: Buffers) -> Dim:
    """Those of the axes that a descriptor needs, or none if TMA cannot load the view. It takes no stride of 0."""
    expanded = [axis for axis in axes[:-2] if axis in view.axes and not view.stride(axis, binding)]
    *outer, last = axes = tuple(axis for axis in axes if axis not in expanded)
    width = view.buffer.dtype.itemsize
    steps = [view.stride(axis, binding) * width for axis in outer if axis in view.axes]
    address = buffers[view.buffer].data_ptr() + view.offset(binding) * width
    aligned = address % _ALIGNMENT == 0 and all(step > 0 and step % _ALIGNMENT == 0 for step in steps)
    return axes if aligned and len(axes) <= TMA_RANK and view.stride(last, binding) == 1 else ()


def copier(let: Let, matrices: Iterable[Let]) -> Callable[[Tensor], Tensor]:
    """From a matrix to a copy with contiguous rows. What is expanded stays so, unless a tile lies along it."""
    features = _dims_along(let, layout(let.target)[1:])[0]
    tiled = {dim for x in matrices if x.value.attr is let.value.attr for dim in _dims_along(x, layout(x.target))}

    def copy(tensor: Tensor) -> Tensor:
        steps = tensor.stride()
        sizes = [size if steps[dim] or dim in tiled else 1 for dim, size in enumerate(tensor.shape)]
        distinct = tensor.as_strided(sizes, steps).movedim(features, -1)
        return distinct.clone(memory_format=torch.contiguous_format).movedim(-1, features).expand(tensor.shape)

    return copy


def _dims_along(let: Let, axes: Dim) -> list[int]:
    return [dim for dim, subscript in enumerate(let.value.args) if subscript.axes.intersection(axes)]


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
