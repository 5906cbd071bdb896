"""Clocks and scales."""

from __future__ import annotations

import contextlib
import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import torch

Work: TypeAlias = Callable[[], object]

_SHORTEST_LAP = 0.02  # seconds; quicker work is repeated, so that one interruption cannot decide a lap


def seconds(work: Work, device: str) -> float:
    if device == "cuda":
        from triton.testing import do_bench

        return do_bench(work, warmup=5, rep=30, return_mode="median") / 1e3
    calls, start = 0, time.perf_counter()
    while not calls or time.perf_counter() - start < _SHORTEST_LAP:
        work()
        calls += 1
    return (time.perf_counter() - start) / calls


def race(works: Mapping[str, Work], device: str, rounds: int) -> dict[str, list[float]]:
    """Each one's seconds in each round. The order is shuffled, so that nobody always inherits a warm cache."""
    laps: dict[str, list[float]] = {who: [] for who in works}
    for _ in range(rounds):
        for who in random.Random().sample(list(works), len(works)):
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


def _entry(file: str, name: str) -> int:
    return next(1024 * int(line.split()[1]) for line in Path(file).read_text().splitlines() if line.startswith(name))


def free_bytes(device: str) -> int | None:
    if device == "cuda":
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    if device != "cpu" or sys.platform != "linux":
        return None
    limits = [_entry("/proc/meminfo", "MemAvailable")]
    for container_limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limit = int(Path("/sys/fs/cgroup", container_limit).read_text())
            limits.append(limit - _entry("/proc/self/status", "VmRSS"))
    return min(limits)


@contextlib.contextmanager
def bounded_memory(device: str) -> Iterator[None]:
    """Makes an allocation that does not fit raise an error. Linux would grant it, and later kill the process."""
    if device != "cpu" or (free := free_bytes(device)) is None:
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (_entry("/proc/self/status", "VmData") + int(0.8 * free), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(error)
