"""Other ways to run a sweep on CPU tensors, to be put in place of the C++ back end."""

import contextlib
import ctypes
import dataclasses
import functools
import inspect
import io
import math
import struct
import subprocess
import types
from importlib import resources
from pathlib import Path
from unittest import mock

import hopper_simulator
import numpy as np
import torch

from softfuse.emit.cpp.printer import print_kernel
from softfuse.emit.triton.functions import INSTRUCTIONS
from softfuse.plan.sweep import SCAN_BLOCK
from softfuse.plan.target import CPU, GPU, HOPPER
from softfuse.runtime import cache, executable, gpu, hopper, toolchain
from softfuse.runtime.chunks import in_chunks
from softfuse.runtime.cpu import CppBackend, tiled
from softfuse.runtime.descriptors import describer
from softfuse.runtime.launch import Setting, shape_of
from softfuse.runtime.summaries import summariser, summariser_by_kernels, with_summaries
from softfuse.tile.build import build_kernel
from softfuse.tile.interpret import run_kernel

CARDS = {80: gpu.Card(80, 163 * 1024), 90: gpu.Card(90, 227 * 1024)}


@contextlib.contextmanager
def running_on(backend):
    torch.compiler.reset()
    with mock.patch.object(executable, "backend_for", lambda device: backend):
        yield
    torch.compiler.reset()


def in_pytorch(sweep, device, binding):
    return in_chunks(sweep, Setting(device, "", print, keeps_ties=sweep.keeps_ties), binding)


class Chunks:
    target, adds_atomically = CPU, False

    def __init__(self, sweep, device):
        self.sweep, self.device = sweep, device

    def parts(self, symbols):
        return 1

    def splits(self, symbols):
        return 1

    def prepare(self, binding, buffers):
        return in_pytorch(self.sweep, self.device, binding)


def interpreted_tiles(sweep, target, blocks, *where, widest=math.inf):
    shape = shape_of(sweep, where[0])
    features = {axis: min(size, widest) for axis, size in shape.sizes(sweep).items()}
    kernel = build_kernel(sweep, target, blocks | features, shape.sizes(sweep), shape.limit)
    summarised = summariser(kernel.summaries, blocks, *where) if target is CPU else pooled_by_tiles(kernel, *where)
    return lambda given: run_kernel(kernel, summarised(given), *where)


def pooled_by_tiles(kernel, *where):
    def prepare(sweep):
        blocks = {axis: kernel.blocks.get(axis, 1) for axis in (*sweep.pools, sweep.columns)}
        return interpreted_tiles(sweep, GPU, blocks, *where)

    return summariser_by_kernels(kernel, *where, prepare)


def tile_interpreter(target=CPU, block=32, widest=math.inf, shares=1):
    """A feature that is wider than `widest` is cut into blocks, as on a GPU."""

    class Tiles(Chunks):
        def splits(self, symbols):
            return shares

        def prepare(self, binding, buffers):
            sweep = self.sweep
            blocks = {sweep.rows: block, sweep.columns: block} | dict.fromkeys(sweep.block_numbers, SCAN_BLOCK)
            return interpreted_tiles(sweep, target, blocks, binding.symbols, self.device, widest=widest)

    Tiles.target = target
    return Tiles


def noting_sweeps(backend, prepared):
    """The same back end, which adds each sweep that it prepares to a list."""

    class Noting(backend):
        def prepare(self, binding, buffers):
            prepared.append(self.sweep)
            return super().prepare(binding, buffers)

    return Noting


def _by_numpy(function):
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    def call(*args):
        args = tl.broadcast(*args) if len(args) == 2 else args
        return tl.tensor(TensorHandle(function(*(x.handle.data for x in args)), args[0].dtype.scalar), args[0].type)

    return call


@functools.cache
def _interpreted(source):
    import triton.language as tl

    module = gpu.load_module.__wrapped__(source)
    # The interpreter has no libdevice.
    names = hopper_simulator.language.LIBDEVICE
    module.libdevice = types.SimpleNamespace(**{name: _by_numpy(function) for name, function in names.items()})
    module.round_to_bfloat16 = _by_numpy(lambda x: torch.tensor(x).bfloat16().float().numpy())  # nor any assembly
    module.choose, module.singly, module.untraced = lambda *args: tl.where(*args), lambda x: x, lambda x: x
    # It would call a reduction's own function for each element.
    module.max_with_nan = lambda x, axis: tl.where(tl.max((x != x).to(tl.int32), axis) > 0, math.nan, tl.max(x, axis))
    for name, (opcode, _) in INSTRUCTIONS.items():
        setattr(module, name, _by_numpy(hopper_simulator.language.PTX[f"{opcode}.f32"]))
    return module.kernel


