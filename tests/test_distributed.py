"""Sharded sequences and vocabularies, on gloo processes that meet at the loopback address."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from softfuse.distributed.tasks import rounds
from softfuse.runtime import toolchain

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")


def torchrun(ranks, *command):
    meeting = [
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    paths = os.pathsep.join(filter(None, [str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    env["CXX"] = shlex.join([*toolchain.compiler(), "-O0"])
    command = [sys.executable, "-m", "torch.distributed.run", *meeting, *command]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-8000:]
    return result.stdout


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.thorough)])
def test_on_several_ranks(ranks):
    assert torchrun(ranks, ROOT / "tests" / "distributed_checks.py").count("a_rank_that_stops") == ranks - 1


@pytest.mark.thorough
def test_the_example():
    assert "agrees" in torchrun(2, ROOT / "examples" / "long_context.py", "--length", "300")


@pytest.mark.parametrize("ranks", [2, 3, 4, 8, 16])
def test_causal_work_is_balanced_and_done_once(ranks):
    def cost(rows, columns):
        return sum(max(0, min(row + 1, columns.stop) - columns.start) for row in rows)

    spans = [(range(at * 64, at * 64 + 64),) * 2 for at in range(ranks)]
    loads = [cost(*own) for own in spans]
    for tasks in rounds(spans, cost):
        assert len({task.worker for task in tasks}) == len(tasks)
        for task in tasks:
            loads[task.worker] += cost(*task.spans)
    assert sum(loads) == cost(range(64 * ranks), range(64 * ranks))
    assert max(loads) <= 1.15 * sum(loads) / ranks
