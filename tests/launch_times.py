"""Prints the host's time for a small call on the GPU path, with a stand-in for the driver that takes none."""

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


def microseconds(work):
    seconds(work, 5, "cpu")
    return 1e6 * min(seconds(work, 50, "cpu") for _ in range(300))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, standing_in(folder):
        for name in sys.argv[1:] or ["plain", "causal", "alibi", "documents", "relative_bias"]:
            with running_on(HopperBackend):
                fused = softfuse.fuse(PROGRAMS[name].fn, strict=True)
                args = PROGRAMS[name].inputs(Shape(2, 2, 64, 64, torch.bfloat16))
                times = (microseconds(mode(fused, args)) for mode in (forward, training))
                print("{}: forward {:.0f} us, training {:.0f} us".format(name, *times), flush=True)
