"""Code that Dynamo leaves to run in eager. No backend is ever shown it, so only Dynamo's counts tell."""

from __future__ import annotations

import dis
import types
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
_FRAME_WITH_ATTENTION = Unfused(
    "Dynamo gave up on a function with two products and a softmax, most likely at a graph break inside a loop."
    " TORCH_LOGS=graph_breaks shows where; move the attention into a function of its own.",
    True,
)
_SEQUENCE = Unfused(
    "Dynamo does not trace `checkpoint_sequential`, so nothing more is fused before its last segment."
    " Call `checkpoint` for each segment instead.",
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
    frames, layers, sequences = compat.frames_skipped(), compat.breaks_in_stock_layers(), compat.sequences_skipped()
    return Counter({_FRAME: frames, _STOCK_LAYERS: layers, _SEQUENCE: sequences})


def skips_since(before: Counter[Unfused], code: types.CodeType | None) -> Counter[Unfused]:
    """While Dynamo was at work on this code, if that is known."""
    new = skips_so_far() - before
    return new + Counter([_FRAME_WITH_ATTENTION] if _FRAME in new and code and spells_attention(code) else [])


def spells_attention(code: types.CodeType) -> bool:
    """A softmax behind one product is likelier to be a model's head."""
    words = Counter(x.argval if isinstance(x.argval, str) else x.argrepr for x in dis.get_instructions(code))
    products = sum(words[x] for x in ("@", "matmul", "bmm", "baddbmm", "mm", "addmm", "einsum", "tensordot"))
    return (products > 1 and "softmax" in words) or "scaled_dot_product_attention" in words


def worth_reporting(skips: Container[Unfused], ran_a_region: bool) -> Unfused | None:
    """Any frame may be skipped without harm, if the attention is elsewhere. Stock layers always hold some."""
    causes = _STOCK_LAYERS, _SEQUENCE, _FRAME_WITH_ATTENTION if ran_a_region else _FRAME
    return next((x for x in causes if x in skips), None)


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
