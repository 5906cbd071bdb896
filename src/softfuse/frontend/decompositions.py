"""Ops that are traced as simpler ones."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from softfuse import compat

aten = torch.ops.aten


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """What `scaled_dot_product_attention` means."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    return dropout(aten._safe_softmax(scores, -1).to(value.dtype), dropout_p) @ value


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """One op on every device. On the CPU, PyTorch's own is four."""
    if not training or not 0 < p < 1:
        return torch.nn.functional.dropout(input, p, training, inplace)
    dropped = aten.native_dropout(input, p, True)[0]
    return input.copy_(dropped) if inplace else dropped


def _cosines_of_pairs(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Callable[[Any], Tensor] | None:
    """PyTorch's `cosine_similarity` broadcasts first, and then finds each norm again for every pair."""
    along = dim if dim < 0 else dim - max(x1.ndim, x2.ndim)
    first, second = ([compat.hint(size) == 1 for size in x.shape] for x in (x1, x2))
    if first == second or min(x1.ndim, x2.ndim) < -along or first[along] or second[along]:
        return None

    def unit(x: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(x, dim=along, keepdim=True)
        return x / torch.where(norm < eps, norm - norm.detach() + eps, norm)  # its gradient ignores the bound

    return lambda example: (unit(x1.to(example.dtype)) * unit(x2.to(example.dtype))).sum(along)


def _fill_diagonal(x: Tensor, fill: Any) -> Tensor:
    return x.masked_fill_(torch.eye(*x.shape, dtype=torch.bool, device=x.device), fill)


def _autocast(x: Any) -> Any:
    lowered = isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64
    active = lowered and torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type)
    return x.to(torch.get_autocast_dtype(x.device.type)) if active else x


def respelling(target: Any, args: tuple, kwargs: dict) -> Callable[[Any], Tensor] | None:
    """For a call that tracing would hide or spoil, a function from the example of its result to the result."""
    if target is torch.nn.functional.dropout or (target is torch.dropout and not kwargs):
        return lambda example: dropout(*args, **kwargs)
    if target == "fill_diagonal_" and len(args) == 2 and not kwargs and args[0].ndim == 2:
        return lambda example: _fill_diagonal(*args)
    if target is torch.cosine_similarity:
        return _cosines_of_pairs(*args, **kwargs)
    if target is not compat.SDPA:
        return None
    given = {name: _autocast(x) for name, x in inspect.signature(attention).bind(*args, **kwargs).arguments.items()}
    mask, dtype = given.get("attn_mask"), given["query"].dtype
    # With arguments that it refuses, PyTorch's own function has the last word.
    fits = mask is None or mask.dtype in (torch.bool, torch.float32, dtype)
    if not fits or not dtype == given["key"].dtype == given["value"].dtype:
        return None
    return lambda example: attention(**given)


def _filled(number: Any, like: bool) -> Callable[..., Tensor]:
    """A new tensor needs only the shape of its model, which may then go unstored."""

    def create(model: Tensor, *args: Any, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
        shape, fill = (model.shape, args) if like else (args[0], args[1:])
        return torch.full(shape, fill[0] if fill else number, dtype=dtype or model.dtype, device=device or model.device)

    return create


def _copy(old: Tensor, new: Tensor, non_blocking: bool = False) -> Tensor:
    """The functional form of `copy_`, which has no derivative of its own. It keeps the layout of `new`."""
    return new.to(old.device, old.dtype).expand(old.shape).clone()


def _cast_number(x: Any, dtype: Any = None, **_: Any) -> Any:
    """`vmap` casts a Python number that meets a batch of scalars."""
    return NotImplemented if isinstance(x, Tensor) else torch.full((), x, dtype=dtype, device="cpu")


DECOMPOSITIONS: dict[Any, Callable[..., Tensor]] = {
    aten._to_copy.default: _cast_number,
    aten.copy.default: _copy,
    aten.zeros_like.default: _filled(0, like=True),
    aten.ones_like.default: _filled(1, like=True),
    aten.full_like.default: _filled(None, like=True),
    aten.new_zeros.default: _filled(0, like=False),
    aten.new_ones.default: _filled(1, like=False),
    aten.new_full.default: _filled(None, like=False),
    aten.zero.default: _filled(0, like=True),
    aten.fill.Scalar: _filled(None, like=True),
    aten.fill.Tensor: _copy,
}
