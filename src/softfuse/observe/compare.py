"""`compare`: time and memory, beside eager and `torch.compile`."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from softfuse.api import fuse
from softfuse.observe import measure, recording
from softfuse.observe.pages import Report, Table, amount
from softfuse.observe.targets import recompiled
from softfuse.observe.trials import Trial, leaves_behind, outputs_of
from softfuse.runtime.progress import working_on

_ROUNDS = 5
_OURS = "softfuse"


class Measurement(NamedTuple):
    """`mode` is "forward" or "training". With a `failure`, there are no figures."""

    mode: str
    runner: str
    seconds: float | None = None
    peak_bytes: int | None = None
    times_softfuse: float | None = None
    failure: str | None = None


@dataclass(frozen=True, repr=False)
class Comparison(Report):
    rows: tuple[Measurement, ...]
    _where: str

    def blocks(self) -> Sequence[Any]:
        table = Table(["mode", "runner", "time", "time / softfuse's", "peak memory"], list(map(_cells, self.rows)))
        return [f"On {self._where}: the median of {_ROUNDS} shuffled rounds, after compiling.", table]


def _cells(row: Measurement) -> list[str]:
    if row.seconds is None:
        return [row.mode, row.runner, row.failure or "", "", ""]
    ratio = "" if row.times_softfuse is None else f"{row.times_softfuse:.2f}"
    return [row.mode, row.runner, f"{row.seconds * 1e3:.4g} ms", ratio, amount(row.peak_bytes or 0)]


def compare(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Time one call of `target` and measure its peak memory: fused, in eager and under `torch.compile`."""
    trial = Trial(target, args, kwargs)
    runners = {
        _OURS: recompiled(trial.target, fuse),
        "eager": _unfused(trial.target),
        "torch.compile": _unfused(recompiled(trial.target, _by_inductor)),
    }
    device, rows = trial.device.type, []
    with trial.undone(), measure.bounded_memory(device):
        for mode, make in (("forward", _forward), ("training", _training)):
            rows += _race(mode, {who: make(trial, runner) for who, runner in runners.items()}, device)
    where = torch.cuda.get_device_name(trial.device) if device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    return Comparison(tuple(rows), where)


def _unfused(function: Callable) -> Callable:
    """Any fused function that it calls runs as it was written."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with recording.observing():
            return function(*args, **kwargs)

    return call


def _by_inductor(function: Callable) -> Callable:
    return torch.compile(function, dynamic=False)


class _NoGradients(Exception):
    pass


def _forward(trial: Trial, function: Callable) -> measure.Work:
    args, kwargs = trial.arguments()
    return torch.no_grad()(lambda: function(*args, **kwargs))


def _training(trial: Trial, function: Callable) -> measure.Work:
    args, kwargs = trial.arguments()

    @torch.enable_grad()
    def work() -> object:
        live = [x for x in outputs_of(function(*args, **kwargs)).values() if x.requires_grad]
        if not (leaves := leaves_behind(live)):
            raise _NoGradients
        return torch.autograd.grad(live, leaves, [x.detach() for x in live], allow_unused=True)

    return work


def _race(mode: str, works: dict[str, measure.Work], device: str) -> list[Measurement]:
    failures, peaks = {}, {}
    for who, work in works.items():
        try:
            with working_on(f"warming up {who}, {mode}"):
                work()
                peaks[who] = measure.peak_bytes(work, device)
        except _NoGradients:
            return []
        except Exception as error:
            if measure.is_out_of_memory(error):
                failures[who] = "out of memory"
            elif who == _OURS:  # the call itself is at fault
                raise
            else:
                failures[who] = f"failed: {type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.80}"
    with working_on(f"timing, {mode}"):
        laps = measure.race({who: works[who] for who in peaks}, device, _ROUNDS)
    rows = {who: Measurement(mode, who, failure=failure) for who, failure in failures.items()}
    for who, lap in laps.items():
        ratio = measure.paired_ratio(lap, laps[_OURS]) if _OURS in laps else None
        rows[who] = Measurement(mode, who, statistics.median(lap), peaks[who], ratio)
    return [rows[who] for who in works]
