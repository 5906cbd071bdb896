"""What softfuse raises and warns."""

from __future__ import annotations

import warnings


class FusionError(RuntimeError):
    """With `strict=True`: a region would have run without a fused kernel."""


class FallbackWarning(UserWarning):
    """A region runs in PyTorch instead of a fused kernel. Its results are still right."""


class Unsupported(Exception):
    """A stage cannot handle its input. The message completes a sentence that starts with the user's code."""

    def __init__(self, cause: str, advice: str | None = None) -> None:
        super().__init__(cause)
        self.advice = advice


class LeftToEager(Unsupported):
    """The user need not be told: either eager will refuse the op in its own words, or fusing it would gain nothing."""

    def __init__(self) -> None:
        super().__init__("")


class Unavailable(Exception):
    """This machine cannot build or run a kernel. The message completes a sentence that starts with "softfuse"."""


class AtomicsRefused(Exception):
    """A sweep that adds a product to memory has no fast kernel for this call. Its pass should be planned without."""


def report_fallback(message: str, strict: bool) -> None:
    if strict:
        raise FusionError(f"{message} (Raised because strict=True.)")
    warnings.warn(f"{message} softfuse.explain() shows the plan; strict=True raises.", FallbackWarning, stacklevel=2)
