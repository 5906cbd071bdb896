"""Tensors, devices and autograd at run time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from softfuse.compat.transforms import unwrapped

_AS_USUAL = contextlib.nullcontext()
_HAS_MPS = torch.backends.mps.is_built()  # whose autocast is not among "any"
profiled = torch._C._profiler._RecordFunctionFast


def storage(tensor: torch.Tensor) -> int:
    return unwrapped(tensor).untyped_storage()._cdata


def version(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def in_memory(tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch has tensors that are negated lazily, and zeros that have no memory at all."""
    try:
        if tensor.data_ptr() and not tensor.is_neg():
            return tensor
    except RuntimeError:
        if torch._C._functorch.is_legacy_batchedtensor(tensor):
            message = "softfuse takes no `is_grads_batched` or `vectorize=True`. Use torch.func.jacrev or vmap."
            raise RuntimeError(message) from None
    return tensor.clone() if tensor._is_zerotensor() or tensor.is_neg() else tensor


def allocator(device: torch.device) -> Callable[[tuple, tuple, torch.dtype], torch.Tensor]:
    """`empty_strided`. Where it can be, it is Inductor's, which takes half the time."""
    inductors: Any = torch._C._dynamo.guards

    def anywhere(shape: tuple, strides: tuple, dtype: torch.dtype) -> torch.Tensor:
        if card is not None and card == torch._C._cuda_getDevice():
            return inductors._empty_strided_cuda(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    card = device.index if device.type == "cuda" else None
    return inductors._empty_strided_cpu if device.type == "cpu" else anywhere


def on_card(index: int) -> contextlib.AbstractContextManager:
    """`torch.cuda.device`, but quick where there is nothing to change. A negative index is no card."""
    return _AS_USUAL if index < 0 or index == torch._C._cuda_getDevice() else torch.cuda.device(index)


def no_autocast() -> Any:
    return torch._C._DisableAutocast() if torch._C._is_any_autocast_enabled() or _HAS_MPS else _AS_USUAL


def no_modes() -> Any:
    """Hides ops from dispatch modes. A selective checkpoint expects the same ones in each call, and ours vary."""
    return torch._C._DisableTorchDispatch() if torch._C._len_torch_dispatch_stack() else _AS_USUAL


def has_bfloat16_dot() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.cpu._is_avx512_bf16_supported()


def may_use_amx() -> bool:
    """Asks the operating system, which grants the registers process by process."""
    return torch.cpu._init_amx()


def apply(function: type[torch.autograd.Function], constants: tuple, tensors: Sequence[torch.Tensor]) -> Any:
    """`function.apply`, where no transform is at work and it has no `setup_context`."""
    alive = map(torch._C._functorch.unwrap_if_dead, tensors)
    return super(torch.autograd.Function, function).apply(*constants, *alive)  # type: ignore[misc]


def keeps_graph() -> bool:
    """In a backward pass: whether it may be run again."""
    return torch._C._autograd._get_current_graph_task_keep_graph()  # type: ignore[attr-defined]
