"""What the tools are pointed at: a function or a module, fused already or not."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

from softfuse.api import is_users, own_frame, unfused


def as_written(target: Any) -> Any:
    """Without `fuse` or `torch.compile` around it."""
    if isinstance(target, torch.nn.Module):
        return getattr(target, "_orig_mod", target)
    if not callable(target) or isinstance(target, type):
        raise TypeError(f"softfuse needs a function or a module here, not {target!r:.80}")
    if inspect.isfunction(target) and vars(target).get("_torchdynamo_wrapper_id") == id(target):
        return as_written(vars(target)["_torchdynamo_orig_callable"])
    return unfused(target)


def _as_method(function: Callable) -> Callable:
    """Paths of modules begin at `self`, which Dynamo would not see in one of PyTorch's own methods."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    function = as_written(function)
    return function if is_users(function) and function.__code__.co_varnames[:1] == ("self",) else forward


def recompiled(target: Any, compiler: Callable[[Any], Callable]) -> Callable:
    """The target, with `compiler` applied to a copy of its code, so that Dynamo's cache for the original is spared."""
    target = as_written(target)
    if isinstance(target, torch.nn.Module) and "forward" not in vars(target):
        forward = recompiled(_as_method(type(target).forward), compiler)
        twin: Any = object.__new__(type(type(target).__name__, (type(target),), {"forward": forward}))
        object.__setattr__(twin, "__dict__", vars(target))
        return twin
    if inspect.ismethod(target):
        return types.MethodType(recompiled(target.__func__, compiler), target.__self__)
    if not is_users(target):
        return compiler(own_frame(target))
    copy = types.FunctionType(target.__code__.replace(), target.__globals__, closure=target.__closure__)
    copy.__defaults__, copy.__kwdefaults__ = target.__defaults__, target.__kwdefaults__
    return compiler(copy)
