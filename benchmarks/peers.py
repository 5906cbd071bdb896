"""The programs as a PyTorch expert would speed them up today: the rivals to beat.

`rivals(name, args)` maps a rival's name to a function that takes the program's own arguments.
FlexAttention's block masks are built once, outside the timed call, which favours it.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable

import torch
import torch.nn.functional as F
from programs import PROGRAMS
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

SDPA_OPTIONS = {
    "plain": {},
    "handwritten": {},
    "causal": {"is_causal": True},
    "wide_keys": {"is_causal": True},
    "grouped_query": {"is_causal": True, "enable_gqa": True},
}


def rivals(name: str, args: tuple) -> dict[str, Callable]:
    found = {"eager": PROGRAMS[name].fn, "inductor": torch.compile(PROGRAMS[name].fn, dynamic=False)}
    try:
        if flex := _flex(name, args):
            found["flex"] = torch.compile(flex, dynamic=False)
    except Exception as error:  # the block mask is built here, and may not fit in memory
        found["flex"] = _raising(error.with_traceback(None))  # whose frames would hold that memory
    if name == "nearest_neighbour" and importlib.util.find_spec("pykeops"):
        found["keops"] = _keops_neighbour
    if name in SDPA_OPTIONS:
        found["sdpa"] = _sdpa(SDPBackend.FLASH_ATTENTION, SDPA_OPTIONS[name])
        if args[0].is_cuda:
            found["cudnn"] = _sdpa(SDPBackend.CUDNN_ATTENTION, SDPA_OPTIONS[name])
    return found


def _raising(error: Exception) -> Callable:
    def fail(*args: object) -> None:
        raise error

    return fail


def _keops_neighbour(points, centres):
    """KeOps has no gradient of a minimum, so the distance to the centre that it finds is taken in PyTorch."""
    from pykeops.torch import LazyTensor

    nearest = LazyTensor(points.detach()[:, None]).sqdist(LazyTensor(centres.detach()[None])).argmin(dim=1)[:, 0]
    return (points - centres[nearest]).square().sum(-1), nearest


def _sdpa(backend: SDPBackend, options: dict) -> Callable:
    def attend(q, k, v):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, **options)

    return attend


def _flex(name: str, args: tuple) -> Callable | None:
    def blocks(visible, batched=False):
        q, k = args[:2]
        batch = q.shape[0] if batched else None
        return create_block_mask(visible, batch, None, q.shape[-2], k.shape[-2], device=q.device)

    def masked(visible, batched=False, **options):
        mask = blocks(visible, batched)
        return lambda q, k, v, *_: flex_attention(q, k, v, block_mask=mask, **options)

    def past(b, h, i, j):
        return j <= i

    extra = args[-1]
    match name:
        case "plain" | "handwritten":
            return lambda q, k, v: flex_attention(q, k, v)
        case "causal" | "wide_keys":
            return masked(past)
        case "grouped_query":
            return masked(past, enable_gqa=True)
        case "sliding_window":
            return masked(lambda b, h, i, j: (j <= i) & (i - j < extra))
        case "prefix_lm":
            return masked(lambda b, h, i, j: (j <= i) | (j < extra[b]), batched=True)
        case "documents":
            return masked(lambda b, h, i, j: (j <= i) & (extra[b, i] == extra[b, j]), batched=True)
        case "additive_padding":
            return masked(lambda b, h, i, j: ~extra[b, j], batched=True)
        case "decode":
            return masked(lambda b, h, i, j: j < extra[b], batched=True, enable_gqa=True)
        case "neighbourhood":
            return masked(lambda b, h, i, j: ((i // 32 - j // 32).abs() <= 3) & ((i % 32 - j % 32).abs() <= 3))
        case "softcap":
            return masked(past, score_mod=lambda s, b, h, i, j: 20 * torch.tanh(s / 20))
        case "alibi":
            heads = args[0].shape[1]
            slope = torch.exp2(-8 * torch.arange(1, heads + 1, device=extra.device) / heads)
            return masked(past, score_mod=lambda s, b, h, i, j: s + slope[h] * (j - i))
        case "relative_bias":
            return lambda q, k, v, table: flex_attention(
                q, k, v, score_mod=lambda s, b, h, i, j: s + table[h, (j - i).clamp(-32, 32) + 32]
            )
        case "forgetting" | "sinks" | "differential":
            mask = blocks(past)
        case _:
            return None

    def forgetting(q, k, v, gate):
        rows = F.logsigmoid(gate.float()).cumsum(-1)
        columns = rows.clone()
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + rows[b, h, i] - columns[b, h, j], mask)

    def sinks(q, k, v, sink):
        out, aux = flex_attention(q, k, v, block_mask=mask, return_aux=AuxRequest(lse=True))
        return (out * torch.sigmoid(aux.lse - sink.view(1, -1, 1))[..., None]).to(v.dtype)

    def differential(q, k, v, weight):
        halves = zip(q.chunk(2, -1), k.chunk(2, -1), strict=True)
        first, second = (flex_attention(a, b, v, block_mask=mask) for a, b in halves)
        return first - weight * second

    return {"forgetting": forgetting, "sinks": sinks, "differential": differential}[name]
