"""Hands what lies around the regions to Inductor."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from softfuse import compat

_log = logging.getLogger("softfuse")


def with_inductor(module: fx.GraphModule, inputs: Sequence[Any], mode: str | None) -> Callable | None:
    """None if Inductor cannot take the graph, which then runs op by op, with its regions still fused."""
    # The operator's keys hold within one process only, so a graph that has them must not come from a cache.
    settings: Mapping[str, Any] = {"fx_graph_cache": False, **compat.inductor_settings(mode)}
    try:
        with compat.without_autograd_cache():
            return compat.compile_with_inductor(module, inputs, settings)
    except compat.DYNAMO_RESTARTS:
        raise
    except Exception:
        _log.warning("Inductor could not compile a graph, so the ops around its regions run in eager.", exc_info=True)
        return None
