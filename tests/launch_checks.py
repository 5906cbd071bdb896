"""The real launch path, down to a stand-in for libcuda. Run by test_triton.py, in a process of its own."""

import contextlib
import ctypes
import dataclasses
import gc
import math
import re
import struct
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from backends import running_on
from cuda_stand_in import CannotStandIn, standing_in
from hopper_cases import CASES, given_mask
from oracle import leaves, step

import softfuse
from softfuse.emit.arguments import Binding
from softfuse.emit.gluon.tasks import CLAIMED
from softfuse.ir.axes import evaluate
from softfuse.runtime import gpu, hardware, hopper, sweeps

LAUNCH = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int)
MAP_TYPES = {torch.bool: 0, torch.float16: 6, torch.float32: 7, torch.float64: 8, torch.bfloat16: 9}
NUMBERS = {"i32": "i", "i64": "q", "fp64": "d"}


class Map(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("address", "reserved")),
        ("shape", ctypes.c_uint64 * 5),
        ("strides", ctypes.c_uint64 * 4),
        ("box", ctypes.c_uint32 * 5),
        *((name, ctypes.c_uint32) for name in ("rank", "type", "swizzle", "fill")),
    )


def parameters(ptx, block):
    """Cuts up the bytes that a kernel got, by its PTX signature."""
    at, signature = 0, re.search(r"\.entry \w+\((.*?)\)", ptx, re.DOTALL)[1]
    for declaration in signature.split(","):
        is_map = "[128]" in declaration
        size = 128 if is_map else int(re.search(r"\.[usfb](\d+)", declaration)[1]) // 8
        alignment = int(re.search(r"\.align (\d+)", declaration)[1]) if is_map else size
        # The parameters lie in a bank of constants, in which they start at 0x210.
        at += -(at + 0x210) % alignment + size
        yield block[at - size : at]
    assert at == len(block)


def memory(address, dtype, shape, strides):
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    data = (ctypes.c_char * (span * dtype.itemsize)).from_address(address)
    return torch.frombuffer(data, dtype=dtype).as_strided(shape, strides)


def same(a, b):
    return a.shape == b.shape and bool(((a == b) | (a != a) & (b != b)).all())


@dataclasses.dataclass
class Seen:
    """A launch: how many descriptors it has, how many are at an offset or of a copy, and how many 1s were folded."""

    is_gluon: bool
    stream: int
    maps: int = 0
    offsets: int = 0
    copies: int = 0
    ones: int = 0
    has_counter: bool = False


