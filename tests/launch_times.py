"""Prints the host's time for a small call on the GPU path, with a stand-in for the driver that takes none."""

import statistics
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "benchmarks"))

import torch
from backends import running_on
from cuda_stand_in import standing_in
from overhead import forward, seconds, training
from programs import PROGRAMS, Shape

import softfuse
from softfuse.runtime.hopper import HopperBackend


def inputs(name, length):
    return PROGRAMS[name].inputs(Shape(2, 2, length, 64, torch.bfloat16))


def training_step(function, args):
    """Results are shaped like the queries, so nothing is called before it is timed."""
    return training(function, args, like=args[0])


def repeated(mode, fused, name):
    seconds(work := mode(fused, inputs(name, 64)), 5, "cpu")
    return min(seconds(work, 50, "cpu") for _ in range(300))


def at_new_lengths(mode, fused, name):
    return statistics.median(seconds(mode(fused, inputs(name, length)), 1, "cpu") for length in range(65, 128))


if __name__ == "__main__":
    print("Microseconds: forward and training step, repeated and then at lengths not met before")
    with tempfile.TemporaryDirectory() as folder, standing_in(folder):
        for name in sys.argv[1:] or ["plain", "causal", "alibi", "documents", "relative_bias"]:
            with running_on(HopperBackend):
                fused = softfuse.fuse(PROGRAMS[name].fn, strict=True)
                times = (
                    way(mode, fused, name) for way in (repeated, at_new_lengths) for mode in (forward, training_step)
                )
                print(f"{name}:", *(f"{1e6 * x:.0f}" for x in times), flush=True)
