"""Derives fused forward and backward kernels from attention written in plain PyTorch."""

from softfuse.api import fuse
from softfuse.errors import FallbackWarning, FusionError
from softfuse.observe.explain import explain

__all__ = ["FallbackWarning", "FusionError", "explain", "fuse"]
