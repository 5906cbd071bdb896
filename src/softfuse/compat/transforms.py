"""The state of `torch.func` transforms."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses.meta_utils import MetaTensorDescriber
from torch.autograd import forward_ad

without_transforms = temporarily_clear_interpreter_stack


def is_transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode autograd is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_only_mapped() -> bool:
    """Whether no transform but `vmap` is at work."""
    kinds = {x.key() for x in torch._C._functorch.get_interpreter_stack() or ()}
    return kinds <= {torch._C._functorch.TransformType.Vmap} and forward_ad._current_level < 0


def end_transforms() -> None:
    """Those that an error has left at work. A graph has no `finally`."""
    functorch = torch._C._functorch
    while (top := functorch.peek_interpreter_stack()) and top.key() == functorch.TransformType.Vmap:
        functorch._vmap_decrement_nesting()  # in 2.11, the call below would end each twice
    functorch.pop_dynamic_layer_stack_and_undo_to_depth(0)


@contextlib.contextmanager
def compiling_under_transforms() -> Iterator[None]:
    """Dynamo traces under a transform only for backends that run its graph op by op, as ours then does.

    It also refuses views and intermediates there, which are as good as any tensor to us.
    """
    refuse, describe = InstructionTranslator._throw_if_in_functorch, MetaTensorDescriber.describe_tensor

    def as_no_view(self: Any, tensor: torch.Tensor, **options: Any) -> Any:
        found = describe(self, tensor, **options)
        return (
            dataclasses.replace(found, is_view=False, base=None, is_leaf=True) if found.is_functorch_wrapped else found
        )

    InstructionTranslator._throw_if_in_functorch = lambda self: None  # type: ignore[method-assign]
    MetaTensorDescriber.describe_tensor = as_no_view  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        InstructionTranslator._throw_if_in_functorch = refuse  # type: ignore[method-assign]
        MetaTensorDescriber.describe_tensor = describe  # type: ignore[method-assign]


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor
