"""Times the first training step of regions with more and more ops, with an empty cache."""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from collections.abc import Callable

import torch
from torch import Tensor

import softfuse

OPS_IN_A_STEP = 4


def chain(ops: int) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        s = q @ k.mT
        for step in range(ops // OPS_IN_A_STEP):
            s = s + (s * (0.5 + step / 100) - 1).tanh()
        return s.masked_fill(torch.ones_like(s, dtype=torch.bool).triu(1), -torch.inf).softmax(-1) @ v

    return attention


def seconds(ops: int) -> float:
    torch.compiler.reset()
    args = [torch.randn(2, 4, 128, 64, requires_grad=True) for _ in range(3)]
    with tempfile.TemporaryDirectory() as os.environ["SOFTFUSE_CACHE_DIR"]:
        start = time.perf_counter()
        softfuse.fuse(chain(ops))(*args).sum().backward()
        return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", type=int, nargs="*", default=[12, 120, 360], help="elementwise ops on the scores")
    counts = parser.parse_args().ops
    seconds(0)  # the first compilation of a process also pays for imports
    for ops in counts:
        print(f"{ops} ops: {seconds(ops):.1f} s", flush=True)
