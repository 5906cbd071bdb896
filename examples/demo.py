"""Trains a small byte-level GPT on Python's documentation twice, with eager and with fused attention, and compares."""

from __future__ import annotations

import argparse
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import softfuse

Attention = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

LAYERS, HEADS, HEAD_SIZE = 2, 2, 64
WIDTH = HEADS * HEAD_SIZE
# Rounding differs between the two runs and training amplifies it, so the losses are close rather than equal.
TOLERANCE = {"float32": 0.001, "bfloat16": 0.03}


def attention(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor) -> Tensor:
    """Causal attention with soft-capped scores and a learned penalty on distance. SDPA has no way to cap scores."""
    place = torch.arange(q.shape[-2], device=q.device)
    distance = place[:, None] - place
    scores = 20 * torch.tanh(q @ k.mT / math.sqrt(q.shape[-1]) / 20)
    scores = scores - slopes[:, None, None] * distance
    return scores.masked_fill(distance < 0, -math.inf).softmax(-1) @ v


fused_attention = softfuse.fuse(attention, strict=True)


class Block(nn.Module):
    def __init__(self, attend: Attention) -> None:
        super().__init__()
        self.attend = attend
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.log_slopes = nn.Parameter(torch.linspace(0, -3, HEADS))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        x = x + self.merge(self.attend(q, k, v, self.log_slopes.exp()).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def gpt(attend: Attention) -> nn.Module:
    """The slopes tell the model about order, so it needs no position embedding."""
    blocks = (Block(attend) for _ in range(LAYERS))
    return nn.Sequential(nn.Embedding(256, WIDTH), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))


@dataclass(frozen=True)
class Run:
    losses: list[float]
    first_step_seconds: float
    tokens_a_second: float
    peak_bytes: int


def train(name: str, attend: Attention, batches: Tensor, dtype: str) -> Run:
    torch.manual_seed(0)
    model = gpt(attend).to(batches.device)
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def step(batch: Tensor) -> float:
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss.item()  # also waits for the GPU

    losses, seconds, tokens = [], [], batches[0, :, 1:].numel()
    for number, batch in enumerate(batches, 1):
        start = time.perf_counter()
        losses.append(step(batch))
        seconds.append(time.perf_counter() - start)
        if number in (1, len(batches)) or number % max(len(batches) // 10, 1) == 0:
            progress = f"step {number:4}/{len(batches)}  loss {losses[-1]:.4f}  {seconds[-1] * 1e3:7.1f} ms"
            print(f"{name}  {progress}", flush=True)
    peak = peak_bytes(lambda: step(batches[0]), batches.is_cuda)
    return Run(losses, seconds[0], tokens / statistics.median(seconds[1:]), peak)


def peak_bytes(work: Callable[[], object], on_gpu: bool) -> int:
    """The most tensor memory that `work` holds at once, beyond what was held before."""
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return int(torch.tensor([size for _, size in events]).cumsum(0).max())


def report(eager: Run, fused: Run) -> None:
    speed, memory = fused.tokens_a_second / eager.tokens_a_second, fused.peak_bytes / eager.peak_bytes
    rows: list[tuple[str, Callable[[Run], str], str]] = [
        ("first loss", lambda run: f"{run.losses[0]:.4f}", ""),
        ("last loss", lambda run: f"{run.losses[-1]:.4f}", ""),
        ("tokens a second", lambda run: f"{run.tokens_a_second:,.0f}", f"{speed:.2f}x eager's"),
        ("peak memory of a step", lambda run: f"{run.peak_bytes / 2**20:,.0f} MiB", f"{memory:.2f}x eager's"),
        ("first step", lambda run: f"{run.first_step_seconds:.1f} s", "with compilation"),
    ]
    print(f"\n{'':22}{'eager':>12}{'fused':>12}")
    for label, show, remark in rows:
        print(f"{label:22}{show(eager):>12}{show(fused):>12}   {remark}".rstrip())


def parse(argv: Sequence[str] | None, text_length: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, help="default: 40 on a CPU, 200 on a GPU")
    parser.add_argument("--context", type=int, help="bytes in a sequence; default: 2048 on a CPU, 4096 on a GPU")
    parser.add_argument("--batch", type=int, help="sequences in a step; default: 1 on a CPU, 4 on a GPU")
    parser.add_argument("--dtype", choices=TOLERANCE, help="default: float32 on a CPU, bfloat16 (autocast) on a GPU")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    if parser.parse_args(argv).device == "cpu":
        parser.set_defaults(steps=40, context=2048, batch=1, dtype="float32")
    elif torch.cuda.is_available():
        parser.set_defaults(steps=200, context=4096, batch=4, dtype="bfloat16")
    else:
        parser.error("--device cuda: PyTorch finds no CUDA device")
    options = parser.parse_args(argv)
    if options.steps < 2 or options.batch < 1 or not 2 <= options.context < text_length:
        parser.error(f"--steps must be at least 2, --batch at least 1, and --context from 2 to {text_length - 1}")
    return options


def main(argv: Sequence[str] | None = None) -> int:
    text = torch.frombuffer(bytearray("\n".join(topics.values()).encode()), dtype=torch.uint8)
    options = parse(argv, len(text))
    windows = text.unfold(0, options.context + 1, 1)
    starts = torch.randint(len(windows), (options.steps, options.batch), generator=torch.Generator().manual_seed(0))
    batches = windows[starts].to(options.device, torch.long)

    machine = torch.cuda.get_device_name() if batches.is_cuda else f"{torch.get_num_threads()} CPU threads"
    print(f"A GPT of {LAYERS} layers and width {WIDTH}, on {len(text):,} bytes of Python's documentation")
    print(f"Context {options.context}, batch {options.batch}, {options.dtype}, {machine}")
    print("The first fused step compiles the kernels, or loads them from the cache.\n", flush=True)
    try:
        fused = train("fused", fused_attention, batches, options.dtype)
    except softfuse.FusionError as error:
        print(error, file=sys.stderr)
        return 1
    eager = train("eager", attention, batches, options.dtype)
    report(eager, fused)

    gap = float((torch.tensor(fused.losses) / torch.tensor(eager.losses) - 1).abs().max())
    agree = gap <= TOLERANCE[options.dtype]  # false for NaN too
    verdict = "agree" if agree else "DISAGREE"
    print(f"\nThe losses {verdict}: largest relative gap {gap:.1e}, allowed {TOLERANCE[options.dtype]:.0e}.")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
