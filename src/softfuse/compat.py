"""Every private part of PyTorch that softfuse uses. Both 2.11 and 2.13 have them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch._dynamo
from torch._dynamo.exc import RestartAnalysis, TorchRuntimeError
from torch._guards import CompileContext, TracingContext
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

__all__ = [
    "FakeTensor",
    "HigherOrderOperator",
    "OpOverload",
    "TorchRuntimeError",
    "make_fx",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
    "unset_fake_temporarily",
]

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
SET_GRAD_ENABLED = torch._C._set_grad_enabled
DYNAMO_RESTARTS = (RestartAnalysis,)
CHECKPOINT = "tag_activation_checkpoint"
SDPA = torch._C._nn.scaled_dot_product_attention


def fake_mode() -> Any:
    return TracingContext.get().fake_mode


def graph_being_traced() -> torch.fx.Graph:
    return get_proxy_mode().tracer.graph  # type: ignore[union-attr]


def expression(number: Any) -> Any:
    """A SymInt as an int or a sympy expression."""
    if not isinstance(number, SYMBOLIC):
        return number
    expr = number.node.expr
    return int(expr) if expr.is_Integer else expr


def first_expression(number: torch.SymInt) -> Any:
    """The expression before any guard proved it equal to another."""
    return number.node._expr


def hint(number: Any) -> Any:
    """The value seen at capture, or None if it depends on data."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def stride_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The dimensions from the largest stride down."""
    strides = [hint(stride) or float("inf") for stride in tensor.stride()]
    return tuple(sorted(range(tensor.ndim), key=lambda dim: -strides[dim]))


def frames_skipped() -> int:
    """How many frames Dynamo has given up on, and left to run in eager."""
    frames = torch._dynamo.utils.counters["frames"]
    return frames["total"] - frames["ok"]


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def ends_in_graph_break(module: torch.fx.GraphModule) -> str | None:
    reason = getattr(module, "compile_subgraph_reason", None)
    return str(reason.reason).strip().splitlines()[0] if reason and reason.graph_break else None


def is_last_recompilation() -> bool:
    compile_id = CompileContext.current_compile_id()
    return bool(compile_id and (compile_id.frame_compile_id or 0) + 1 == torch._dynamo.config.recompile_limit)


def config_setter(**changes: Any) -> Callable[[], Callable[[], None]]:
    """A function that changes Dynamo's settings and returns their undoing, far faster than `config.patch`."""
    return torch._dynamo.config._make_closure_patcher(**changes)  # type: ignore[attr-defined]


def no_autocast() -> Any:
    return torch._C._DisableAutocast()


def is_tracing() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def evaluate_symbolically(expr: Any, symbols: Mapping[Any, Any]) -> Any:
    return sympy_interp(PythonReferenceAnalysis, dict(symbols), expr)


def inductor_settings(mode: str | None) -> dict[str, Any]:
    import torch._inductor

    return torch._inductor.list_mode_options(mode) if mode else {}


def without_autograd_cache() -> Any:
    import torch._functorch.config

    return torch._functorch.config.patch(enable_autograd_cache=False)


def compile_with_inductor(module: torch.fx.GraphModule, inputs: Sequence[Any], settings: Mapping[str, Any]) -> Any:
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(module, inputs, config_patches=dict(settings))
