"""Calls that are kept as the user wrote them. A stand-in takes their place while the graph is traced."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from softfuse import compat

_library = torch.library.Library("softfuse", "FRAGMENT")
_library.define("opaque(int key, Tensor[] tensors, SymInt[] sizes) -> Tensor[]")
_examples: contextvars.ContextVar[list[Tensor]] = contextvars.ContextVar("examples")
STAND_IN = torch.ops.softfuse.opaque.default


def like(example: Tensor) -> Tensor:
    return torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device=example.device)


@torch.library.register_fake("softfuse::opaque", lib=_library)
def _like_examples(key: int, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    return list(map(like, _examples.get()))


class OpaqueCall:
    """Of a function, or of a method by its name, with the autocast state that it ran under."""

    def __init__(self, target: Any, arguments: Any, recording: bool) -> None:
        self.is_method, self.target, self.recording = isinstance(target, str), target, recording
        leaves, self.structure = compat.tree_flatten(arguments)
        self.kinds = [Tensor if isinstance(x, Tensor) else int if isinstance(x, torch.SymInt) else None for x in leaves]
        self.constants = [x for x, kind in zip(leaves, self.kinds, strict=True) if kind is None]
        devices = {x.device.type for x in leaves if isinstance(x, Tensor)}
        self.autocast = {
            device: torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
            for device in sorted(filter(torch.amp.is_autocast_available, devices))
        }

    def trace(self, key: int, arguments: Any, example: Any) -> Any:
        leaves = compat.tree_leaves(arguments)
        _examples.set([x for x in compat.tree_leaves(example) if isinstance(x, Tensor)])
        tensors, sizes = ([x for x in leaves if isinstance(x, kind)] for kind in (Tensor, torch.SymInt))
        results = iter(STAND_IN(key, tensors, sizes))
        return compat.tree_map_only(Tensor, lambda _: next(results), example)

    @contextlib.contextmanager
    def state(self) -> Iterator[None]:
        with torch.set_grad_enabled(self.recording), contextlib.ExitStack() as stack:
            for device, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            yield

    def __call__(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        sources = {Tensor: iter(tensors), int: iter(sizes), None: iter(self.constants)}
        args, kwargs = compat.tree_unflatten([next(sources[kind]) for kind in self.kinds], self.structure)
        with self.state():
            call: Any = getattr(args[0], str(self.target)) if self.is_method else self.target
            result = call(*args[self.is_method :], **kwargs)
        return [x for x in compat.tree_leaves(result) if isinstance(x, Tensor)]
