"""The share of the cores' peak of fused multiply-adds that attention reaches, in float32."""

from __future__ import annotations

import ctypes
import time

import torch
import workloads
from programs import PROGRAMS, Shape

import softfuse
from softfuse.observe import measure
from softfuse.runtime import toolchain

# Twelve chains hide the latency of an FMA.
CHAINS = """
extern "C" double chains(long steps, float* given) {
  vf total[12], x = splat(given[0]), y = splat(given[1]);
  UNROLL for (int n = 0; n < 12; n++) total[n] = x + float(n);
  for (long step = 0; step < steps; step++) UNROLL for (int n = 0; n < 12; n++) total[n] = fma(total[n], x, y);
  UNROLL for (int n = 0; n < 12; n++) given[0] += total[n][0];
  return 2.0 * 12 * LANES * steps;
}
"""
PRODUCTS = {"forward": 2, "train": 7}


def peak_flops() -> float:
    """The best of many short bursts on one core, times the threads."""
    chains, rates = toolchain.load(CHAINS).chains, []
    chains.restype = ctypes.c_double
    for _ in range(50):
        start = time.perf_counter()
        rates.append(chains(ctypes.c_long(400_000), (ctypes.c_float * 2)(0.5, 1)) / (time.perf_counter() - start))
    return max(rates) * torch.get_num_threads()


if __name__ == "__main__":
    shape, peak = Shape(1, 8, 2048, 64), peak_flops()
    print(f"The peak is {peak / 1e9:.0f} GFLOP/s.")
    for name, live in (("plain", 1), ("causal", 0.5)):
        for mode, products in PRODUCTS.items():
            work = workloads.MODES[mode](softfuse.fuse(PROGRAMS[name].fn), workloads.inputs(name, shape))
            work()
            seconds = min(measure.race({name: work}, "cpu", 41)[name])  # the best, as for the peak
            flops = 2 * products * shape.heads * shape.length**2 * shape.dim * live
            print(f"{name}, {mode}: {flops / seconds / peak:.0%} of it")
