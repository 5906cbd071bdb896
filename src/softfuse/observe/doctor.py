"""Says what softfuse finds on this machine, and tries it."""

from __future__ import annotations

import importlib.metadata
import math
import platform
import subprocess
import time
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from softfuse.errors import FallbackWarning, Unavailable
from softfuse.frontend.backend import is_disabled
from softfuse.observe.pages import amount
from softfuse.observe.verify import verify
from softfuse.runtime import cache, toolchain


class Symptom(NamedTuple):
    topic: str
    finding: str
    is_well: bool = True


def examine() -> Iterator[Symptom]:
    yield Symptom("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in ("softfuse", "torch", "triton", "matplotlib"):
        yield Symptom(package, _version(package))
    yield _compiler()
    yield Symptom("CPU", f"{torch.backends.cpu.get_cpu_capability()} instructions, {torch.get_num_threads()} threads")
    cards = [torch.cuda.get_device_properties(at) for at in range(torch.cuda.device_count())]
    yield Symptom(
        "GPU", "; ".join(f"{x.name}, sm_{x.major}{x.minor}, {amount(x.total_memory)}" for x in cards) or "none"
    )
    yield Symptom("cache", cache_summary())
    if is_disabled():
        yield Symptom("self-test", "SOFTFUSE_DISABLE is set, so nothing is fused", False)
        return
    yield from map(_self_test, ["cpu", *["cuda"] * bool(cards)])


def cache_summary() -> str:
    entries = cache.entries()
    return f"{len(entries)} kernels, {amount(sum(x.bytes for x in entries))} in {cache.directory()}"


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _compiler() -> Symptom:
    try:
        command = toolchain.compiler()
        result = subprocess.run([*command, "--version"], capture_output=True, text=True, timeout=60)
    except (Unavailable, OSError, subprocess.TimeoutExpired) as cause:
        return Symptom("C++ compiler", str(cause), False)
    return Symptom("C++ compiler", f"{command[0]}: {result.stdout.partition(chr(10))[0]}", not result.returncode)


def _attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.mT / 8).masked_fill(future, -math.inf).softmax(-1) @ v


def _self_test(device: str) -> Symptom:
    topic, start = f"self-test, {device}", time.perf_counter()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", FallbackWarning)
            result = verify(_attention, *torch.randn(3, 2, 200, 64, device=device))
    except Exception as error:
        return Symptom(topic, str(error), False)
    error_text = f"error {max(row.error for row in result.rows):.0e}"
    return Symptom(topic, f"forward and backward, {error_text}, {time.perf_counter() - start:.1f} s", result.ok)
