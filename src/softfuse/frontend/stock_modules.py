"""The shortcuts by which PyTorch's own attention and transformer modules would hide their scores from us."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from softfuse import compat
from softfuse.frontend.labels import target_name
from softfuse.frontend.regions import Unfused

_FAST_PATHS = ("_transformer_encoder_layer_fwd", "_native_multi_head_attention")
_BACKENDS = (SDPBackend.FLASH_ATTENTION, SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION)


def avoid_graph_breaks(is_traced_for_us: Callable[[], bool]) -> None:
    """Graphs for other backends are traced as before."""
    _trace_masks(is_traced_for_us)
    _trace_flags(is_traced_for_us)
    _trace_choices_of_backend(is_traced_for_us)


def _trace_masks(is_traced_for_us: Callable[[], bool]) -> None:
    """PyTorch reads a mask on the host for a hint, and warns of mixed types. Either leaves every layer untraced."""
    detect, canonical = map(_copied, (compat.detect_causal_mask, compat.canonical_mask))

    is_ours = torch.compiler.assume_constant_result(is_traced_for_us)

    @torch.compiler.assume_constant_result
    def needs_no_hint() -> bool:
        return is_traced_for_us() and _has_stock_layers(compat.calling_module())

    def hint(mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
        return is_causal is True if needs_no_hint() else detect(mask, is_causal, size)

    def quiet(
        mask: Tensor | None,
        mask_name: str,
        other_type: Any,
        other_name: str,
        target_type: Any,
        check_other: bool = True,
    ) -> Tensor | None:
        return canonical(mask, mask_name, other_type, other_name, target_type, check_other and not is_ours())

    for original, stand_in in ((compat.detect_causal_mask, hint), (compat.canonical_mask, quiet)):
        with contextlib.suppress(ValueError, TypeError):  # someone else was first, or its arguments have changed
            torch.compiler.substitute_in_graph(original)(stand_in)


def _trace_flags(is_traced_for_us: Callable[[], bool]) -> None:
    """Such as `is_causal=length > 1`. The scores lie within these calls, so no graph would see them and warn."""
    for attention in (compat.SDPA, torch.nn.functional.multi_head_attention_forward):
        compat.specialise_flags(attention, is_traced_for_us)


def _trace_choices_of_backend(is_traced_for_us: Callable[[], bool]) -> None:
    """Dynamo traces `sdpa_kernel`, but not the older `sdp_kernel`, which leaves the attention within it unfused."""
    if hasattr(torch.backends.cuda, "sdp_kernel"):
        compat.trace_instead(torch.backends.cuda.sdp_kernel, _with_backends, is_traced_for_us)


def _with_backends(
    enable_flash: bool = True, enable_math: bool = True, enable_mem_efficient: bool = True, enable_cudnn: bool = True
) -> Any:
    enabled = enable_flash, enable_math, enable_mem_efficient, enable_cudnn
    return sdpa_kernel([backend for backend, is_on in zip(_BACKENDS, enabled, strict=True) if is_on])


def _copied(function: Any) -> Callable[..., Any]:
    """A copy is not replaced in turn."""
    return types.FunctionType(function.__code__, function.__globals__)


def _has_stock_layers(stack: Any) -> bool:
    """To these a mask means the same without the hint. A layer of the user's may read the hint alone."""

    def is_stock(module: Any, method: str) -> bool:
        return getattr(getattr(module, method, None), "__globals__", {}).get("__name__", "").startswith("torch.nn.")

    return hasattr(stack, "layers") and all(
        is_stock(x, "forward") and is_stock(x, "_sa_block") and is_stock(x.self_attn, "forward") for x in stack.layers
    )


def fast_paths(nodes: Iterable[fx.Node]) -> list[Unfused]:
    """They cannot be traced as the usual path, since they read any mask as one of booleans."""
    message = (
        "A layer of torch.nn takes PyTorch's fast path for inference, so it runs unfused."
        " Call torch.backends.mha.set_fastpath_enabled(False) to fuse it."
    )
    return [Unfused(message, True)] * any(x.op == "call_function" and target_name(x) in _FAST_PATHS for x in nodes)
