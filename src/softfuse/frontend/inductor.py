"""Hands what lies around the regions to another backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from softfuse import compat
from softfuse.runtime.progress import log


def inductor(mode: str | None) -> Callable[[fx.GraphModule, Sequence[Any]], Callable | None]:
    """Gives None where Inductor cannot take the graph, which then runs op by op, with its regions still fused."""

    def compile_rest(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable | None:
        try:
            return compat.compile_with_inductor(module, inputs, mode)
        except compat.DYNAMO_RESTARTS:
            raise
        except Exception:
            log.warning("Inductor failed on a graph, so the ops around its regions run in eager.", exc_info=True)
            return None

    return compile_rest
