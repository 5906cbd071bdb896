"""Executables as one PyTorch operator, so that AOTAutograd and Inductor can trace past them."""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from softfuse import compat
from softfuse.ir.axes import Symbols, is_symbolic
from softfuse.ir.nodes import Buffer
from softfuse.runtime.executable import Executable

_library = torch.library.Library("softfuse", "FRAGMENT")
# Kernels take any strides, so Inductor need not copy an operand to suit them.
_library.define("run(int key, Tensor[] inputs, Scalar[] numbers) -> Tensor[]", tags=(torch.Tag.flexible_layout,))
_registered: weakref.WeakValueDictionary[int, Traceable] = weakref.WeakValueDictionary()


class Traceable:
    """Runs an executable: directly on real tensors, and through the operator on any others."""

    def __init__(self, executable: Executable) -> None:
        # A key is random, so that a graph cached by another process never names this executable.
        self.executable, self.inputs, self.key = executable, executable.program.inputs, secrets.randbits(62)
        self.symbols: tuple[Any, ...] = ()
        _registered[self.key] = self

    def __call__(self, buffers: dict[Buffer, Tensor], symbols: Symbols) -> list[Tensor]:
        if not compat.is_tracing():
            return self.executable(buffers, symbols)
        self.symbols = tuple(symbols)
        numbers = [torch.sym_ite(x, 1, 0) if isinstance(x, torch.SymBool) else x for x in symbols.values()]
        return torch.ops.softfuse.run(self.key, [buffers[buffer] for buffer in self.inputs], numbers)


@torch.library.impl("softfuse::run", "CompositeExplicitAutograd", lib=_library)
def _run(key: int, inputs: Sequence[Tensor], numbers: Sequence[int | float]) -> list[Tensor]:
    target = _registered[key]
    buffers = dict(zip(target.inputs, inputs, strict=True))
    return target.executable(buffers, dict(zip(target.symbols, numbers, strict=True)))


@torch.library.register_fake("softfuse::run", lib=_library)
def _shapes(key: int, inputs: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
    target = _registered[key]
    symbols: Mapping[Any, Any] = dict(zip(target.symbols, numbers, strict=True))

    def empty(buffer: Buffer) -> Tensor:
        shape = [compat.evaluate_symbolically(size, symbols) if is_symbolic(size) else size for size in buffer.shape]
        order = buffer.order or tuple(range(len(shape)))
        return torch.empty_permuted(shape, order, dtype=buffer.dtype, device=target.executable.device)

    return [empty(output.buffer) for output in target.executable.program.outputs]
