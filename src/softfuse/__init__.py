"""Derives fused forward and backward kernels from attention written in plain PyTorch."""

from softfuse.api import fuse
from softfuse.errors import FallbackWarning, FusionError
from softfuse.observe.compare import compare
from softfuse.observe.explain import explain
from softfuse.observe.inspection import inspect
from softfuse.observe.verify import verify

__all__ = ["FallbackWarning", "FusionError", "compare", "explain", "fuse", "inspect", "verify"]
