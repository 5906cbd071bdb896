"""Fills the per-tile minima and maxima by which a kernel skips tiles. It runs at every call, on the device."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from softfuse import compat
from softfuse.emit.arguments import Binding
from softfuse.ir.axes import Axis, Symbols, long_axes
from softfuse.ir.interpret import Interpreter, Recipe, allocate, as_stored
from softfuse.ir.nodes import BOOL, Node
from softfuse.ir.transform import walk
from softfuse.plan.pooling import can_pool, pooling_sweeps
from softfuse.plan.ranges import Summary
from softfuse.plan.sweep import Sweep
from softfuse.runtime.launch import Buffers, Launch
from softfuse.runtime.tapes import Taped
from softfuse.tile.statements import Kernel

_META = torch.device("meta")
_pooling: weakref.WeakKeyDictionary[Kernel, list[Sweep]] = weakref.WeakKeyDictionary()


def with_summaries(kernel: Kernel, binding: Binding) -> Binding:
    strides = {x.buffer: allocate(x.buffer, binding.symbols, _META).stride() for x in kernel.summaries}
    return Binding(binding.symbols, {**binding.strides, **strides})


def summariser(
    summaries: Sequence[Summary], blocks: Mapping[Axis, int], symbols: Symbols, device: torch.device
) -> Callable[[Buffers], Buffers]:
    """A function that gives the buffers, and the summaries beside them. Their strides must be the same at each call."""
    if not summaries:
        return lambda buffers: buffers
    values, extremes = zip(*map(_reduction, summaries), strict=True)
    recipe = Recipe([as_stored(value) for value in values])

    def compute(buffers: Buffers) -> list[Tensor]:
        results, found = [], Interpreter(buffers, symbols, device).follow(recipe)
        for summary, extreme, value in zip(summaries, extremes, found, strict=True):
            axes = summary.axes
            tensor = value.along((*axes, *filter(None, [summary.norm_along])))
            if summary.norm_along:
                tensor = torch.linalg.vector_norm(tensor, dim=-1, dtype=summary.value.dtype)
            tensor = tensor.view(torch.uint8) if tensor.dtype == BOOL else tensor  # which PyTorch reduces faster
            tensor = _pooled_in_memory_order(tensor, {at: blocks[x] for at, x in enumerate(axes) if x.long}, extreme)
            tensor = tensor.view(BOOL) if value.tensor.dtype == BOOL else tensor
            wanted = allocate(summary.buffer, symbols, _META)
            is_laid_out = tensor.is_contiguous() and (tensor.shape, tensor.dtype) == (wanted.shape, wanted.dtype)
            results.append(tensor if is_laid_out else allocate(summary.buffer, symbols, device).copy_(tensor))
        return results

    taped = Taped(list(dict.fromkeys(x.attr for x in walk(recipe.roots) if x.op == "load")), compute)
    return lambda buffers: {**buffers, **dict(zip((x.buffer for x in summaries), taped(buffers), strict=True))}


def summariser_by_kernels(
    kernel: Kernel, symbols: Symbols, device: torch.device, prepare: Callable[[Sweep], Launch]
) -> Callable[[Buffers], Buffers]:
    """As `summariser`, which is left with those that no sweep can make."""
    if kernel not in _pooling:
        _pooling[kernel] = pooling_sweeps(filter(can_pool, kernel.summaries), kernel.blocks)
    blanks = {x: allocate(x, symbols, _META) for sweep in _pooling[kernel] for x in sweep.outputs}
    others = summariser([x for x in kernel.summaries if x.buffer not in blanks], kernel.blocks, symbols, device)
    if not blanks:
        return others
    launches, empty = list(map(prepare, _pooling[kernel])), compat.allocator(device)
    shapes = [(buffer, tuple(x.shape), x.stride(), x.dtype) for buffer, x in blanks.items()]

    def summarised(buffers: Buffers) -> Buffers:
        buffers = dict(others(buffers))
        for buffer, shape, strides, dtype in shapes:
            buffers[buffer] = empty(shape, strides, dtype)
        for launch in launches:
            launch(buffers)
        return buffers

    return summarised


def _reduction(summary: Summary) -> tuple[Node, Callable[..., Tensor]]:
    """What is pooled, and how. The greatest magnitude of a vector takes only one op."""
    value = summary.value
    if summary.greatest and value.op == "abs" and value.dtype.is_floating_point and len(long_axes(value.axes)) == 1:
        return value.args[0], functools.partial(torch.linalg.vector_norm, ord=math.inf, dtype=value.dtype)
    return value, torch.amax if summary.greatest else torch.amin


def _pooled_in_memory_order(tensor: Tensor, blocks: Mapping[int, int], extreme: Callable[..., Tensor]) -> Tensor:
    """PyTorch lays a result out as its dimensions are listed. In any other order, it reduces without vectors."""
    if len(blocks) < 2:
        return next((_pooled(tensor, dim, block, extreme) for dim, block in blocks.items()), tensor)
    tensor = tensor.permute(order := compat.stride_order(tensor))
    for at, dim in enumerate(order):
        tensor = _pooled(tensor, at, blocks[dim], extreme) if dim in blocks else tensor
    return tensor.permute([order.index(dim) for dim in range(tensor.ndim)])


def _pooled(tensor: Tensor, dim: int, block: int, extreme: Callable[..., Tensor]) -> Tensor:
    whole, rest = divmod(tensor.shape[dim], block)
    blocks = tensor.narrow(dim, 0, whole * block).unflatten(dim, (whole, block))
    pieces = [extreme(blocks, dim=dim + 1)] if whole else []
    pieces += [extreme(tensor.narrow(dim, whole * block, rest), dim=dim, keepdim=True)] if rest else []
    return torch.cat(pieces, dim) if len(pieces) > 1 else pieces[0]
