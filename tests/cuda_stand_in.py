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


class CannotStandIn(Exception):
    pass


def _built(folder):
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler or not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise CannotStandIn("Triton's launcher needs a C compiler and Python's headers")
    path, source = Path(folder, "libcuda.so.1"), Path(__file__).with_name("libcuda_stand_in.c")
    flags = ["-O1", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", *(f"-I{x}" for x in driver.include_dirs)]
    subprocess.run([compiler, *flags, source, "-o", path], check=True)
    library = ctypes.CDLL(path)
    if not hasattr(ctypes.CDLL(path.name), "on_launch"):
        raise CannotStandIn("the real driver is loaded")
    return library


@contextlib.contextmanager
def standing_in(folder):
    """Gives the library, whose `stream` is PyTorch's current one. The process cannot use a card afterwards."""
    library = _built(folder)
    library.stream = 0
    # As in PyTorch, `set_device` gives a thread its context, and the guard `torch.cuda.device` need not.
    pytorch = {"get_device_properties": lambda device: H100, "set_device": lambda device: library.cuCtxSetCurrent(1)}
    with mock.patch.dict(os.environ, TRITON_LIBCUDA_PATH=str(folder)), mock.patch.multiple(torch.cuda, **pytorch):
        nvidia = driver.CudaDriver()
        nvidia.get_current_device, nvidia.get_current_stream = lambda: 0, lambda device: library.stream
        nvidia.get_device_capability = lambda device: (H100.major, H100.minor)
        triton.runtime.driver.set_active(nvidia)
        yield library
