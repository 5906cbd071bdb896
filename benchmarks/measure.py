"""The work that is measured, and the clocks and scales that measure it."""

from __future__ import annotations

import contextlib
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from programs import PROGRAMS, Shape
from torch import Tensor

Work = Callable[[], object]

SHORTEST_LAP = 0.02  # seconds; quicker work is repeated, so that one interruption cannot decide a lap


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


def seconds(work: Work, device: str) -> float:
    if device == "cuda":
        from triton.testing import do_bench

        return do_bench(work, warmup=5, rep=30, return_mode="median") / 1e3
    calls, start = 0, time.perf_counter()
    while not calls or time.perf_counter() - start < SHORTEST_LAP:
        work()
        calls += 1
    return (time.perf_counter() - start) / calls


def race(works: Mapping[str, Work], device: str, rounds: int) -> dict[str, list[float]]:
    """Each one's seconds in each round. The order is shuffled, so that nobody always inherits a warm cache."""
    laps: dict[str, list[float]] = {who: [] for who in works}
    for _ in range(rounds):
        for who in random.sample(list(works), len(works)):
            laps[who].append(seconds(works[who], device))
    return laps


def paired_ratio(above: Sequence[float], below: Sequence[float]) -> float:
    """Clock speeds drift, so times are compared within a round before the median is taken."""
    return statistics.median(a / b for a, b in zip(above, below, strict=True))


def peak_bytes(work: Work, device: str) -> int:
    """The most memory that `work` holds at once from PyTorch's allocator, beyond what was held before."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return int(torch.tensor([0, *(size for _, size in events)]).cumsum(0).max())


@contextlib.contextmanager
def bounded_memory(device: str) -> Iterator[None]:
    """Makes an allocation that does not fit raise an error. Linux would grant it, and later kill the process."""
    if device != "cpu" or sys.platform != "linux":
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    lines = Path("/proc/meminfo").read_text().splitlines()
    limits = [1024 * int(line.split()[1]) for line in lines if line.startswith("MemAvailable")]
    for container_limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", container_limit).read_text()))
    if limits and soft == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (int(0.8 * min(limits)), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
