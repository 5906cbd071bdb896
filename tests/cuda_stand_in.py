"""Puts libcuda_stand_in.c under Triton's own NVIDIA driver, so that the real launch code runs, on CPU tensors."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sysconfig
import types
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.nvidia import driver

H100 = types.SimpleNamespace(
    major=9, minor=0, shared_memory_per_block_optin=227 * 1024, multi_processor_count=132, name="stand-in"
)
A100 = types.SimpleNamespace(
    major=8, minor=0, shared_memory_per_block_optin=163 * 1024, multi_processor_count=108, name="stand-in"
)
_LIBRARIES = []


class CannotStandIn(Exception):
    pass


def _built(folder):
    """Once in a process, since Triton's modules stay linked to the first."""
    if _LIBRARIES:
        return _LIBRARIES[0]
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler or not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise CannotStandIn("Triton's launcher needs a C compiler and Python's headers")
    path, source = Path(folder, "libcuda.so.1"), Path(__file__).with_name("libcuda_stand_in.c")
    flags = ["-O1", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", *(f"-I{x}" for x in driver.include_dirs)]
    subprocess.run([compiler, *flags, source, "-o", path], check=True)
    library = ctypes.CDLL(path)
    if not hasattr(ctypes.CDLL(path.name), "on_launch"):
        raise CannotStandIn("the real driver is loaded")
    library.folder, library.ptx_files = str(folder), {}  # by the handle of a function

    def note_ptx(module, function, name, files, digest):
        library.ptx_files[function] = files[f"{name}.ptx"]

    triton.knobs.runtime.kernel_load_end_hook.add(note_ptx)
    _LIBRARIES.append(library)
    return library


@contextlib.contextmanager
def standing_in(folder, card=H100):
    """Gives the library, whose `stream` is PyTorch's current one. The process cannot use a card afterwards."""
    library = _built(folder)
    library.stream = 0
    # As in PyTorch, `set_device` gives a thread its context, and the guard `torch.cuda.device` need not.
    pytorch = {"get_device_properties": lambda device: card, "set_device": lambda device: library.cuCtxSetCurrent(1)}
    with mock.patch.dict(os.environ, TRITON_LIBCUDA_PATH=library.folder), mock.patch.multiple(torch.cuda, **pytorch):
        nvidia = driver.CudaDriver()
        nvidia.get_current_device = lambda: (H100, A100).index(card)  # Triton keeps kernels by this
        nvidia.get_current_stream = lambda device: library.stream
        nvidia.get_device_capability = lambda device: (card.major, card.minor)
        triton.runtime.driver.set_active(nvidia)
        yield library
