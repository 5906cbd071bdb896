"""The GPU back ends without a GPU: values when interpreted and when emulated, compilation for cards, and launches."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from softfuse.runtime.descriptors import layout_of

NEWEST = Path(sys.prefix, "newest-triton")
HOPPER = "machine_code or launches or emulated"  # in one process, since they share kernels
# Between them, these have every skeleton, a mask, and the launch code of each release.
EACH_KIND = " or ".join(
    [
        *(f"machine_code[{x}-" for x in ("causal-128", "causal-256", "given_mask")),
        *("launches_of_a_training_step", "launches_at_addresses", "launches_with_a_mask", "emulated_training_step"),
    ]
)
pytestmark = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")


@pytest.fixture
def run_checks(pytestconfig):
    def run(selection, **environment):
        files = [Path(__file__).with_name(f"{kind}_checks.py") for kind in ("triton", "pipeline", "launch", "emulator")]
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *files]
        command += ["-k", selection, "-m", pytestconfig.option.markexpr]
        result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        assert result.returncode == 0 and " passed" in result.stdout, result.stdout[-8000:]

    return run


def test_interpreter(run_checks):
    run_checks("interpreted", TRITON_INTERPRET="1")


@pytest.mark.parametrize("selection", ["compiles and (80 or 90)", HOPPER])
def test_compiler(run_checks, selection):
    run_checks(selection, TRITON_INTERPRET="0")


@pytest.mark.skipif(not NEWEST.exists(), reason="needs `make newest-triton`")
@pytest.mark.parametrize(
    "selection",
    [EACH_KIND, pytest.param(f"({HOPPER}) and not ({EACH_KIND})", marks=pytest.mark.thorough)],
    ids=["each kind", "the rest"],
)
def test_newest_compiler(run_checks, selection):
    path = os.pathsep.join([str(NEWEST), *filter(None, [os.environ.get("PYTHONPATH")])])
    run_checks(selection, TRITON_INTERPRET="0", PYTHONPATH=path)


def test_a_layout_changes_with_alignment_and_not_with_length():
    assert len({layout_of(torch.ones(2, length, dtype=torch.bool)) for length in (513, 514, 516, 520)}) == 1
    transposed = [torch.ones(2, 64, length, dtype=torch.bfloat16).mT for length in (512, 520, 513)]
    assert len(set(map(layout_of, transposed))) == 3
