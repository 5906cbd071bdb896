"""Changes to how Dynamo traces."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch._dynamo
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.misc import AutogradFunctionVariable
from torch._dynamo.variables.tensor import SymNodeVariable, TensorVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable


def wrap_backend(wrap: Callable[[Any], Any]) -> None:
    """While Dynamo traces: put `wrap(backend)` in place of its backend, for this graph alone."""
    output = InstructionTranslator.current_tx().output
    output.compiler_fn = wrap(output.compiler_fn)


@contextlib.contextmanager
def noting_assignments(note: Callable[[torch.fx.Node, str, Mapping[str, Any], int], None]) -> Iterator[None]:
    """While Dynamo traces, `note` gets each tensor that a variable is set to, its name, modules and call depth."""
    original = TensorVariable.set_name_hint

    def set_name_hint(self: Any, name: str) -> None:
        output = InstructionTranslator.current_tx().output
        note(self.proxy.node, name, output.current_tx.nn_module_stack, len(output._current_tx))
        original(self, name)

    TensorVariable.set_name_hint = set_name_hint  # type: ignore[method-assign]
    try:
        yield
    finally:
        TensorVariable.set_name_hint = original  # type: ignore[method-assign]


def break_at_custom_functions(must_break: Callable[[list[torch.dtype]], bool], cause: str) -> None:
    """Dynamo then leaves an `autograd.Function` to eager, if the dtypes of its tensors call for that."""
    original = AutogradFunctionVariable.call_apply

    def call_apply(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        given: list[Any] = []
        VariableTracker.visit(given.append, (args, kwargs))
        if must_break([x.dtype for x in given if x.is_tensor()]):
            torch._dynamo.exc.unimplemented(gb_type=cause, context=self.fn_cls.__name__, explanation=cause, hints=[])
        return original(self, tx, args, kwargs)

    AutogradFunctionVariable.call_apply = call_apply  # type: ignore[method-assign]


def _intercept(function: Callable, handle: Callable[[Any, Any, list, dict], Any]) -> None:
    """For one of PyTorch's that Dynamo would put in the graph. Where `handle` gives None, Dynamo goes on as before."""
    handlers = TorchInGraphFunctionVariable._get_handlers()
    earlier = handlers.get(function, lambda *args, **kwargs: None)
    handlers[function] = lambda self, tx, *args, **kwargs: (
        handle(self, tx, list(args), kwargs) or earlier(self, tx, *args, **kwargs)
    )


def specialise_flags(function: Callable, is_wanted: Callable[[], bool]) -> None:
    """Dynamo then guards an argument such as `length > 1`, where it would break the graph once the length changes."""

    def is_flag(x: Any) -> bool:
        return type(x) is SymNodeVariable and isinstance(x.sym_num, torch.SymBool)

    def fixed(x: Any) -> Any:
        return torch._dynamo.utils.specialize_symnode(x) if is_flag(x) else x

    def handle(self: Any, tx: Any, args: list, kwargs: dict) -> Any:
        if not (any(map(is_flag, (*args, *kwargs.values()))) and is_wanted()):
            return None
        return self.call_function(tx, list(map(fixed, args)), {name: fixed(x) for name, x in kwargs.items()})

    _intercept(function, handle)


def trace_instead(function: Callable, stand_in: Callable, is_wanted: Callable[[], bool]) -> None:
    def handle(self: Any, tx: Any, args: list, kwargs: dict) -> Any:
        return VariableTracker.build(tx, stand_in).call_function(tx, args, kwargs) if is_wanted() else None

    _intercept(function, handle)
