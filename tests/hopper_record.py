"""The record of the Gluon kernels that last passed on a card.

`changed` needs no GPU, and lists the kernels that differ from it. `record` checks them all on a card, and rewrites it.
"""

import argparse
import json
import os
import re
import sys
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parent.parent / "benchmarks"))

from backends import FewBlocks, gluon_compiler, running_on
from hopper_cases import CASES
from oracle import assert_agrees, leaves, step

import softfuse
from softfuse.runtime import cache, gpu, hardware


def kernels(backend, cases, run):
    """The skeleton and the hash of each pipeline that `run(function, args)` launches."""
    found, own = {}, []

    class Noting(backend):
        def module(self, *args):
            self.last_module = super().module(*args)
            return self.last_module

        def pipeline_launch(self, shape, pipeline, binding, buffers):
            launch = super().pipeline_launch(shape, pipeline, binding, buffers)
            code = re.sub(r" *#.*", "", self.last_module.source)  # comments quote line numbers
            own.append({"skeleton": pipeline.skeleton, "hash": cache.digest(code)})
            return launch

    for name, case in cases.items():
        torch.manual_seed(0)
        own.clear()
        with running_on(Noting):
            run(*case())
        found |= {f"{name} {number}": kernel for number, kernel in enumerate(own, 1)}
    return found


def changes(then, now):
    lines = [f"{'changed' if name in then else 'never passed'}: {name}" for name in now if then.get(name) != now[name]]
    return lines + [f"gone: {name}" for name in then if name not in now]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["changed", "record"])
    release = hardware.triton_release()
    if parser.parse_args().action == "changed":
        now = kernels(gluon_compiler([]), CASES, lambda f, args: step(softfuse.fuse(f, strict=True), leaves(args)))
        lines = changes(hardware.passed(release)["kernels"], now)
        print(*lines, f"{len(lines)} of {len(now)} kernels differ from the record for Triton {release}.", sep="\n")
        return int(bool(lines))
    if not torch.cuda.is_available():
        return "Nothing was recorded: there is no CUDA device."
    os.environ["SOFTFUSE_HOPPER"], card = "1", gpu.card_of(torch.device("cuda"))
    if cause := hardware.why_not_gluon(card.capability):
        return f"Nothing was recorded: Gluon is not used because {cause}."
    now = kernels(FewBlocks, CASES, lambda f, args: assert_agrees(f, args, device="cuda"))
    record = json.loads(hardware.RECORD.read_text())
    record[release] = {"card": card.name, "torch": torch.__version__, "kernels": now}
    hardware.RECORD.write_text(json.dumps(record, indent=1) + "\n")
    print(f"{len(now)} kernels passed, and are recorded in {hardware.RECORD}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
