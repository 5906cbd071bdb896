"""Fills the per-tile minima and maxima by which a kernel skips tiles. It runs at every call, on the device."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from softfuse.emit.arguments import Binding
from softfuse.ir.axes import Axis, Symbols, ordered
from softfuse.ir.interpret import Interpreter, Recipe, allocate, as_stored
from softfuse.ir.nodes import BOOL, Buffer
from softfuse.plan.ranges import Summary
from softfuse.tile.statements import Kernel


def with_summaries(kernel: Kernel, binding: Binding) -> Binding:
    meta = torch.device("meta")
    strides = {x.buffer: allocate(x.buffer, binding.symbols, meta).stride() for x in kernel.summaries}
    return Binding(binding.symbols, {**binding.strides, **strides})


def summarised(
    summaries: tuple[Summary, ...],
    blocks: Mapping[Axis, int],
    buffers: Mapping[Buffer, Tensor],
    symbols: Symbols,
    device: torch.device,
) -> Mapping[Buffer, Tensor]:
    """The buffers, and the summaries beside them."""
    if not summaries:
        return buffers
    result = dict(buffers)
    values = Interpreter(buffers, symbols, device).follow(_recipe(summaries))
    for summary, value in zip(summaries, values, strict=True):
        axes = ordered(summary.value.axes)
        tensor = value.along(axes)
        tensor = tensor.view(torch.uint8) if tensor.dtype == BOOL else tensor  # which PyTorch reduces faster
        for dim in sorted((dim for dim, axis in enumerate(axes) if axis.long), key=tensor.stride().__getitem__)[::-1]:
            tensor = _pooled(tensor, dim, blocks[axes[dim]], summary.greatest)
        result[summary.buffer] = allocate(summary.buffer, symbols, device).copy_(tensor)
    return result


@functools.lru_cache(maxsize=256)
def _recipe(summaries: tuple[Summary, ...]) -> Recipe:
    return Recipe([as_stored(summary.value) for summary in summaries])


def _pooled(tensor: Tensor, dim: int, block: int, greatest: bool) -> Tensor:
    extreme = torch.amax if greatest else torch.amin
    whole, rest = divmod(tensor.shape[dim], block)
    pieces = [extreme(tensor.narrow(dim, 0, whole * block).unflatten(dim, (whole, block)), dim + 1)] if whole else []
    pieces += [extreme(tensor.narrow(dim, whole * block, rest), dim, keepdim=True)] if rest else []
    return torch.cat(pieces, dim) if len(pieces) > 1 else pieces[0]
