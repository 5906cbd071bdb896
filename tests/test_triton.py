"""The Triton back end without a GPU: values under Triton's interpreter, and compilation for real cards."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
@pytest.mark.parametrize(
    ("selection", "interpret"),
    [
        ("interpreted and edge", "1"),
        ("interpreted and not edge", "1"),
        ("compiles and 80", "0"),
        ("compiles and 90", "0"),
    ],
)
def test_triton(selection, interpret):
    checks = Path(__file__).with_name("triton_checks.py")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        str(checks),
        "-k",
        selection,
    ]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": interpret}, capture_output=True, text=True)
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout[-8000:]
