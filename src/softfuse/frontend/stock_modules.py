"""The shortcuts by which PyTorch's own transformer modules would hide their attention from us."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable

import torch
from torch import Tensor, fx

from softfuse import compat
from softfuse.frontend.labels import target_name
from softfuse.frontend.regions import Unfused

_FAST_PATHS = ("_transformer_encoder_layer_fwd", "_native_multi_head_attention")


def keep_masks_unread(is_traced_for_us: Callable[[], bool]) -> None:
    """For a hint to its kernels, PyTorch reads a mask on the host. That break would leave every layer untraced.

    The mask means the same without the hint. Graphs for other backends are traced as before.
    """
    is_ours, detect = torch.compiler.assume_constant_result(is_traced_for_us), compat.detect_causal_mask
    original = types.FunctionType(detect.__code__, detect.__globals__)  # a copy, which is not replaced in turn

    def hint(mask: Tensor | None, is_causal: bool | None = None, size: int | None = None) -> bool:
        return is_causal is True if is_ours() else original(mask, is_causal, size)

    with contextlib.suppress(ValueError, TypeError):  # someone else was first, or its arguments have changed
        torch.compiler.substitute_in_graph(detect)(hint)


def fast_paths(graph: fx.Graph) -> list[Unfused]:
    """They cannot be traced as the usual path, since they read any mask as one of booleans."""
    message = (
        "A layer of torch.nn takes PyTorch's fast path for inference, so it runs unfused."
        " Call torch.backends.mha.set_fastpath_enabled(False) to fuse it."
    )
    return [Unfused(message, True)] * any(
        x.op == "call_function" and target_name(x) in _FAST_PATHS for x in graph.nodes
    )
