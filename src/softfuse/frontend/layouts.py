"""Keeps traced tensors laid out as eager's are. That decides whether `reshape` copies, and so what an edit reaches."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, fx

from softfuse import compat
from softfuse.errors import Unsupported
from softfuse.frontend.edits import aliases_an_argument, example, given_to, tensors_in
from softfuse.frontend.labels import label_of


def as_in_eager(node: fx.Node, result: Any, arguments: Any, edited: Container[Any]) -> Any:
    """The result of a call that edits nothing. `edited` has the storages of the examples that any call edits."""
    examples, is_alias = tensors_in(example(node)), aliases_an_argument(node)
    if any(compat.storage(x) in edited for x in (*examples, *given_to(node))):
        own, given = ({*map(compat.storage, tensors_in(x))} for x in (result, arguments))
        if is_alias == own.isdisjoint(given):
            raise Unsupported(
                f"edits a tensor that may or may not be copied at {label_of(node).place}",
                "Use `view` or `clone` there.",
            )
    if is_alias or len(examples) != len(tensors_in(result)):
        return result
    models = iter(examples)
    return compat.tree_map_only(Tensor, lambda x: _laid_out_like(x, next(models)), result)


def restore_layout(edited: Tensor, model: Tensor) -> None:
    """An edit is traced as an op that makes a new tensor, whose strides only a fresh view shows."""
    now = torch.ops.aten.alias(edited)
    if (restored := _laid_out_like(now, model)) is not now:
        edited.copy_(restored)


def view_or_copy(x: Tensor, shape: Any) -> Any:
    """The edit of a view reaches its base by the inverse view, which the new tensor's strides may not allow."""
    try:
        with compat.disable_proxy_modes_tracing():
            x.view(shape)
    except (ValueError, RuntimeError):
        return torch.ops.aten._unsafe_view(x.clone(memory_format=torch.contiguous_format), shape)
    return NotImplemented


def _laid_out_like(x: Tensor, model: Tensor) -> Tensor:
    if x.layout != torch.strided or _order(x) == _order(model):
        return x
    order = compat.stride_order(model)
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.ndim)])


def _order(x: Tensor) -> list[int]:
    return [dim for dim in compat.stride_order(x) if compat.hint(x.shape[dim]) != 1]
