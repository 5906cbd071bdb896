"""The work that is measured."""

from __future__ import annotations

from collections.abc import Callable

import torch
from programs import PROGRAMS, Shape
from torch import Tensor

Work = Callable[[], object]


def inputs(name: str, shape: Shape) -> tuple:
    torch.manual_seed(0)
    return tuple(a.detach().requires_grad_() if _is_float(a) else a for a in PROGRAMS[name].inputs(shape))


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def forward(fn: Callable, args: tuple) -> Work:
    frozen = [a.detach() if _is_float(a) else a for a in args]
    return lambda: fn(*frozen)


def train(fn: Callable, args: tuple) -> Work:
    """Forward, then backward to every floating-point argument."""
    learned = [a for a in args if _is_float(a)]

    def work() -> object:
        result = fn(*args)
        live = [x for x in (result if isinstance(result, tuple) else (result,)) if x.requires_grad]
        return torch.autograd.grad(live, learned, [x.detach() for x in live], allow_unused=True)

    return work


MODES = {"forward": forward, "train": train}
