"""Keeps traced tensors laid out as eager's are. That decides whether `reshape` copies, and so what an edit reaches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from softfuse import compat
from softfuse.errors import Unsupported
from softfuse.frontend.edits import (
    aliases_an_argument,
    edited_storages,
    example,
    given_to,
    reshaped_examples,
    tensors_in,
)
from softfuse.frontend.labels import label_of


class Layouts:
    """Follows Dynamo's graph in order, and takes eager's layouts from its examples."""

    def __init__(self, graph: fx.Graph) -> None:
        self.reshaped = reshaped_examples(graph.nodes)
        self.edits_to_come = Counter(x for node in graph.nodes for x in edited_storages(node))

    def of_result(self, node: fx.Node, result: Any, arguments: Any) -> Any:
        """That of a call which edits nothing."""
        examples, is_alias = tensors_in(example(node)), aliases_an_argument(node)
        if any(self.edits_to_come[compat.storage(x)] for x in (*examples, *given_to(node))):
            own, given = ({*map(compat.storage, tensors_in(x))} for x in (result, arguments))
            if is_alias == own.isdisjoint(given):
                raise Unsupported(
                    f"edits a tensor that may or may not be copied at {label_of(node).place}",
                    "Put a `clone` there, or make the edit out of place.",
                )
        if is_alias or len(examples) != len(tensors_in(result)):
            return result
        models = iter(examples)
        return compat.tree_map_only(Tensor, lambda x: self._laid_out_like(x, next(models)), result)

    def after_edit(self, edited: Sequence[Tensor], models: Sequence[Tensor]) -> None:
        """An edit is traced as an op that makes a new tensor, whose strides only a fresh view shows."""
        self.edits_to_come.subtract(set(map(compat.storage, models)))
        for x, model in zip(edited, models, strict=True):
            now = torch.ops.aten.alias(x)
            if (restored := self._laid_out_like(now, model)) is not now:
                x.copy_(restored)

    def _laid_out_like(self, x: Tensor, model: Tensor) -> Tensor:
        if x.layout != torch.strided or id(model) in self.reshaped or _order(x) == _order(model):
            return x
        order = compat.stride_order(model)
        return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.ndim)])


def view_or_copy(x: Tensor, shape: Any) -> Any:
    """The edit of a view reaches its base by the inverse view, which the new tensor's strides may not allow."""
    try:
        with compat.disable_proxy_modes_tracing():
            x.view(shape)
    except (ValueError, RuntimeError):
        return torch.ops.aten._unsafe_view(x.clone(memory_format=torch.contiguous_format), shape)
    return NotImplemented


def _order(x: Tensor) -> list[int]:
    return [dim for dim in compat.stride_order(x) if compat.hint(x.shape[dim]) != 1]
