"""`fuse`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
import types
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, overload

import torch

from softfuse import compat
from softfuse.frontend.backend import backend, beside, is_disabled, regions_only
from softfuse.frontend.call import RegionCall
from softfuse.frontend.custom_functions import leave_to_eager_under_transforms
from softfuse.frontend.skips import skips_since, skips_so_far, spells_attention, untraced, worth_reporting
from softfuse.frontend.stock_modules import avoid_graph_breaks
from softfuse.observe import recording
from softfuse.options import Options

F = TypeVar("F", bound=Callable[..., Any])

# Each dtype, grad mode and constant is another graph, and past Dynamo's limit of 8 they would run unfused.
# A side effect inside a checkpoint would break the graph there, and leave all of its layers unfused.
configure = compat.config_setter(
    recompile_limit=128,
    skip_fwd_side_effects_in_bwd_under_checkpoint=True,
    skip_nnmodule_hook_guards=False,  # or a hook that is added after the first call would never run
    record_runtime_overhead=False,
)
_OURS = (backend, beside, regions_only)
_originals: weakref.WeakKeyDictionary[Callable, Callable] = weakref.WeakKeyDictionary()


@overload
def fuse(target: F, *, strict: bool = False, deterministic: bool = False, tune: bool = False) -> F: ...
@overload
def fuse(*, strict: bool = False, deterministic: bool = False, tune: bool = False) -> Callable[[F], F]: ...
def fuse(target: Any = None, *, strict: bool = False, deterministic: bool = False, tune: bool = False) -> Any:
    """Return a function or module that computes the same, with its attention-like regions fused.

    A fused module shares its parameters, buffers and attributes with the original. Where a region cannot be
    fused it runs in PyTorch after a `FallbackWarning`; with `strict=True`, `FusionError` is raised instead.
    With `deterministic=True`, no kernel is used whose last bits could vary from run to run.
    With `tune=True`, a few kernels race on the GPU for each sweep, and the winner is cached.
    """
    if target is None:
        return functools.partial(fuse, strict=strict, deterministic=deterministic, tune=tune)
    options = Options(bool(strict), bool(deterministic), bool(tune))
    if isinstance(target, torch.nn.Module):
        return _fused_module(target, options)
    if not callable(target) or isinstance(target, type):
        raise TypeError(f"softfuse.fuse takes a function or a module, not {target!r:.80}")
    return _fused_function(target, options)


@torch.compiler.assume_constant_result
def _joins_outer_graph(*options: bool) -> bool:
    """Runs while Dynamo traces a caller, whose backend would otherwise compile the regions as ordinary code.

    After a graph break Dynamo begins again at the fused function itself, which then compiles on its own.
    """
    if recording.is_observing() or is_disabled():
        return True
    if (inlined := compat.is_inlined()) and not _is_traced_for_us():
        compat.wrap_backend(lambda outer: functools.partial(beside, outer, options=Options(*options)))
    return inlined


def _is_traced_for_us() -> bool:
    return recording.is_observing() or compat.has_backend(_OURS.__contains__)


avoid_graph_breaks(_is_traced_for_us)
leave_to_eager_under_transforms(_is_traced_for_us)
compat.mend_symbolic_arithmetic()


def own_frame(function: Callable) -> Callable:
    """Dynamo skips PyTorch's own functions, and counts recompilations per code object. This gives it a new one."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    code = call.__code__.replace(co_name=getattr(function, "__name__", "call"))
    return types.FunctionType(code, call.__globals__, closure=call.__closure__)


def is_users(function: Callable) -> bool:
    return inspect.isfunction(function) and not (function.__module__ or "").startswith("torch.")


def unfused(function: Callable) -> Callable:
    return _originals.get(function, function) if inspect.isfunction(function) else function


def _has_shards(args: tuple, kwargs: dict[str, Any]) -> bool:
    """Looks no deeper than into the lists and dictionaries among the arguments, since every call pays for it."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    for x in (*args, *kwargs.values()) if kind else ():
        if type(x) is torch.Tensor:
            continue
        items = x.values() if type(x) is dict else x if type(x) in (list, tuple) else None
        if type(x) is kind or (items and any(type(item) is kind for item in items)):
            return True
    return False


@functools.cache
def _backend(options: Options) -> Callable:
    return functools.partial(regions_only, options=options)


def _fused_function(function: Callable, options: Options) -> Callable:
    function, (strict, deterministic, tune) = unfused(function), options
    traced, skips = function if is_users(function) else own_frame(function), Counter[Any]()
    failures: dict[int, compat.FailedTrace] = {}  # by thread

    @contextlib.contextmanager
    def compiling(code: types.CodeType | None) -> Iterator[None]:
        nonlocal skips
        if code and spells_attention(code):
            compat.always_trace(code)
        restore, before = configure(), skips_so_far()
        try:
            yield
        finally:
            restore()
            skips = skips + skips_since(before, code)

    def note_failure(failure: compat.FailedTrace) -> None:
        failures[threading.get_ident()] = failure

    compiled = compat.compiled(traced, _backend(options), compiling, note_failure)

    @functools.cache
    def sharded() -> Callable:
        from softfuse.distributed.calls import on_shards

        return on_shards(traced, options)

    def run(args: tuple, kwargs: dict[str, Any]) -> Any:
        if is_disabled() or recording.is_observing():
            return function(*args, **kwargs)
        if _has_shards(args, kwargs):
            return sharded()(*args, **kwargs)
        earlier, calls = skips, RegionCall.calls
        try:
            result = compiled(args, kwargs)
        except Exception:
            if failure := failures.get(threading.get_ident()):  # eager raised too, so the arguments were at fault
                failure.forgive()
            raise
        finally:
            failure = failures.pop(threading.get_ident(), None) if failures else None
        ran_a_region = RegionCall.calls > calls
        if failure:
            untraced(failure.error).report(strict, is_new=True)
        elif skips is not earlier and (new := worth_reporting(skips - earlier, ran_a_region)):
            new.report(strict, is_new=True)
        elif not ran_a_region and (old := worth_reporting(skips, ran_a_region)):  # Dynamo counts a skip only once
            old.report(strict, is_new=False)
        return result

    run_apart = torch.compiler.disable(run)  # an outer torch.compile would take the code for its own backend

    @functools.wraps(function)
    def fused(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return run(args, kwargs) if compat.dynamo_callback() is None else run_apart(args, kwargs)
        return function(*args, **kwargs) if _joins_outer_graph(strict, deterministic, tune) else run_apart(args, kwargs)

    _originals[fused] = function
    return fused


@functools.cache
def _fused_class(original: type[torch.nn.Module], options: Options) -> type:
    def reduce(self: torch.nn.Module, protocol: int) -> tuple:
        return _empty_module, (original, *options), self.__getstate__()

    members = {"forward": _fused_function(original.forward, options), "__reduce_ex__": reduce}
    return type(
        original.__name__, (original,), {**members, "__module__": original.__module__, "_softfuse_class": original}
    )


def _empty_module(original: Any, *options: bool) -> Any:
    """Pickles of fused modules name this function."""
    return object.__new__(_fused_class(original, Options(*options)))


def _fused_module(module: torch.nn.Module, options: Options) -> torch.nn.Module:
    if "forward" in vars(module):
        raise TypeError("this module's `forward` was replaced on the instance; pass `module.forward` to softfuse.fuse")
    fused = _empty_module(vars(type(module)).get("_softfuse_class", type(module)), *options)
    object.__setattr__(fused, "__dict__", vars(module))
    return fused
