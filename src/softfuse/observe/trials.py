"""A call that can be made again and again without leaving a trace, forward and backward."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from softfuse import compat
from softfuse.observe.targets import as_written


def is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


class Trial:
    """Gradients are taken of whatever requires one. If nothing does, every floating-point argument is made to."""

    def __init__(self, target: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        self.target, self.given = as_written(target), (args, kwargs)
        leaves = [getattr(self.target, "__self__", self.target), *compat.tree_leaves(self.given)]
        self.modules = [x for x in leaves if isinstance(x, torch.nn.Module)]
        tensors = [*(x for x in leaves if isinstance(x, Tensor)), *(x for y in self.modules for x in y.parameters())]
        self.all_learn = not any(x.requires_grad for x in tensors)
        devices = [x.device for x in tensors]
        self.device = next((x for x in devices if x.type != "cpu"), torch.device("cpu"))
        if self.device.type == "meta":
            raise ValueError("Meta tensors have no values to check or time. softfuse.explain takes them.")

    def arguments(self) -> tuple[tuple, dict[str, Any]]:
        """Copies, which the call may edit."""
        leaves, structure = compat.tree_flatten(self.given)
        copies: dict[int, Any] = {}
        for x in leaves:
            if id(x) not in copies:
                copies[id(x)] = self.copied(x)
        return compat.tree_unflatten([copies[id(x)] for x in leaves], structure)

    def copied(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            learns = x.requires_grad or (self.all_learn and is_float(x))
            new = x.detach().clone().requires_grad_(learns)
            return torch.nn.Parameter(new, learns) if isinstance(x, torch.nn.Parameter) else new
        with contextlib.suppress(Exception):
            return x if callable(x) else copy.deepcopy(x)
        return x

    def names(self, args: tuple, kwargs: dict[str, Any]) -> dict[int, str]:
        """Of arguments and parameters, by identity."""
        try:
            given = inspect.signature(getattr(self.target, "forward", self.target)).bind(*args, **kwargs).arguments
        except (TypeError, ValueError):
            given = {"args": args, **kwargs}
        names = {id(x): name for module in self.modules for name, x in module.named_parameters()}
        return names | {id(x): name + path for name, y in given.items() for path, x in compat.leaves_with_paths(y)}

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Puts the attributes and buffers of modules, and the state of random numbers, back as they were."""
        owners = [owner for module in self.modules for owner in module.modules()]
        kept = [(owner, name, x, x.clone()) for owner in owners for name, x in owner.named_buffers(recurse=False)]
        attributes = [(vars(owner), dict(vars(owner))) for owner in owners]
        try:
            with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
                yield
        finally:
            for now, before in attributes:
                now.clear()
                now.update(before)
            for owner, name, x, old in kept:
                setattr(owner, name, x)
                if not torch.equal(x, old):
                    x.detach().copy_(old)

    def random_state(self) -> list[Tensor]:
        return [torch.get_rng_state(), *([torch.cuda.get_rng_state(self.device)] if self.device.type == "cuda" else [])]


def outputs_of(result: Any, name: str = "output") -> dict[str, Tensor]:
    found = {}
    for path, x in compat.leaves_with_paths(result):
        if isinstance(x, Tensor):
            found[name + path] = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
        elif isinstance(x, float):
            found[name + path] = torch.tensor(x, dtype=torch.float64)
        elif isinstance(x, SimpleNamespace) or (dataclasses.is_dataclass(x) and hasattr(x, "__dict__")):
            for field, value in vars(x).items():
                found |= outputs_of(value, f"{name}{path}.{field}")
    return found


def editable(given: Any) -> Any:
    """The same arguments as no leaves, which autograd would not let the call edit."""
    copies = {id(x): x.clone() for x in compat.tree_leaves(given) if type(x) is Tensor and x.requires_grad}
    return compat.tree_map_only(Tensor, lambda x: copies.get(id(x), x), given)


def leaves_behind(outputs: Sequence[Tensor]) -> list[Tensor]:
    """The tensors whose `grad` a backward pass from these would fill."""
    waiting = [x.grad_fn for x in outputs if x.grad_fn]
    seen: dict[Any, None] = dict.fromkeys(waiting)
    while waiting:
        for step, _ in waiting.pop().next_functions:
            if step is not None and step not in seen:
                seen[step] = None
                waiting.append(step)
    return [step.variable for step in seen if hasattr(step, "variable")]


def cotangent(like: Tensor, seed: int) -> Tensor:
    """The same numbers in every dtype. A single number is taken for a loss."""
    if like.numel() == 1:
        return torch.ones_like(like)
    noise = torch.randn(like.shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")
    return noise.bfloat16().to(like)


def gradients(outputs: Sequence[Tensor], wanted: Sequence[Tensor], given: Callable = cotangent) -> Sequence[Tensor]:
    live = {at: x for at, x in enumerate(outputs) if x.requires_grad}
    if not live or not wanted:
        return [torch.zeros_like(x) for x in wanted]
    cotangents = [given(x, at) for at, x in live.items()]
    return torch.autograd.grad(list(live.values()), wanted, cotangents, retain_graph=True, materialize_grads=True)
