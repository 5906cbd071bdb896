"""Fills the per-tile minima and maxima by which a kernel skips tiles. It runs at every call, on the device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from softfuse.emit.arguments import Binding
from softfuse.ir.axes import Axis, Symbols, ordered
from softfuse.ir.interpret import Interpreter, Recipe, allocate, as_stored
from softfuse.ir.nodes import BOOL, Buffer
from softfuse.ir.transform import walk
from softfuse.plan.ranges import Summary
from softfuse.runtime.tapes import Taped
from softfuse.tile.statements import Kernel


def with_summaries(kernel: Kernel, binding: Binding) -> Binding:
    meta = torch.device("meta")
    strides = {x.buffer: allocate(x.buffer, binding.symbols, meta).stride() for x in kernel.summaries}
    return Binding(binding.symbols, {**binding.strides, **strides})


def summariser(
    summaries: Sequence[Summary], blocks: Mapping[Axis, int], symbols: Symbols, device: torch.device
) -> Callable[[Mapping[Buffer, Tensor]], Mapping[Buffer, Tensor]]:
    """A function that gives the buffers, and the summaries beside them. Their strides must be the same at each call."""
    if not summaries:
        return lambda buffers: buffers
    recipe = Recipe([as_stored(summary.value) for summary in summaries])

    def compute(buffers: Mapping[Buffer, Tensor]) -> list[Tensor]:
        results = []
        for summary, value in zip(summaries, Interpreter(buffers, symbols, device).follow(recipe), strict=True):
            axes = ordered(summary.value.axes - {summary.norm_along})
            tensor = value.along((*axes, *filter(None, [summary.norm_along])))
            if summary.norm_along:
                tensor = torch.linalg.vector_norm(tensor, dim=-1, dtype=summary.value.dtype)
            tensor = tensor.view(torch.uint8) if tensor.dtype == BOOL else tensor  # which PyTorch reduces faster
            for dim in sorted((at for at, x in enumerate(axes) if x.long), key=tensor.stride().__getitem__)[::-1]:
                tensor = _pooled(tensor, dim, blocks[axes[dim]], summary.greatest)
            results.append(allocate(summary.buffer, symbols, device).copy_(tensor))
        return results

    taped = Taped(list(dict.fromkeys(x.attr for x in walk(recipe.roots) if x.op == "load")), compute)
    return lambda buffers: {**buffers, **dict(zip((x.buffer for x in summaries), taped(buffers), strict=True))}


def _pooled(tensor: Tensor, dim: int, block: int, greatest: bool) -> Tensor:
    extreme = torch.amax if greatest else torch.amin
    whole, rest = divmod(tensor.shape[dim], block)
    pieces = [extreme(tensor.narrow(dim, 0, whole * block).unflatten(dim, (whole, block)), dim + 1)] if whole else []
    pieces += [extreme(tensor.narrow(dim, whole * block, rest), dim, keepdim=True)] if rest else []
    return torch.cat(pieces, dim) if len(pieces) > 1 else pieces[0]
