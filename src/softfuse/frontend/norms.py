"""Batch, instance and group norms of scores, spelled in ops that a region can hold.

Any other such norm keeps PyTorch's own kernel.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections import Counter
from collections.abc import Callable, Container
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from softfuse import compat
from softfuse.frontend.edits import example, running_statistics
from softfuse.frontend.seeds import product_seeds, reached
from softfuse.ir.nodes import HALVES

# Makes a call when the graph runs, which tracing does not look into.
Later: TypeAlias = Callable[..., Any]


def norms_of_scores(graph: fx.Graph, parameters: Container[fx.Node]) -> set[fx.Node]:
    """Nodes of Dynamo's graph."""
    sources = {node.meta["source"] for node in graph.nodes if "source" in node.meta}
    norms = [x for x in sources if x.target in _SPELLINGS]
    # A region reads its inputs late, when another call may have edited them.
    callers = Counter(statistic for x in norms for statistic in running_statistics(x))
    plain = {x for x in norms if _is_plain(x) and all(callers[y] == 1 for y in running_statistics(x))}
    seeds = product_seeds(graph, parameters) if plain else []
    return plain.intersection(x.meta.get("source") for seed in seeds if seed.evident for x in reached(seed.node))


def _is_plain(norm: fx.Node) -> bool:
    """Whether its numbers are fixed, and its dtypes such as eager accepts."""
    x, *others = given = list(map(example, norm.all_input_nodes))
    if not all(isinstance(y, Tensor) for y in given):
        return False
    dtypes = {y.dtype for y in others}
    return dtypes <= {x.dtype} or (x.dtype in HALVES and dtypes == {torch.float32})


def spelled_norm(target: Any, args: tuple, kwargs: dict, dtype: torch.dtype, later: Later) -> Tensor:
    given = inspect.signature(target).bind(*args, **kwargs)
    given.apply_defaults()
    x, weight, bias = (given.arguments.pop(name) for name in ("input", "weight", "bias"))
    weight, bias = (None if term is None else _by_channel(term, x) for term in (weight, bias))
    y = _SPELLINGS[target](x.to(torch.promote_types(x.dtype, torch.float32)), later, **given.arguments)
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).to(dtype)


def _by_channel(numbers: Tensor, x: Tensor) -> Tensor:
    return numbers.reshape(-1, *[1] * (x.ndim - 2))


def _standardised(x: Tensor, dims: tuple[int, ...], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    variance, mean = torch.var_mean(x, dims, correction=0, keepdim=True)
    return (x - mean) * (variance + eps).rsqrt(), mean, variance


def _group_norm(x: Tensor, later: Later, num_groups: int, eps: float) -> Tensor:
    return _standardised(x.unflatten(1, (num_groups, -1)), (*range(2, x.ndim + 1),), eps)[0].flatten(1, 2)


def _channel_norm(
    pooled: tuple[int, ...],
    x: Tensor,
    later: Later,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    training: bool = False,
    use_input_stats: bool = False,
) -> Tensor:
    if not (training or use_input_stats):
        assert running_mean is not None and running_var is not None
        # Both are new tensors, since a later call may move the statistics before the backward pass reads them.
        shift, gain = -running_mean, (running_var.to(x.dtype) + eps).rsqrt()
        return (x + _by_channel(shift, x)) * _by_channel(gain, x)
    dims = (*pooled, *range(2, x.ndim))
    y, mean, variance = _standardised(x, dims, eps)
    count = math.prod(x.shape[dim] for dim in dims)
    for running, found in ((running_mean, mean), (running_var, variance * count / (count - 1))):
        if running is not None:
            later(_move_towards, running, found.detach(), momentum)
    return y


def _move_towards(running: Tensor, found: Tensor, momentum: float) -> None:
    """Unseen by autograd, as in eager. An earlier call may have saved the tensor for its backward pass."""
    moved = running.to(found.dtype) * (1 - momentum) + found.mean(0).flatten() * momentum
    (running if compat.is_transformed() else running.data).copy_(moved)


_SPELLINGS: dict[Any, Callable[..., Tensor]] = {
    F.batch_norm: functools.partial(_channel_norm, (0,)),
    F.instance_norm: functools.partial(_channel_norm, ()),
    F.group_norm: _group_norm,
}