@functools.cache
def _mend_interpreter():
    """Triton 3.6 takes `int` of a one-element array, which NumPy 2.4 refuses, and mistypes comparisons.

    It has no `map_elementwise`. Its products round by their shape, as a card's do not, and would lose ties. Its atomics
    ignore the strides of what `split` gives. Half its time goes on checks for overflow that it then ignores, and on
    patching the language for each call within a kernel.
    """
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

    def create_dot(self, a, b, total, *options):
        product = np.matmul(a.data, b.data, dtype=np.float64).astype(total.data.dtype)
        return interpreter.TensorHandle(product + total.data, total.dtype.scalar)

    def create_split(self, x):
        return tuple(interpreter.TensorHandle(x.data[..., n].copy(), x.dtype.scalar) for n in (0, 1))

    def call(self, *args, **kwargs):
        if (module := id(self.fn.__globals__)) not in patched:
            patched.add(module)
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*args, **kwargs)

    def map_elementwise(function, *args):
        widest = functools.reduce(lambda a, b: tl.broadcast(a, b)[0], args)
        assert "untraced(" not in inspect.getsource(function.fn), "Triton refuses impure assembly here"
        return function(*(tl.broadcast(x, widest)[0] for x in args))

    def launch(self, *args, **kwargs):
        patched.clear()
        return run_grid(self, *args, **kwargs)

    patched, run_grid, builder = set(), interpreter.GridExecutor.__call__, interpreter.interpreter_builder
    interpreter.InterpretedFunction.__call__, interpreter.GridExecutor.__call__ = call, launch
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter.InterpreterBuilder.create_dot, interpreter.InterpreterBuilder.create_split = create_dot, create_split
    arithmetic, interpreter.InterpreterBuilder.binary_op = interpreter.InterpreterBuilder.binary_op, binary_op
    interpreter._patch_lang_tensor, tl.map_elementwise = patch_more, map_elementwise


def triton_interpreter(capability=90, planned_for=GPU):
    """Needs TRITON_INTERPRET=1 from before Triton is imported."""
    _mend_interpreter()

    class Interpreted(gpu.TritonBackend):
        card, target = CARDS[capability], planned_for

        def choose(self, shape, binding, buffers):
            return self.candidates(shape)[0 if any(x.across for x in self.sweep.products) else 1]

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
            is_half = self.sweep.split or self.sweep.merges  # which chunks cannot run
            return (lambda buffers: None) if is_half else in_pytorch(self.sweep, self.device, binding)

    return Compiled


def _with_slices(choices, wanted):
    return [x for x in choices if (x.slices > 1) == wanted] or choices


def in_slices():
    """Pipelines work on slices wherever they can, and not only where a whole tile spills."""
    every = hopper.pipelines
    return mock.patch.object(hopper, "pipelines", lambda *args: _with_slices(every(*args), True))


