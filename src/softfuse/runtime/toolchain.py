"""Finding the C++ compiler, and building a kernel with it."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from softfuse import compat
from softfuse.emit.cpp.frame import prelude
from softfuse.errors import Unavailable
from softfuse.runtime import cache
from softfuse.runtime.progress import log

OPTIMISATION = "-O2"
_PATIENCE = 240  # seconds
_hung: set[tuple[str, ...]] = set()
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
    "AVX512": ("-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma", "-mf16c",
               "-mtune=skylake-avx512", "-mprefer-vector-width=512"),
    "AVX2": ("-mavx2", "-mfma", "-mf16c", "-mtune=haswell"),
}  # fmt: skip
# As `cc`, Zig builds no C++ library first. The few functions of libm are found in the process.
_ZIG = ("-m", "ziglang", "cc", "-nostdlib", "-g0", "-fno-sanitize=undefined")
_INSTALL = "Install one (`apt install g++`, `xcode-select --install` or `pip install 'softfuse[compiler]'`), or set CXX"


def compiler() -> tuple[str, ...]:
    named = shlex.split(os.environ.get("CXX", ""))
    for program, *flags in [named] if named else [["g++"], ["clang++"], ["c++"]]:
        if found := shutil.which(program):
            return (found, *flags)
    if not named and importlib.util.find_spec("ziglang"):
        return (sys.executable, *_ZIG)
    raise Unavailable(f"found no C++ compiler{f' at CXX={named[0]}' if named else ''}. {_INSTALL}")


def instruction_flags() -> tuple[str, ...]:
    """The instructions that PyTorch itself uses here, so that ATEN_CPU_CAPABILITY holds for both."""
    return INSTRUCTIONS.get(torch.backends.cpu.get_cpu_capability(), ())


def bfloat16_flags() -> tuple[str, ...]:
    """The fastest instructions for bfloat16 products that the CPU, the assembler and the operating system allow."""
    features = torch.cpu.get_capabilities() if compat.has_bfloat16_dot() else {}
    if features.get("amx_bf16") and _assembles(compiler(), "tilezero %tmm0") and compat.may_use_amx():
        return ("-DBFLOAT16_TILES",)
    # Only AMD has SSE4a. Intel's dot products do half as much in a cycle as its float32 arithmetic.
    if features.get("sse4a") and _assembles(compiler(), "vdpbf16ps %zmm0, %zmm1, %zmm2"):
        return ("-DBFLOAT16_DOT",)
    return ()


@functools.cache
def _assembles(by: tuple[str, ...], instruction: str) -> bool:
    """A compiler's version says nothing of its assembler's."""
    try:
        load(f'void never_called() {{ asm("{instruction}"); }}')
    except Unavailable:
        log.info("%s cannot build `%s`, so bfloat16 products do without it", by[0], instruction)
        return False
    return True


def load(source: str, *flags: str) -> ctypes.CDLL:
    name, *own_flags = compiler()
    level = () if any(flag.startswith("-O") for flag in own_flags) else (OPTIMISATION,)
    command = (name, *own_flags, *level, *FLAGS, *instruction_flags(), *flags, "-shared")
    command = tuple(flag for flag in command if not ("ziglang" in command and flag.startswith("-mtune")))
    program = Path(command[0]).resolve()
    identity = f"{platform.machine()} {program} {program.stat().st_size} {program.stat().st_mtime_ns}"
    # Comments quote line numbers, which move while the code stays the same.
    key = cache.digest(prelude(), re.sub(r"(?m)^ *//.*\n", "", source), identity, *command)
    try:
        return _open(cache.entry(key, ".so", functools.partial(_build, command, source)))
    except OSError as error:
        raise Unavailable(
            f"could not build or load a kernel in {cache.directory()}: {error.strerror or error}"
        ) from error


@functools.cache
def _open(path: Path) -> ctypes.CDLL:
    return ctypes.CDLL(str(path))


def _build(command: tuple[str, ...], source: str, library: Path) -> None:
    text = cache.directory() / library.with_suffix(".cpp").name
    text.write_text(f"{prelude()}\n{source}")
    late = Unavailable(f"gave up on {command[0]}, which did not finish in {_PATIENCE} s")
    if command in _hung:
        raise late
    try:
        errors = _errors_of([*command, str(text), "-o", str(library), "-lm"])
    except subprocess.TimeoutExpired:
        _hung.add(command)
        raise late from None
    if errors is not None:
        cause = next((line for line in errors.splitlines() if "error" in line), errors.strip()[-300:])
        # Without the file's name, a compiler that always fails is reported once.
        cause = cause.replace(str(text), "the kernel").replace(str(library), "the kernel")
        log.info("%s did not build:\n%s", text, errors)
        raise Unavailable(f"could not build a kernel with {command[0]}, which must know C++17: {cause}")


def _errors_of(command: list[str]) -> str | None:
    """The compiler gets a process group of its own, so that its children can be stopped with it."""
    options: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace", "process_group": 0}
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **options) as process:
        try:
            errors = process.communicate(timeout=_PATIENCE)[0]
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    return errors if process.returncode else None
