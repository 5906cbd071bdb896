"""Launches a compiled Triton kernel again and again, on tensors of the same layouts and alignments.

Triton's Python takes longer to turn descriptors into parameters than its C takes to launch. PyTorch's allocator gives
the same addresses in step after step, so the parameters are kept for each. That needs private parts of Triton, and is
done only for the releases that the tests run.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from softfuse.ir.nodes import Buffer
from softfuse.runtime.launch import Buffers, Launch

_KEPT = 256  # equal layers share a kernel, and each has addresses of its own


@dataclasses.dataclass(slots=True)
class _Address:
    """All that a compiled kernel asks of a descriptor's tensor."""

    number: int

    def data_ptr(self) -> int:
        return self.number


def relauncher(
    compiled: Any, programs: int, tensors: Sequence[tuple[Buffer, Tensor]], arguments: Sequence[Any], card: int
) -> Launch:
    """The first `arguments` are the `tensors` of one launch: some as they are, and then the others as descriptors."""
    from triton import knobs
    from triton.runtime import driver

    pointers = [buffer for (buffer, _), x in zip(tensors, arguments, strict=False) if isinstance(x, Tensor)]
    described = slice(len(pointers), len(tensors))
    formats = compiled.metadata.tensordesc_meta or [None] * len(tensors[described])
    encoders = [
        (buffer, _encoder(descriptor, tensor.data_ptr(), format_, card))
        for (buffer, tensor), descriptor, format_ in zip(tensors[described], arguments[described], formats, strict=True)
    ]
    run = copy.copy(compiled.run)
    if encoders:
        run.launch = inspect.getclosurevars(run.launch).nonlocals["launcher"]  # which takes them encoded
    grid, numbers, hooks = (programs, 1, 1), arguments[len(tensors) :], knobs.runtime
    current_stream = driver.active.get_current_stream

    def launch(buffers: Buffers) -> None:
        given = [buffers[buffer].data_ptr() for buffer in pointers]
        for buffer, encoded in encoders:
            given += encoded(buffers[buffer].data_ptr())
        stream = current_stream(card)
        for_profilers = compiled.launch_metadata(grid, stream), hooks.launch_enter_hook, hooks.launch_exit_hook
        run(*grid, stream, compiled.function, compiled.packed_metadata, *for_profilers, *given, *numbers)

    return launch


def _encoder(descriptor: Any, example: int, format_: Any, card: int) -> Callable[[int], list[Any]]:
    """The parameters of a descriptor, had its tensor another address than `example`. No tensor is kept alive."""
    from triton.backends.nvidia.driver import make_tensordesc_arg

    kind, fields, offset = type(descriptor), {**vars(descriptor), "base": None}, descriptor.base.data_ptr() - example
    unused = [None] * (make_tensordesc_arg.__code__.co_argcount - 2)  # Triton 3.9 has one

    @functools.lru_cache(_KEPT)
    def encoded(address: int) -> list[Any]:
        torch.cuda.set_device(card)  # a new thread has no context until then
        moved = object.__new__(kind)  # its fields have been checked
        moved.__dict__ = {**fields, "base": _Address(address + offset)}
        return make_tensordesc_arg(moved, format_, *unused)

    return encoded
