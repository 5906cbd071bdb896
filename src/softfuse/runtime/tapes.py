"""Spares small programs the interpreter: the PyTorch calls that one makes are recorded, and then made again."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from softfuse.ir.axes import Symbols
from softfuse.ir.nodes import Buffer

_REMEMBERED_CALLS = 16
# Recording costs about as much as this many calls, and a length that grows at each step never comes back.
_CALLS_BEFORE_RECORDING = 2


class Taped:
    """For a function whose calls depend only on its symbols and on where its inputs lie in their storage."""

    def __init__(self, inputs: Sequence[Buffer], function: Callable[[dict, Symbols], Sequence[Tensor]]) -> None:
        self.inputs, self.function = inputs, function
        self.tapes: dict[tuple, Any] = {}

    def __call__(self, buffers: Mapping[Buffer, Tensor], symbols: Symbols) -> Sequence[Tensor]:
        tensors = [buffers[buffer] for buffer in self.inputs]
        key = (*symbols.values(), *[(x.stride(), x.storage_offset()) for x in tensors])
        if callable(tape := self.tapes.get(key, 0)):
            return tape(*tensors)
        if len(self.tapes) >= _REMEMBERED_CALLS and not tape:
            self.tapes.clear()
        if tape < _CALLS_BEFORE_RECORDING:
            self.tapes[key] = tape + 1
            return self.function(dict(zip(self.inputs, tensors, strict=True)), symbols)
        tensors = [x.detach() for x in tensors]  # one tensor may have been given twice
        with _Recorder(tensors) as recorder:
            results = self.function(dict(zip(self.inputs, tensors, strict=True)), symbols)
        self.tapes[key] = recorder.function(results)
        return results


class _Recorder(TorchFunctionMode):
    """Writes Python, in which every function and constant is a name of `scope`."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.names = WeakIdKeyDictionary({x: f"x{at}" for at, x in enumerate(inputs)})
        self.head = f"def tape({', '.join(self.names.values())}):"
        self.lines: list[str] = []
        self.scope: dict[str, Any] = {}
        self.last_use: dict[str, int] = {}

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        is_idle = function is Tensor.to and result is args[0]
        if isinstance(result, Tensor) and not result.is_meta and not is_idle:
            given = [*map(self.text, args), *(f"{name}={self.text(x)}" for name, x in (kwargs or {}).items())]
            name = self.names[result] = f"t{len(self.lines)}"
            self.last_use[name] = len(self.lines)
            self.lines.append(f"{name} = {self.text(function)}({', '.join(given)})")
        return result

    def text(self, x: Any) -> str:
        if isinstance(x, Tensor):
            self.last_use[self.names[x]] = len(self.lines)
            return self.names[x]
        if isinstance(x, list | tuple) and any(isinstance(item, Tensor) for item in x):
            return f"({', '.join(map(self.text, x))},)"
        self.scope[name := f"c{len(self.scope)}"] = x
        return name

    def function(self, results: Sequence[Tensor]) -> Callable:
        last = f"return [{', '.join(map(self.text, results))}]"
        for name, at in self.last_use.items():
            if at < len(self.lines):
                self.lines[at] += f"; del {name}"
        exec("\n    ".join([self.head, *self.lines, last]), self.scope)
        return self.scope["tape"]