class FewBlocks(hopper.HopperBackend):
    """Even in a small case, a block takes several tasks."""

    def blocks_for(self, tasks):
        return -(-tasks // 3)


def gluon_simulator(launches=None, choice=0, few_blocks=True):
    """Runs pipelines in the simulator, and adds each to `launches`. Other sweeps run in the tile interpreter."""
    others, loaded = tile_interpreter(HOPPER, 64), functools.cache(hopper_simulator.load)

    class Simulated(FewBlocks if few_blocks else hopper.HopperBackend):
        card = CARDS[90]

        def first_that_fits(self, shape, choices, binding, buffers):
            kinds = list({pipeline.reason: pipeline for pipeline in _with_slices(choices, False)}.values())
            return self.with_room(shape, kinds[min(choice, len(kinds) - 1)])

        def load(self, source):
            return loaded(source).kernel

        def gluon_descriptor(self, described, block, binding):
            return describer(hopper_simulator.TensorDescriptor, described, block, binding)

        def pipeline_launch(self, shape, pipeline, binding, buffers):
            built = self.build_pipeline(shape, pipeline, binding, buffers)
            if launches is not None:
                launches.append((self.sweep, pipeline, built.function))
            summarised = pooled_by_tiles(built.kernel, binding.symbols, self.device)
            start = functools.partial(built.function[(built.programs,)], **built.options)
            return lambda buffers: start(*built.arguments(summarised(built.laid_out(buffers))))

        def portable(self, binding, buffers):
            return others(self.sweep, self.device).prepare(binding, buffers)

    return Simulated


def gluon_compiler(binaries):
    """As `triton_compiler`, for the sweeps that have a pipeline. It computes nothing."""

    class Compiled(hopper.HopperBackend, triton_compiler(90, [])):
        def pipeline_launch(self, shape, pipeline, binding, buffers):
            binaries.append((self.sweep, pipeline, self.compile(shape, pipeline, binding, buffers)))
            return lambda buffers: None

        def portable(self, binding, buffers):
            return lambda buffers: None

    return Compiled


@contextlib.contextmanager
def modelled_amx():
    """The C++ kernels of a CPU with AMX, on any that has AVX-512 BF16."""
    real = resources.files("softfuse.emit.cpp").joinpath("amx.h").read_text()
    modelled = toolchain.prelude().replace(real, Path(__file__).with_name("amx_model.h").read_text())
    with (
        mock.patch.object(toolchain, "prelude", lambda: modelled),
        mock.patch.object(toolchain, "bfloat16_flags", lambda: ("-DBFLOAT16_TILES",)),
    ):
        yield


HARNESS = """
extern "C" long read(int, void*, unsigned long), write(int, const void*, unsigned long);
extern "C" int posix_memalign(void**, unsigned long, unsigned long);
static char* taken(i64& size) {
  read(0, &size, 8);
  void* data;
  posix_memalign(&data, 64, size);
  for (i64 at = 0; at < size;) at += read(0, (char*)data + at, size - at);
  return (char*)data;
}
int main() {
  i64 size, sizes[64];
  char **given = (char**)taken(size), *blocks[64];
  const i64 count = (i64)given[0];
  for (int n = 0; n < count; n++) given[2 + n] = blocks[n] = taken(sizes[n]);
  given[0] = 0;
  kernel((Given*)given);
  for (int n = 0; n < count; n++) for (i64 at = 0; at < sizes[n];) at += write(1, blocks[n] + at, sizes[n] - at);
}
"""


def in_another_process(folder, compiler, emulator=()):
    """Each kernel as a program of its own, in which every tensor is a block of exactly its size."""

    class Apart(CppBackend):
        def prepare(self, binding, buffers):
            printed = print_kernel(tiled(self.sweep, shape_of(self.sweep, binding.symbols)))
            arguments, source = printed.arguments, toolchain.prelude() + printed.source + HARNESS
            program, binding = folder / cache.digest(source), with_summaries(arguments.kernel, binding)
            if not program.exists():
                subprocess.run(
                    [*compiler, *toolchain.FLAGS, "-xc++", "-", "-o", program], input=source.encode(), check=True
                )
            numbers = [
                struct.pack("q" if x.dtype == torch.int64 else "d", x.value(binding))
                for x in arguments.parameters.values()
            ]
            summarised = summariser(arguments.kernel.summaries, arguments.kernel.blocks, binding.symbols, self.device)

            scratch_bytes = printed.scratch_bytes(binding)

            def launch(buffers):
                tensors = list(map(summarised(buffers).get, arguments.pointers))
                spans = [
                    (1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))) * x.itemsize
                    for x in tensors
                ]
                blocks = [bytes(scratch_bytes), *map(ctypes.string_at, (x.data_ptr() for x in tensors), spans)]
                given = struct.pack("q", len(blocks)) + bytes(8 + 8 * len(blocks)) + b"".join(numbers)
                sent = b"".join(struct.pack("q", len(block)) + block for block in (given, *blocks))
                result = subprocess.run(
                    [*emulator, program], input=sent, capture_output=True, env={"ASAN_OPTIONS": "detect_leaks=0"}
                )
                assert not result.returncode, result.stderr.decode()[:3000]
                returned = io.BytesIO(result.stdout[scratch_bytes:])
                for buffer, tensor, span in zip(arguments.pointers, tensors, spans, strict=True):
                    if (block := returned.read(span)) and buffer in self.sweep.outputs:
                        ctypes.memmove(tensor.data_ptr(), block, span)

            return launch

    return Apart
