"""Races kernels for one sweep on the card, and remembers the winner on disk."""

from __future__ import annotations

import random
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from softfuse.errors import Unavailable
from softfuse.runtime import cache
from softfuse.runtime.launch import Buffers, Launch
from softfuse.runtime.progress import log

_ROUNDS = 7
# The first rival is the cost model's choice, which another must beat by more than the noise of a race.
_MARGIN = 1.02


def fastest(
    rivals: Sequence[tuple[str, Callable[[], Launch]]],
    occasion: str,
    scratch: Callable[[], Buffers],
    clock: Callable[[Launch, Buffers], float],
) -> Launch:
    """Each rival has a text that tells it from all others, and a way to build it. They race on `scratch` buffers."""
    built: dict[int, Launch] = {}

    def race(verdict: Path) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise Unavailable("a CUDA graph is being captured, which a race would spoil")
        buffers, failures = scratch(), []
        for at, (_, build) in enumerate(rivals):
            try:
                (launch := build())(buffers)
                built[at] = launch
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                log.debug("Rival %d cannot run.", at, exc_info=True)
                failures.append(error)
        if not built:
            raise failures[-1]
        times: dict[int, list[float]] = {at: [] for at in built}
        for seed in range(_ROUNDS):
            for at in random.Random(seed).sample(list(built), len(built)):
                times[at].append(clock(built[at], buffers))
        medians = {at: statistics.median(own) for at, own in times.items()}
        log.info("Milliseconds of each rival: %s", medians)
        medians[min(built)] /= _MARGIN
        verdict.write_text(str(min(medians, key=medians.__getitem__)))

    try:
        winner = int(cache.entry(cache.digest(occasion, *(text for text, _ in rivals)), ".race", race).read_text())
        return built.get(winner) or rivals[winner][1]()
    except torch.OutOfMemoryError:
        raise
    except Exception as cause:  # a winner may not suit every layout that shares its race
        log.info("A sweep is not tuned: %s", cause)
        return rivals[0][1]()


def milliseconds_on_card(launch: Launch, buffers: Buffers) -> float:
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    launch(buffers)  # which keeps the card busy while the timed launch is queued
    start.record()
    launch(buffers)
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop)
