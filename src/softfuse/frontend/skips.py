"""Code that Dynamo leaves to run in eager. No backend is ever shown it, so only Dynamo's counts tell."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container

from torch import fx

from softfuse import compat
from softfuse.frontend.regions import Unfused

_FRAME = Unfused(
    "Dynamo gave up on a function, most likely at a graph break inside a loop, and nothing was fused."
    " TORCH_LOGS=graph_breaks shows where; fuse a smaller function that leaves the break outside.",
    True,
)
_STOCK_LAYERS = Unfused(
    "There is a graph break inside torch.nn's transformer, so PyTorch's own attention runs unfused there."
    " TORCH_LOGS=graph_breaks shows where.",
    True,
)
_CHECKPOINT = Unfused(
    "Dynamo could not trace an activation checkpoint, so its code runs unfused. If a side effect is the cause,"
    " set torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint, as softfuse.fuse does.",
    True,
)
_checkpoints_reported = compat.checkpoints_skipped()


def skips_so_far() -> Counter[Unfused]:
    return Counter({_FRAME: compat.frames_skipped(), _STOCK_LAYERS: compat.breaks_in_stock_layers()})


def worth_reporting(skips: Container[Unfused], ran_a_region: bool) -> Unfused | None:
    """Any frame may be skipped without harm, if the attention is elsewhere. Stock layers always hold some."""
    if _STOCK_LAYERS in skips:
        return _STOCK_LAYERS
    return _FRAME if _FRAME in skips and not ran_a_region else None


def untraced(error: Exception) -> Unfused:
    cause = str(error).partition("\n")[0]
    return Unfused(f"Dynamo could not trace this call, or a part of it, so that ran unfused ({cause}).", True)


def skipped_after(module: fx.GraphModule) -> list[Unfused]:
    """The graph before a break can report it at each call, and under `torch.compile` too."""
    return [_STOCK_LAYERS] * compat.claim_break_in_stock_layers(module)


def newly_skipped_checkpoints() -> list[Unfused]:
    global _checkpoints_reported
    before, _checkpoints_reported = _checkpoints_reported, compat.checkpoints_skipped()
    return [_CHECKPOINT] * (_checkpoints_reported > before)
