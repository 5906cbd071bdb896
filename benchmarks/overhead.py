"""What a small call costs, beside eager.

    python benchmarks/overhead.py [--device cuda] [program ...]

The first shape has next to no arithmetic, so its time is the overhead. Short rounds of fused and eager calls
alternate, and the best of each counts.
"""

from __future__ import annotations

import argparse
import functools
import time
from collections.abc import Callable, Sequence

import torch
from programs import PROGRAMS, Shape

import softfuse

SHAPES = [(1, 8, 8), (2, 64, 64), (8, 64, 64), (2, 128, 64), (8, 128, 64)]  # heads, length, head size
ROUND_SECONDS = 0.001


def forward(function: Callable, args: Sequence) -> Callable[[], object]:
    return functools.partial(function, *args)


def training(function: Callable, args: Sequence, like: torch.Tensor | None = None) -> Callable[[], object]:
    """Given a tensor `like` the result, it does not call the function to find one."""
    args = [x.clone().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x for x in args]
    leaves = [x for x in args if getattr(x, "requires_grad", False)]
    given = torch.randn_like(function(*args) if like is None else like)
    return lambda: torch.autograd.grad(function(*args), leaves, given)


def seconds(work: Callable[[], object], calls: int, device: str) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    if device != "cpu":
        torch.accelerator.synchronize()
    return (time.perf_counter() - start) / calls


def compared(fused: Callable[[], object], eager: Callable[[], object], rounds: int, device: str) -> str:
    for work in (fused, eager):
        seconds(work, 5, device)
    calls = max(3, round(ROUND_SECONDS / seconds(eager, 5, device)))
    pairs = [(seconds(fused, calls, device), seconds(eager, calls, device)) for _ in range(rounds)]
    ours, theirs = (1e6 * min(times) for times in zip(*pairs, strict=True))
    return f"{ours:.0f} | {theirs:.0f} | {theirs / ours:.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", nargs="*", default=["plain", "causal"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=300)
    options = parser.parse_args()
    print(f"torch {torch.__version__}, {options.device}, threads: {torch.get_num_threads()}, microseconds a call\n")
    print("| program | heads x length x size | forward | eager | speed-up | training | eager | speed-up |")
    print("|---" * 8 + "|")
    for name in options.programs:
        for shape in SHAPES:
            torch.compiler.reset()  # so that each shape is compiled as a fixed one
            program = PROGRAMS[name]
            fused, args = softfuse.fuse(program.fn), program.inputs(Shape(1, *shape, device=options.device))
            cells = [
                compared(mode(fused, args), mode(program.fn, args), options.rounds, options.device)
                for mode in (forward, training)
            ]
            print(f"| {name} | {' x '.join(map(str, shape))} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
