"""What Dynamo knows of the frames that it traces, breaks and skips."""

from __future__ import annotations

import itertools
import os
import traceback
import types
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.resume_execution import TORCH_DYNAMO_RESUME_IN_PREFIX
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import CompileContext
from torch.nn.modules import transformer

GraphBreak = torch._dynamo.exc.Unsupported
DYNAMO_RESTARTS = (RestartAnalysis,)
detect_causal_mask = transformer._detect_is_causal_mask
canonical_mask = torch.nn.functional._canonical_mask


def frames_skipped() -> int:
    """How many frames Dynamo has given up on, and left to run in eager."""
    frames = torch._dynamo.utils.counters["frames"]
    return frames["total"] - frames["ok"]


def always_trace(code: types.CodeType) -> None:
    """Dynamo would skip a frame that has no tensor among its own variables."""
    torch._dynamo.eval_frame.always_optimize_code_objects[code] = True


def breaks_in_stock_layers() -> int:
    """Those that no graph has claimed."""
    return sum(_is_in_stock_layers(x) and not hasattr(x, "is_claimed") for x in torch._dynamo.utils.graph_break_reasons)


def claim_break_in_stock_layers(module: torch.fx.GraphModule) -> bool:
    """Whether the graph ends in one."""
    if (reason := getattr(module, "compile_subgraph_reason", None)) is None:
        return False
    reason.is_claimed = True
    return reason.graph_break and _is_in_stock_layers(reason)


def _is_in_stock_layers(reason: Any) -> bool:
    """Dynamo never resumes within PyTorch's own code. A mask is read only for layers of the user's, where it does."""
    functions = {x.name for x in reason.user_stack if x.filename == transformer.__file__}
    return bool(functions) and detect_causal_mask.__name__ not in functions


def checkpoints_skipped() -> int:
    """How many activation checkpoints Dynamo has left to run in eager."""
    return _breaks_that_name("torch.utils.checkpoint.checkpoint")


def sequences_skipped() -> int:
    return _breaks_that_name("qualname: checkpoint_sequential")


def _breaks_that_name(text: str) -> int:
    return sum(count for cause, count in torch._dynamo.utils.counters["graph_break"].items() if text in cause)


def ends_in_graph_break(module: torch.fx.GraphModule) -> str | None:
    reason = getattr(module, "compile_subgraph_reason", None)
    return str(reason.reason).strip().splitlines()[0] if reason and reason.graph_break else None


def returns_across_a_break(is_beyond: Callable[[types.CodeType], bool]) -> bool:
    """While Dynamo compiles: whether the function's caller is compiled too, but could not take it into its graph.

    Callers count up to `torch.compile`'s wrapper, or the first that `is_beyond`.
    """
    callers = (x.f_code for x, _ in traceback.walk_stack(None))
    stack = itertools.takewhile(lambda x: x.co_name != "compile_wrapper" and not is_beyond(x), callers)
    compiled = (root_code(), *filter(None, map(torch._dynamo.utils.orig_code_map.get, stack)))
    functions = [x for x in compiled if not x.co_name.startswith(TORCH_DYNAMO_RESUME_IN_PREFIX)]
    return any(not x.co_filename.startswith(os.path.dirname(torch.__file__) + os.sep) for x in functions[1:])


def bare_forward(module: torch.fx.GraphModule) -> Callable[..., Any]:
    """Calling the module itself would print its generated code beside any error. Dynamo's generates that lazily."""
    getattr(module, "real_recompile", bool)()
    return module.forward


def is_last_recompilation() -> bool:
    compile_id = CompileContext.current_compile_id()
    return bool(compile_id and (compile_id.frame_compile_id or 0) + 1 == torch._dynamo.config.recompile_limit)


def is_inlined() -> bool:
    """While Dynamo traces: whether it is inside a call, and not in the frame that it began with."""
    translator = InstructionTranslator.current_tx()
    return len(translator.output._current_tx) > 1 and not translator.output.export


def has_backend(is_ours: Callable[[Any], bool]) -> bool:
    """While Dynamo traces: whether that is for such a backend, or a wrapper of one."""
    backend: Any = InstructionTranslator.current_tx().output.compiler_fn
    while backend is not None and not is_ours(backend):
        inner = (getattr(backend, name, None) for name in ("_torchdynamo_orig_backend", "compiler_fn", "func"))
        backend = next(filter(None, inner), None)
    return backend is not None


def calling_module() -> Any:
    """While Dynamo traces: the `self` of the innermost method that it is in."""
    frames = reversed(InstructionTranslator.current_tx().output._current_tx)
    variable = next((x.symbolic_locals["self"] for x in frames if "self" in x.symbolic_locals), None)
    return getattr(variable, "value", None)


def root_code() -> types.CodeType:
    """While Dynamo compiles: the code of the frame that it began with."""
    return InstructionTranslator.current_tx().f_code


def argument_source(placeholder: torch.fx.Node) -> str:
    """The Python expression that Dynamo reads an argument of its graph from, such as `L['self'].weight`."""
    source = getattr(placeholder.meta.get("grapharg"), "source", None)
    name = getattr(source, "name", placeholder.name)
    return name() if callable(name) else name
