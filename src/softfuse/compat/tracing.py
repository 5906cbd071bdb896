"""Tracing Dynamo's graph down to ATen ops, and handing the result to Inductor."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._guards import TracingContext
from torch._higher_order_ops.effects import with_effects
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import fake_tensor_tls
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._pytree import keystr, tree_flatten_with_path

from softfuse.errors import Unsupported

SET_GRAD_ENABLED = torch._C._set_grad_enabled
CHECKPOINT = tag_activation_checkpoint
# They give nothing that is used, but may raise. In 2.11 the check of an inverse is not yet wrapped as one.
EFFECTS = (with_effects, torch.ops.aten._linalg_check_errors.default)
SDPA = torch._C._nn.scaled_dot_product_attention


def fake_mode() -> Any:
    return TracingContext.get().fake_mode


def with_negative_bases_named(root: fx.GraphModule) -> fx.GraphModule:
    """FX prints `(-2) ** x` as `-2 ** x`, so such a base gets a line of its own. The module is edited in place."""
    for module in (x for x in root.modules() if isinstance(x, fx.GraphModule)):
        powers = module.graph.find_nodes(op="call_function", target=operator.pow)
        if powers := [x for x in powers if repr(x.args[0]).startswith("-")]:
            for power in powers:
                with module.graph.inserting_before(power):
                    base = module.graph.call_function(operator.neg, (-power.args[0],))
                base.meta = power.meta | dict.fromkeys({"val", "example_value"} & power.meta.keys(), power.args[0])
                power.update_arg(0, base)
            module.recompile()
    return root


class _Tokens(dict):
    """An op with an effect asks for one. PyTorch would make it another argument of the graph."""

    def __contains__(self, effect: object) -> bool:
        return True

    def __missing__(self, effect: object) -> torch.Tensor:
        return torch.empty(0)


def functionalised(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function without mutation, but for a `copy_` to each edited argument at its end.

    `torch.func.functionalize` would fix symbolic sizes, and leave the mutation inside composite ops.
    """

    def run(*args: Any) -> Any:
        wrapped: list[Any] = []

        def keeping_arguments(*inner: Any) -> Any:
            wrapped.extend(inner)
            return function(*inner)

        mode = FunctionalTensorMode()
        mode._tokens = _Tokens()
        result = dispatch_functionalize(keeping_arguments, mode)(*args)
        for arg, wrapper in zip(args, wrapped, strict=True):
            if isinstance(arg, torch.Tensor) and torch._functionalize_has_metadata_mutation(wrapper.elem):  # type: ignore[attr-defined]
                raise Unsupported("changes the shape of an argument in place")
            if isinstance(arg, torch.Tensor) and torch._functionalize_has_data_mutation(wrapper.elem):  # type: ignore[attr-defined]
                arg.copy_(wrapper.from_functional())
        return result

    return run


def graph_being_traced() -> torch.fx.Graph:
    return get_proxy_mode().tracer.graph  # type: ignore[union-attr]


def is_tracing() -> bool:
    has_modes = torch._C._len_torch_dispatch_stack() > 0  # which is quicker to ask
    return has_modes and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def leaves_with_paths(tree: Any) -> list[tuple[str, Any]]:
    return [(keystr(path), leaf) for path, leaf in tree_flatten_with_path(tree)[0]]


@contextlib.contextmanager
def faking_meta_constants() -> Iterator[None]:
    """While Dynamo traces, `torch.tensor(..., device="meta")` gives a real tensor, which other ops would refuse."""
    before, fake_tensor_tls.allow_non_fake_inputs_override = fake_tensor_tls.allow_non_fake_inputs_override, True
    try:
        yield
    finally:
        fake_tensor_tls.allow_non_fake_inputs_override = before


def compile_with_inductor(module: torch.fx.GraphModule, inputs: Sequence[Any], mode: str | None) -> Any:
    from torch._inductor import list_mode_options
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(module, inputs, config_patches=list_mode_options(mode) if mode else None)
