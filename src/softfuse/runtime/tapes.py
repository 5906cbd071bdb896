"""Spares small programs the interpreter: the PyTorch calls that one makes are recorded, and then made again."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from softfuse import compat
from softfuse.ir.nodes import Buffer

# Recording costs about as much as this many calls, and a length that grows at each step never comes back.
_CALLS_BEFORE_RECORDING = 2


class Taped:
    """For a function whose calls depend only on the shapes and strides of its inputs, which must not change."""

    def __init__(self, inputs: Sequence[Buffer], function: Callable[[dict], Sequence[Tensor]]) -> None:
        self.inputs, self.function, self.calls = inputs, function, 0
        self.tape: Callable[..., Sequence[Tensor]] | None = None

    def __call__(self, buffers: Mapping[Buffer, Tensor]) -> Sequence[Tensor]:
        if self.tape:
            return self.tape(*map(buffers.__getitem__, self.inputs))
        self.calls += 1
        if self.calls <= _CALLS_BEFORE_RECORDING:
            return self.function({buffer: buffers[buffer] for buffer in self.inputs})
        tensors = [buffers[buffer].detach() for buffer in self.inputs]  # one tensor may have been given twice
        with _Recorder(tensors) as recorder:
            results = self.function(dict(zip(self.inputs, tensors, strict=True)))
        self.tape = recorder.function(results)
        return results


class _Base(NamedTuple):
    """A variable of the tape, and where its tensor lay while it was recorded."""

    name: str
    layout: tuple
    offset: int

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> _Base:
        return cls(name, (tuple(tensor.shape), tensor.stride()), int(tensor.storage_offset()))


class _Recorder(TorchFunctionMode):
    """Writes Python, in which every function and constant is a name of `scope`.

    Most calls only make views. Those are left out, and a view that is used is taken from its base in one step.
    Scalars that follow from no input are kept.
    """

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.bases = WeakIdKeyDictionary({x: _Base.of(f"x{at}", x) for at, x in enumerate(inputs)})
        self.head = f"def tape({', '.join(base.name for base in self.bases.values())}):"
        self.lines: list[str] = []
        self.scope: dict[str, Any] = {}
        self.last_use: dict[str, int] = {}
        self.scalars: dict[str, Tensor] = {}
        self.edited: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if not isinstance(result, Tensor) or result.is_meta:
            return result
        if _only_views(function, args, result) and self.bases[args[0]].name not in self.scalars:
            self.bases[result] = self.bases[args[0]]
            return result
        given = [*map(self.text, args), *(f"{name}={self.text(x)}" for name, x in (kwargs or {}).items())]
        name = f"t{len(self.lines)}"
        operands = [self.bases[x].name for x in compat.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if args and result is args[0] and function is not Tensor.to:
            self.edited.add(compat.storage(result))
        else:
            self.bases[result] = _Base.of(name, result)
            if result.is_cpu and result.numel() == 1 and all(x in self.scalars for x in operands):
                self.scalars[name] = result
        self.last_use[name] = len(self.lines)
        self.lines.append(f"{name} = {self.text(function)}({', '.join(given)})")
        return result

    def text(self, x: Any) -> str:
        if isinstance(x, Tensor):
            base = self.bases[x]
            name, layout, offset = view = _Base.of(base.name, x)
            self.last_use[name] = len(self.lines)
            start = f", {name}.storage_offset() + {offset - base.offset}" if offset != base.offset else ""
            return name if view == base else f"{name}.as_strided({layout[0]}, {layout[1]}{start})"
        if isinstance(x, list | tuple) and any(isinstance(item, Tensor) for item in x):
            return f"({', '.join(map(self.text, x))},)"
        self.scope[name := f"c{len(self.scope)}"] = x
        return name

    def function(self, results: Sequence[Tensor]) -> Callable:
        last = f"return [{', '.join(map(self.text, results))}]"
        if not self.edited.union(map(compat.storage, results)).isdisjoint(map(compat.storage, self.scalars.values())):
            self.scalars.clear()
        lines = [[] if f"t{at}" in self.scalars else [line] for at, line in enumerate(self.lines)]
        for name, at in self.last_use.items():
            if at < len(lines) and name not in self.scalars:
                lines[at].append(f"del {name}")
        self.scope |= self.scalars
        exec("\n    ".join([self.head, *itertools.chain(*lines), last]), self.scope)
        return self.scope["tape"]


def _only_views(function: Any, args: tuple, result: Tensor) -> bool:
    """An op that returns its own argument may have edited it, and `.data` is there to hide a view from autograd."""
    if not args or not isinstance(args[0], Tensor) or getattr(function, "__name__", "") == "__get__":
        return False
    if result is args[0]:
        return function is Tensor.to
    return result.dtype == args[0].dtype and compat.storage(result) == compat.storage(args[0])
