"""Builds the emulator, and hands it each launch that reaches the stand-in for libcuda."""

import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
import weakref
from ctypes import POINTER, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from pathlib import Path
from unittest import mock

import torch
from cuda_stand_in import H100, CannotStandIn, standing_in

from ptx_emulator.parsing import PARAMETER_ROOM, Kernel, aligned_buffer
from softfuse.runtime import cache

EXECUTE = ctypes.CFUNCTYPE(None, c_void_p, POINTER(c_uint32), POINTER(c_void_p))
_FLAGS = ("-std=c++17", "-O1", "-frounding-math", "-ffp-contract=off", "-shared", "-fPIC")


class KernelFault(Exception):
    """What a card would punish, or an instruction that the emulator does not know."""


class Launch(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint32 * 3),
        *((name, c_uint32) for name in ("threads", "shared_bytes", "local_bytes", "register_limit", "is_reversed")),
        *((name, c_uint32) for name in ("registers", "tensor_count")),
        ("parameters", c_uint64),
        *((name, POINTER(c_uint64)) for name in ("first_values", "tensors")),
        *((name, c_int) for name in ("instruction", "block", "warp")),
    )


def _array(kind, values):
    return (kind * len(values))(*values)


_folder = functools.cache(tempfile.TemporaryDirectory)


@functools.cache
def _emulator():
    if not (compiler := os.environ.get("CXX") or shutil.which("g++") or shutil.which("clang++")):
        raise CannotStandIn("the emulator needs a C++ compiler")
    main = Path(__file__).with_name("emulator.cpp")
    sources = [main, *sorted(main.parent.glob("*.h")), main.parent.with_name("tensor_map.h")]
    key = cache.digest(*_FLAGS, *(x.read_bytes() for x in sources))
    path = cache.entry(key, ".so", lambda draft: subprocess.run([compiler, *_FLAGS, main, "-o", draft], check=True))
    library = ctypes.CDLL(path)
    library.new_kernel.restype, library.run.restype = c_void_p, c_char_p
    return library


@functools.lru_cache(32)
def loaded(path):
    kernel, emulator = Kernel(Path(path).read_text()), _emulator()
    handle = c_void_p(emulator.new_kernel())
    weakref.finalize(kernel, emulator.delete_kernel, handle)
    for _, opcode, *numbers, operands in kernel.instructions:
        emulator.append(handle, opcode.encode(), *numbers, len(operands), _array(c_int, operands))
    return kernel, handle


class Device:
    """A kernel may touch the live tensors whose addresses were asked for since the launch before."""

    def __init__(self, ptx_files, is_reversed):
        self.ptx_files, self.is_reversed = ptx_files, is_reversed
        self.tensors, self.launched, self.faults = [], [], []

    def noting(self, data_ptr):
        def noted(tensor):
            start = data_ptr(tensor)
            if start and tensor.numel():
                last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
                self.tensors.append((weakref.ref(tensor.untyped_storage()), start, (last + 1) * tensor.itemsize))
            return start

        return noted

    def execute(self, function, config, given):
        try:
            if not self.faults:
                self.run(self.ptx_files[function], config[:7], given)
        except Exception as error:  # which cannot pass through C
            self.faults.append(error)

    def run(self, path, config, given):
        (*grid, threads, _, _, shared_bytes), (kernel, handle) = config, loaded(path)
        parameters = aligned_buffer(PARAMETER_ROOM * len(kernel.parameter_sizes))
        for at, size in enumerate(kernel.parameter_sizes):
            ctypes.memmove(ctypes.byref(parameters, PARAMETER_ROOM * at), given[at], size)
        spans = {(start, size) for storage, start, size in self.tensors if storage() is not None}
        spans = [*spans, *((ctypes.addressof(x), len(x)) for x in (parameters, *kernel.tables))]
        self.tensors.clear()
        self.launched.append(Path(path))
        launch = Launch(tuple(grid), threads, shared_bytes, kernel.local_bytes, kernel.register_limit, self.is_reversed)
        launch.registers, launch.first_values = len(kernel.first_values), _array(c_uint64, kernel.first_values)
        launch.parameters, launch.tensor_count = ctypes.addressof(parameters), len(spans)
        launch.tensors = _array(c_uint64, [x for start, size in spans for x in (start, start + size)])
        if fault := _emulator().run(handle, ctypes.byref(launch)):
            text = " ".join(kernel.instructions[launch.instruction].text.split())
            where = f"instruction {launch.instruction} of {path}, in warp {launch.warp} of block {launch.block}"
            raise KernelFault(f"`{text}` {fault.decode()} ({where})")


@contextlib.contextmanager
def emulating(card=H100, is_reversed=False):
    """Runs Triton's launches, and gives a list of their PTX files. The first fault is raised at the end.

    `is_reversed` starts with the last block, and in each with the last warp.
    """
    _emulator()
    with standing_in(_folder().name, card) as library:
        device, hook = Device(library.ptx_files, is_reversed), c_void_p.in_dll(library, "execute")
        callback = EXECUTE(device.execute)
        hook.value = ctypes.cast(callback, c_void_p).value
        try:
            with mock.patch.object(torch.Tensor, "data_ptr", device.noting(torch.Tensor.data_ptr)):
                yield device.launched
        finally:
            hook.value = None
            if device.faults:
                raise device.faults[0]
