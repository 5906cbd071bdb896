"""The record of the Gluon kernels that last passed on a card.

`changed` needs no GPU, and lists the kernels that differ from it. `record` checks them all on a card, and rewrites it.
"""

import argparse
import json
import multiprocessing
import os
import re
import signal
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parent.parent / "benchmarks"))

from backends import FewBlocks, gluon_compiler, running_on
from hopper_cases import CASES
from oracle import assert_agrees, leaves, step

import softfuse
from softfuse.runtime import cache, gpu, hardware

PATIENCE = 240  # seconds for a case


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


def compiled(name):
    return kernels(gluon_compiler([]), {name: CASES[name]}, lambda f, x: step(softfuse.fuse(f, strict=True), leaves(x)))


def checked(name):
    return kernels(FewBlocks, {name: CASES[name]}, lambda f, args: assert_agrees(f, args, device="cuda"))


def each_apart(work, names, patience=PATIENCE):
    """The kernels of all cases, and the cause of each failure.

    Each has a process of its own, since a kernel may hang, or fault and so spoil every later launch.
    """
    context, found, failures = multiprocessing.get_context("forkserver"), {}, {}
    context.set_forkserver_preload(["torch._dynamo"])

    def apart(name):
        with ProcessPoolExecutor(1, context, initializer=signal.alarm, initargs=(patience,)) as process:
            return process.submit(work, name).result()

    with ThreadPoolExecutor(min(os.cpu_count(), 16)) as threads:
        for name, future in [(name, threads.submit(apart, name)) for name in names]:
            try:
                found |= future.result()
            except BrokenProcessPool:
                failures[name] = f"its process died, or took over {patience} s"
            except Exception as error:
                failures[name] = f"{error!r:.300}"
            print(f"{name}: {failures.get(name, 'done')}", flush=True)
    return found, failures


def changes(then, now):
    lines = [f"{'changed' if name in then else 'never passed'}: {name}" for name in now if then.get(name) != now[name]]
    return lines + [f"gone: {name}" for name in then if name not in now]


def list_changes(release):
    now, failures = each_apart(compiled, CASES)
    if failures:
        return f"These cases did not compile: {', '.join(failures)}."
    lines = changes(hardware.passed(release)["kernels"], now)
    print(*lines, f"{len(lines)} of {len(now)} kernels differ from the record for Triton {release}.", sep="\n")
    return int(bool(lines))


def rewrite(release):
    if not torch.cuda.is_available():
        return "Nothing was recorded: there is no CUDA device."
    os.environ["SOFTFUSE_HOPPER"], card = "1", gpu.card_of(torch.device("cuda"))
    if cause := hardware.why_not_gluon(card.capability):
        return f"Nothing was recorded: Gluon is not used because {cause}."
    now, failures = each_apart(checked, CASES)
    if failures:
        return f"Nothing was recorded, since these cases failed: {', '.join(failures)}."
    record = json.loads(hardware.RECORD.read_text())
    record[release] = {"card": card.name, "torch": torch.__version__, "kernels": now}
    hardware.RECORD.write_text(json.dumps(record, indent=1) + "\n")
    print(f"{len(now)} kernels passed, and are recorded in {hardware.RECORD}.")
    return 0


def main():
    actions, parser = {"changed": list_changes, "record": rewrite}, argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=actions)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # for the cases, which share the cores
    return actions[parser.parse_args().action](hardware.triton_release())


if __name__ == "__main__":
    sys.exit(main())
