"""Finding the C++ compiler, and building a kernel with it."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import torch

from softfuse.emit.cpp.printer import prelude
from softfuse.errors import Unavailable
from softfuse.runtime import cache

OPTIMISATION = "-O2"
# Contraction is off because the backward pass must round each score exactly as the forward pass did.
FLAGS = (
    "-std=c++17",
    "-fPIC",
    "-fwrapv",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-exceptions",
    "-w",
    "-Wno-psabi",
)
INSTRUCTIONS = {
    "AVX512": ("-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma",
               "-mtune=skylake-avx512", "-mprefer-vector-width=512"),
    "AVX2": ("-mavx2", "-mfma", "-mtune=haswell"),
}  # fmt: skip
_INSTALL = "Install one (`apt install g++`, `dnf install gcc-c++` or `xcode-select --install`), or name one in CXX"


def compiler() -> tuple[str, ...]:
    named = shlex.split(os.environ.get("CXX", ""))
    for program, *flags in [named] if named else [["g++"], ["clang++"], ["c++"]]:
        if found := shutil.which(program):
            return (found, *flags)
    raise Unavailable(f"found no C++ compiler{f' at CXX={named[0]}' if named else ''}. {_INSTALL}")


def instruction_flags() -> tuple[str, ...]:
    """The instructions that PyTorch itself uses here, so that ATEN_CPU_CAPABILITY holds for both."""
    return INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), ())


def load(source: str) -> ctypes.CDLL:
    name, *own_flags = compiler()
    command = (name, OPTIMISATION, *own_flags, *FLAGS, *instruction_flags(), "-shared")
    program = Path(command[0]).resolve()
    identity = f"{platform.machine()} {program} {program.stat().st_size} {program.stat().st_mtime_ns}"
    # Comments quote line numbers, which move while the code stays the same.
    key = cache.digest(prelude(), re.sub(r"(?m)^ *//.*\n", "", source), identity, *command)
    try:
        return _open(cache.entry(key, ".so", functools.partial(_build, command, source)))
    except OSError as error:
        raise Unavailable(f"could not build or load a kernel in {cache.directory()}: {error}") from error


@functools.cache
def _open(path: Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(path))


def _build(command: tuple[str, ...], source: str, library: Path) -> None:
    text = cache.directory() / library.with_suffix(".cpp").name
    text.write_text(f"{prelude()}\n{source}")
    result = subprocess.run([*command, str(text), "-o", str(library), "-lm"], capture_output=True, text=True)
    if result.returncode:
        cause = next((line for line in result.stderr.splitlines() if "error" in line), result.stderr.strip()[-300:])
        raise Unavailable(f"could not build {text} with {command[0]}, which must know C++17: {cause}")
