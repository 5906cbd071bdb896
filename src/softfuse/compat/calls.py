"""Calling a function under Dynamo, with less overhead than `torch.compile`'s wrapper has."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch._dynamo
from torch._C._dynamo.eval_frame import set_eval_frame
from torch._dynamo import convert_frame, eval_frame
from torch._dynamo.exc import InternalTorchDynamoError, ShortenTraceback, TorchRuntimeError
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._guards import TracingContext
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.utils._python_dispatch import any_torch_dispatch_mode_on_stack

from softfuse.compat.transforms import compiling_under_transforms, end_transforms, is_transformed

_F = TypeVar("_F", bound=Callable[..., Any])

dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback  # None, unless a compiled function is running
# A later wrapper may do something that `compiled` must not leave out.
_FIRST_UNREAD_WRAPPER = "2.14"
_SKIPPED = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)  # with all that it calls
_SKIPPED_ONCE = ConvertFrameReturn(_SKIPPED, apply_to_code=False)


def config_setter(**changes: Any) -> Callable[[], Callable[[], None]]:
    """A function that changes Dynamo's settings and returns their undoing, far faster than `config.patch`."""
    return torch._dynamo.config._make_closure_patcher(**changes)  # type: ignore[attr-defined]


def hidden_from_dynamo(function: _F) -> _F:
    """For what autograd calls back while a compiled function runs. Unlike `torch.compiler.disable`, it is free."""
    eval_frame.set_code_exec_strategy(function.__code__, _SKIPPED)
    return function


class FailedTrace(NamedTuple):
    error: Exception
    frame: int

    def forgive(self) -> None:
        """Dynamo gives up on a frame after so many attempts, also if the arguments were at fault in each."""
        if convert_frame.FRAME_COMPILE_COUNTER[self.frame] > 0:
            convert_frame.FRAME_COMPILE_COUNTER[self.frame] -= 1


def compiled(
    function: Callable, backend: Callable, compiling: Callable[..., Any], note_failure: Callable[[FailedTrace], None]
) -> Callable[[tuple, dict], Any]:
    """`torch.compile`, as a function of `args` and `kwargs`. Each frame is compiled within `compiling(its code)`.

    One that Dynamo fails to trace runs in eager, for this call only: the arguments may be at fault. The call cannot
    just be made again, since the frames before a graph break have had their effects.

    PyTorch's wrapper takes longer than a small kernel, for the sake of stances, tracers and transforms. Where none is
    at work, this only hands Dynamo's callback to the interpreter. Guards are checked there, as ever.
    """
    context: Any = torch._dynamo.optimize(backend)
    if not hasattr(context, "callback"):  # TORCHDYNAMO_DISABLE
        return lambda args, kwargs: function(*args, **kwargs)
    convert = context.callback

    def callback(frame: Any, cache_entry: Any, frame_state: dict[str, Any], *others: Any) -> Any:
        if any_torch_dispatch_mode_on_stack():  # Dynamo would skip this code from now on
            if frame.f_code is function.__code__:
                note_failure(FailedTrace(RuntimeError("a TorchDispatchMode, such as a counter of FLOPs, is on"), -1))
            return _SKIPPED_ONCE
        with compiling(frame.f_code):
            try:
                return convert(frame, cache_entry, frame_state, *others)
            except (TorchRuntimeError, InternalTorchDynamoError, AssertionError) as error:
                note_failure(FailedTrace(error, frame_state.get("_id", -1)))
                torch._dynamo.utils.counters["frames"]["total"] -= 1  # it is not given up on
                return _SKIPPED_ONCE

    # The cache's key.
    callback._torchdynamo_orig_backend = convert._torchdynamo_orig_backend  # type: ignore[attr-defined]
    context.callback = callback
    wrapper = context(function)
    needs_wrapper = torch._dynamo.config.compiled_autograd or torch.__version__ >= _FIRST_UNREAD_WRAPPER
    inner, usual = wrapper._torchdynamo_orig_callable, eval_frame.DynamoStance()

    def call(args: tuple, kwargs: dict) -> Any:
        if needs_wrapper or is_transformed() or vars(eval_frame._stance) != vars(usual) or _is_captured():
            with compiling(None), compiling_under_transforms() if is_transformed() else contextlib.nullcontext():
                return wrapper(*args, **kwargs)
        with torch._C._PreserveDispatchKeyGuard():  # type: ignore[attr-defined]
            prior = set_eval_frame(callback)
            try:
                return inner(*args, **kwargs)
            except BaseException as error:
                set_eval_frame(None)
                end_transforms()
                if isinstance(error, ShortenTraceback):
                    raise error.remove_dynamo_frames() from None
                raise
            finally:
                set_eval_frame(prior)

    return call


def _is_captured() -> bool:
    return bool(TracingContext.try_get() or is_fx_symbolic_tracing() or torch._C._is_tracing())
