"""Where Dynamo's trace of a custom `autograd.Function` would give a wrong derivative without a word."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from softfuse import compat
from softfuse.frontend.labels import label_of, target_name


def leave_to_eager_under_transforms(is_traced_for_us: Callable[[], bool]) -> None:
    """There Dynamo cannot tell which tensors have derivatives, and would trace the bare `forward`."""

    def must_break(dtypes: list[torch.dtype]) -> bool:
        may_have_derivatives = any(x.is_floating_point or x.is_complex for x in dtypes)
        may_have_derivatives &= torch.is_grad_enabled() or not compat.is_only_mapped()
        return compat.is_transformed() and may_have_derivatives and is_traced_for_us()

    compat.break_at_custom_functions(must_break, "an autograd.Function under a transform")


def refuse_second_derivatives(module: fx.GraphModule) -> None:
    """A `backward` is traced without gradients, so its part in a gradient of a gradient would be left out."""
    for owner in [x for x in module.modules() if isinstance(x, fx.GraphModule)]:
        for call in (x for x in owner.graph.nodes if target_name(x) == "autograd_function_apply"):
            backward = operator.attrgetter(call.args[1].target)(owner)
            graph, given = backward.graph, backward.graph.find_nodes(op="placeholder")
            with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
                recording = graph.call_function(torch.is_grad_enabled)
            with graph.inserting_before(output := graph.output_node()):
                guarded = graph.call_function(_guarded, (output.args[0], given, recording, label_of(call).place))
            output.args = (guarded,)
            backward.recompile()


def _guarded(gradients: tuple, given: list[Any], recording: bool, place: str) -> tuple:
    """One that is passed through as it came has kept its history."""
    if not recording or not (sources := [x for x in given if isinstance(x, Tensor) and x.requires_grad]):
        return gradients
    is_cut = (isinstance(x, Tensor) and not any(x is other for other in given) for x in gradients)
    return tuple(_Refusal.apply(x, place, *sources) if cut else x for x, cut in zip(gradients, is_cut, strict=True))


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gradient: Tensor, place: str, *sources: Tensor) -> Tensor:
        context.place = place
        return gradient.detach()

    @staticmethod
    def backward(context: Any, _: Tensor) -> None:
        raise RuntimeError(
            f"The autograd.Function at {context.place} has no second derivative within fused code. Apply it outside,"
            " or in a function that has `@torch.compiler.disable`."
        )
