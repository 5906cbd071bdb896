"""Other ways to run a sweep on CPU tensors, to be put in place of the C++ back end."""

import contextlib
import functools
import types
from unittest import mock

import numpy as np
import torch

from softfuse.plan.sweep import SCAN_BLOCK
from softfuse.plan.target import CPU, GPU
from softfuse.runtime import executable, gpu
from softfuse.runtime.chunks import in_chunks
from softfuse.runtime.launch import shape_of
from softfuse.runtime.summaries import summarised
from softfuse.tile.build import build_kernel
from softfuse.tile.interpret import run_kernel

CARDS = {80: gpu.Card(80, 163 * 1024), 90: gpu.Card(90, 227 * 1024)}


@contextlib.contextmanager
def running_on(backend):
    torch.compiler.reset()
    with mock.patch.object(executable, "backend_for", lambda device: backend):
        yield
    torch.compiler.reset()


class Chunks:
    target = CPU

    def __init__(self, sweep, device):
        self.sweep, self.device = sweep, device

    def parts(self, symbols):
        return 1

    def splits(self, symbols):
        return 1

    def prepare(self, binding, buffers):
        return in_chunks(self.sweep, self.device, binding)


def tile_interpreter(target=CPU, block=32):
    class Tiles(Chunks):
        def prepare(self, binding, buffers):
            sweep, shape = self.sweep, shape_of(self.sweep, binding.symbols)
            blocks = {sweep.rows: block, sweep.columns: block, **shape.sizes(sweep)}
            blocks |= dict.fromkeys(sweep.block_numbers, SCAN_BLOCK)
            kernel = build_kernel(sweep, target, blocks, shape.sizes(sweep), shape.limit)
            where = binding.symbols, self.device
            return lambda given: run_kernel(kernel, summarised(kernel.summaries, blocks, given, *where), *where)

    Tiles.target = target
    return Tiles


def _by_numpy(function):
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    def call(*args):
        args = tl.broadcast(*args) if len(args) == 2 else args
        return tl.tensor(TensorHandle(function(*(x.handle.data for x in args)), args[0].dtype.scalar), args[0].type)

    return call


@functools.cache
def _interpreted(source):
    module = gpu.load_module.__wrapped__(source)
    # The interpreter has no libdevice.
    names = {"expm1": np.expm1, "log1p": np.log1p, "tanh": np.tanh, "atan": np.arctan, "pow": np.power, "rint": np.rint}
    module.libdevice = types.SimpleNamespace(**{name: _by_numpy(function) for name, function in names.items()})
    return module.kernel


@functools.cache
def _mend_interpreter():
    """Triton 3.6 takes `int` of a one-element array, which NumPy 2.4 refuses, and mistypes comparisons."""
    import triton.language as tl
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_more(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def binary_op(self, a, b, op):
        result = op(a.data, b.data)
        is_test = result.dtype == np.bool_
        return interpreter.TensorHandle(result, tl.int1) if is_test else arithmetic(self, a, b, op)

    arithmetic, interpreter.InterpreterBuilder.binary_op = interpreter.InterpreterBuilder.binary_op, binary_op
    interpreter._patch_lang_tensor = patch_more


def triton_interpreter(capability=90):
    """Needs TRITON_INTERPRET=1 from before Triton is imported."""
    _mend_interpreter()

    class Interpreted(gpu.TritonBackend):
        card = CARDS[capability]

        def choose(self, shape, binding, buffers):
            return self.candidates(shape)[1]

        def load(self, source):
            return _interpreted(source)

    return Interpreted


def triton_compiler(capability, binaries):
    """Compiles each sweep as it would be on the card, adds it to `binaries`, and runs it in chunks instead."""
    import triton
    from triton.backends.compiler import GPUTarget

    triton.runtime.driver.set_active(
        types.SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
        )
    )

    class Compiled(gpu.TritonBackend):
        card = CARDS[capability]
        target = GPU

        def prepare(self, binding, buffers):
            chosen = self.choose(shape_of(self.sweep, binding.symbols), binding, buffers)
            binaries.append((self.sweep, chosen[1], self.build(*chosen, binding, buffers).compile(buffers)))
            return in_chunks(self.sweep, self.device, binding)

    return Compiled