class Watcher:
    """Holds each launch against the buffers and symbols of the sweep's present call."""

    def __init__(self):
        self.printed, self.compiled, self.launches, self.faults, self.kept = {}, set(), [], [], []
        self.strides = {}  # of the summaries

    def on_launch(self, function, blocks, stream, block, size):
        try:
            (compiled,) = (x for x in self.compiled if x.function == function)
            self.check(compiled, blocks, stream or 0, ctypes.string_at(block, size))
        except Exception as error:  # which cannot pass through C
            self.faults.append(error)

    def check(self, compiled, blocks, stream, block):
        kernel, printed = self.printed[self.backend, compiled.src.fn]
        binding = Binding(self.symbols, self.strides | {x: t.stride() for x, t in self.buffers.items()})
        given, source = parameters(compiled.asm["ptx"], block), compiled.src
        launch = Seen(source.fn.is_gluon(), stream)

        def take(name, code):
            """Triton may have made a constant of it, or taken it for a multiple of 16."""
            at = (source.fn.arg_names.index(name),)
            if at in source.constants:
                launch.ones += 1
                return source.constants[at]
            (value,) = struct.unpack(code or NUMBERS[source.signature[name]], next(given))
            assert not source.attrs.get(at) or value % 16 == 0, name
            return value

        for buffer, name in printed.arguments.pointers.items():
            address = take(name, "Q")
            if buffer is CLAIMED:
                launch.has_counter = address != 0
                assert not address or ctypes.c_int32.from_address(address).value == 0
            elif buffer in self.buffers:
                assert address == self.buffers[buffer].data_ptr(), name
            elif kernel.summaries:
                assert address == self.summaries[buffer], name
            else:
                assert address not in self.summaries.values(), name
                self.summaries[buffer] = address
        for name, view, axes in printed.descriptors:
            tensor, rank = self.buffers[view.buffer], len(axes)
            sizes, steps = [evaluate(x.size, self.symbols) for x in axes], [view.stride(x, binding) for x in axes]
            wanted = tensor.as_strided(sizes, steps, tensor.storage_offset() + view.offset(binding))
            got = Map.from_buffer_copy(next(given))
            address, shape, box = got.address, got.shape[:rank][::-1], got.box[:rank][::-1]
            strides = [*(x // tensor.itemsize for x in got.strides[: rank - 1][::-1]), 1]
            assert (shape, got.rank, got.type, got.fill) == (sizes, rank, MAP_TYPES[tensor.dtype], 0), name
            assert all(kernel.blocks.get(axis, 1) % size == 0 for axis, size in zip(axes, box, strict=True)), name
            assert same(memory(address, tensor.dtype, shape, strides), wanted), name
            assert [struct.unpack(code, next(given))[0] for code in "i" * rank + "q" * rank] == [*shape, *strides], name
            launch.maps += 1
            launch.offsets += view.offset(binding) != 0
            launch.copies += address != wanted.data_ptr()
        for number in printed.arguments.parameters.values():
            assert take(number.name, None) == number.value(binding), number.name
        assert list(given) == [bytes(8)] * 2  # Triton's scratch memory
        grid = (*kernel.owned, *kernel.grid)
        tasks = math.prod(math.ceil(evaluate(x.size, self.symbols) / kernel.blocks.get(x, 1)) for x in grid)
        assert blocks == (self.backend.card.processors if launch.has_counter else tasks) <= tasks
        self.launches.append(launch)

    def spies(self):
        bind, compile_, prepare = gpu.TritonBackend.bind, gpu.Built.compile, sweeps.SweepRunner.kernel

        def binding(backend, kernel, printed, *rest):
            built = bind(backend, kernel, printed, *rest)
            self.printed[backend, built.function] = kernel, printed
            self.strides |= {x.buffer: built.binding.strides[x.buffer] for x in kernel.summaries}
            return built

        def compiling(built, buffers):
            self.compiled.add(compiled := compile_(built, buffers))
            return compiled

        def preparing(runner, binding, buffers):
            launch = prepare(runner, binding, buffers)

            def watched(buffers):
                self.backend, self.symbols, self.buffers = runner.backend, binding.symbols, dict(buffers)
                self.kept.append(self.buffers)  # so that no address comes twice
                before, self.summaries = len(self.launches), {}
                launch(buffers)
                if self.faults:
                    raise self.faults.pop()
                assert bool(self.summaries) <= len(self.launches) - before - 1 <= len(self.summaries)
                for buffer in runner.sweep.outputs:
                    buffers[buffer].copy_(torch.rand(buffers[buffer].shape))

            return watched

        yield mock.patch.object(gpu.TritonBackend, "bind", binding)
        yield mock.patch.object(gpu.Built, "compile", compiling)
        yield mock.patch.object(sweeps.SweepRunner, "kernel", preparing)

    def during(self, function, *args):
        self.launches = []
        function(*args)
        return self.launches


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if hardware.triton_release() not in hardware.TRITONS:
        pytest.skip("the stand-in is not made for this Triton")
    try:
        with standing_in(tmp_path_factory.mktemp("libcuda")) as library:
            yield library
    except CannotStandIn as cause:
        pytest.skip(str(cause))


@pytest.fixture
def watcher(library):
    watcher, hook = Watcher(), ctypes.c_void_p.in_dll(library, "on_launch")
    callback = LAUNCH(watcher.on_launch)
    hook.value = ctypes.cast(callback, ctypes.c_void_p).value
    with contextlib.ExitStack() as stack:
        for spy in watcher.spies():
            stack.enter_context(spy)
        yield watcher
    hook.value = None


def randn(*shape, offset=0):
    return torch.randn(offset + math.prod(shape)).bfloat16()[offset:].view(shape)


def test_launches_of_a_training_step(library, watcher):
    """With kernels that `test_machine_code` has left in Triton's cache."""
    function, args = CASES["causal_128"]()
    with running_on(hopper.HopperBackend), ThreadPoolExecutor(1) as other_thread:
        fused, used = softfuse.fuse(function, strict=True), []

        def train():
            inputs = leaves([randn(*x.shape) for x in args])
            used.extend(weakref.ref(x.untyped_storage()) for x in inputs)
            return watcher.during(step, fused, inputs)

        for library.stream in range(3):
            launches = train()
            assert [x.is_gluon for x in launches] == [True, False, False, True, False]
            assert {(x.stream, x.copies) for x in launches} == {(library.stream, 0)}
        assert len(other_thread.submit(train).result()) == 5  # which has no context yet

        assert all(x() is not None for x in used)
        for buffers in watcher.kept:
            buffers.clear()
        gc.collect()
        assert all(x() is None for x in used)


def test_launches_at_addresses_that_come_again(library, watcher):
    function, args = CASES["causal_128"]()
    q, k, v = (randn(*x.shape) for x in args)
    with running_on(hopper.HopperBackend), ThreadPoolExecutor(1) as other_thread:
        fused, encodings = softfuse.fuse(function, strict=True), ctypes.c_int.in_dll(library, "encodings")

        def encoded(*tensors):
            before = encodings.value
            assert [x.stream for x in watcher.during(fused, *tensors)] == [library.stream]
            return encodings.value - before

        assert [encoded(q, k, v), encoded(q, k, v), encoded(q, v, k)] == [3, 0, 2]
        library.stream += 1
        assert other_thread.submit(encoded, q, k, v).result() == 0


def test_launches_with_many_tasks(watcher):
    function, _ = CASES["causal_128"]()
    with running_on(hopper.HopperBackend):
        fused = softfuse.fuse(function, strict=True)
        for heads, has_counter in ((2, False), (80, True)):
            (launch,) = watcher.during(fused, *(randn(2, heads, 144, 128) for _ in range(3)))
            assert launch.has_counter == has_counter


def test_launches_with_a_mask(watcher):
    function, args = given_mask(256, 128)
    with running_on(hopper.HopperBackend):
        launches = watcher.during(step, softfuse.fuse(function, strict=True), leaves(args))
    assert [(x.maps, x.copies) for x in launches if x.is_gluon] == [(4, 0), (5, 0)]


def padded(q, k, v, keep):
    return (q @ k.mT).masked_fill(~keep, -math.inf).softmax(-1) @ v


def padded_arguments(length):
    return *(randn(2, 2, length, 16) for _ in range(3)), torch.arange(length) < 30


@pytest.mark.parametrize("backend", [hopper.HopperBackend, gpu.TritonBackend])
@pytest.mark.parametrize("tune", [False, True])
@pytest.mark.thinned(3)
def test_launches_at_new_lengths_build_nothing(watcher, backend, tune, monkeypatch):
    monkeypatch.setattr(gpu, "fastest", lambda rivals, *_: rivals[tune][1]())

    def launches(length):
        return len(watcher.during(fused, *padded_arguments(length)))

    with running_on(backend):
        fused = softfuse.fuse(padded, strict=True, tune=tune)
        assert launches(41) == launches(43) == 2
        with (
            mock.patch.multiple(gpu, build_kernel=None, print_kernel=None),
            mock.patch.multiple(hopper, tile_pipeline=None, print_kernel=None, first_with_few_spills=None),
        ):
            assert [launches(length) for length in (45, 131, 259)] == [2] * 3


def test_launches_after_memory_ran_out(watcher):
    args = padded_arguments(41)
    with running_on(gpu.TritonBackend):
        fused = softfuse.fuse(padded, strict=True)
        with (
            mock.patch.object(gpu, "allocate", side_effect=torch.OutOfMemoryError),
            pytest.raises(torch.OutOfMemoryError),
        ):
            fused(*args)
        assert len(watcher.during(fused, *args)) == 2


def test_launches_with_a_triton_that_is_not_known(watcher):
    function, args = CASES["causal_128"]()
    with running_on(hopper.HopperBackend), mock.patch.multiple(gpu, TRITONS=(), relauncher=None):
        assert len(watcher.during(step, softfuse.fuse(function, strict=True), leaves(args))) == 5


def later_keys(q, k, v):
    """Grouped heads, keys that the batch shares, and an offset that stays inside the region."""
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    return (q @ k.mT * 0.123456789)[..., 1:].softmax(-1) @ v[..., 1:, :]


@pytest.mark.parametrize("backend", [hopper.HopperBackend, gpu.TritonBackend])
@pytest.mark.thinned(2)
def test_launches_with_other_layouts(watcher, backend):
    is_gluon = backend is hopper.HopperBackend
    with running_on(backend):
        fused = softfuse.fuse(later_keys, strict=True)

        def launch(rows, columns, offset=0):
            tensors = randn(2, 6, rows, 16), randn(1, 3, columns, 16, offset=offset), randn(2, 3, columns, 16)
            for x in tensors:
                torch._dynamo.mark_dynamic(x, 2)
            (launch,) = watcher.during(fused, *tensors)
            assert launch.is_gluon == is_gluon and launch.ones
            return launch.maps, launch.offsets, launch.copies

        for rows, columns in [(16, 17), (16, 17), (129, 49), (2, 3)]:
            assert launch(rows, columns) == (3, 1, 0)
        for _ in range(2):  # keys that TMA cannot load are copied, or else loaded without it
            assert launch(16, 17, offset=1) == ((3, 1, 1) if is_gluon else (2, 0, 0))


@pytest.mark.parametrize("backend", [hopper.HopperBackend, gpu.TritonBackend])
@pytest.mark.thinned(2)
def test_launches_with_expanded_matrices(watcher, backend):
    with running_on(backend):
        fused = softfuse.fuse(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, strict=True)
        tensors = (randn(*batch, 40, 16).expand(2, 3, -1, -1) for batch in ((1, 3), (2, 1), (1, 1)))
        assert [(x.maps, x.copies) for x in watcher.during(fused, *tensors)] == [(3, 0)]


def test_launches_of_summaries_for_a_few_features(watcher):
    """TMA loads no fewer than 16 bytes of a row."""

    def function(q, k, v, keep):
        return (q[..., :4] @ k[..., :4].mT).masked_fill(~keep, -1e4).softmax(-1) @ v

    with running_on(gpu.TritonBackend):
        args = *(randn(2, 2, 40, 32) for _ in range(3)), torch.arange(40) < 30
        assert [x.maps for x in watcher.during(softfuse.fuse(function, strict=True), *args)] == [1, 3]
