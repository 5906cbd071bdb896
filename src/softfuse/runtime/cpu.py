"""Runs a sweep as C++, on PyTorch's own threads."""

from __future__ import annotations

import ctypes
import math
import os
import struct
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from softfuse.emit.arguments import Binding
from softfuse.emit.cpp.frame import prelude
from softfuse.emit.cpp.printer import Printed, print_kernel
from softfuse.ir.axes import Symbols, evaluate, extent
from softfuse.ir.nodes import INT
from softfuse.plan.cpu_tiles import BLOCK, cpu_blocks
from softfuse.plan.sweep import Sweep
from softfuse.plan.target import CPU
from softfuse.runtime import toolchain
from softfuse.runtime.launch import Buffers, Launch, Listing, Shape, shape_of, splits_to_fill
from softfuse.runtime.summaries import summariser, with_summaries
from softfuse.tile.build import build_kernel
from softfuse.tile.statements import Kernel

# Past this, more copies of the shared outputs cost more than the threads that they keep busy.
_PARTIAL_BYTES = 256 * 2**20
_CACHE_LINE = 64
_WORTH_A_THREAD = 2**18  # multiplications


def tiled(sweep: Sweep, shape: Shape) -> Kernel:
    sizes, l2_bytes = shape.sizes(sweep), torch.cpu.get_capabilities().get("l2_cache_size", 0)
    return build_kernel(sweep, CPU, cpu_blocks(sweep, sizes, l2_bytes), sizes, shape.limit)


class CppBackend:
    target, adds_atomically = CPU, False

    def __init__(self, sweep: Sweep, device: torch.device) -> None:
        self.sweep, self.device = sweep, device
        self.kernels: dict[Shape, tuple[Printed, ctypes.CDLL]] = {}

    def parts(self, symbols: Symbols) -> int:
        sweep = self.sweep
        items = evaluate(extent(set(sweep.batch) - set(sweep.owned_batch)), symbols)
        items *= -(-evaluate(sweep.rows.size, symbols) // BLOCK)
        if not sweep.by_parts:
            return items
        threads, tasks = torch.get_num_threads(), evaluate(extent(sweep.owned_batch), symbols)
        even = 1 if tasks >= 4 * threads else threads // math.gcd(tasks, threads)
        one_part = sum(evaluate(extent(o.axes[1:]), symbols) * o.buffer.dtype.itemsize for o in sweep.by_parts)
        return max(1, min(even, items, max(2, _PARTIAL_BYTES // max(1, one_part))))

    def splits(self, symbols: Symbols) -> int:
        if self.sweep.written or self.sweep.shared:  # the parts are counted for whole rows
            return 1
        return splits_to_fill(self.sweep, symbols, BLOCK, torch.get_num_threads())

    def listing(self, symbols: Symbols) -> Listing:
        source = print_kernel(tiled(self.sweep, shape_of(self.sweep, symbols))).source
        return Listing(f"C++ for {torch.backends.cpu.get_cpu_capability()}", source, prelude())

    def prepare(self, binding: Binding, buffers: Buffers) -> Launch:
        shape = shape_of(self.sweep, binding.symbols)
        if shape not in self.kernels:
            printed = print_kernel(tiled(self.sweep, shape))
            flags = toolchain.bfloat16_flags() if printed.has_pairs else ()
            self.kernels[shape] = printed, toolchain.load(printed.source, *flags)
        printed, library = self.kernels[shape]
        kernel = printed.arguments.kernel
        binding = with_summaries(kernel, binding)
        parameters = printed.arguments.parameters.values()
        numbers = struct.pack(
            "".join("q" if p.dtype == INT else "d" for p in parameters), *(p.value(binding) for p in parameters)
        )
        pointers = tuple(printed.arguments.pointers)
        head = struct.Struct(f"qq{1 + len(pointers)}Q")
        tasks = evaluate(extent((*self.sweep.owned_batch, self.sweep.part)), binding.symbols)
        threads, worker = min(torch.get_num_threads(), tasks), library.kernel
        threads = 1 if _multiplications(self.sweep, binding.symbols) < _WORTH_A_THREAD else threads
        summarised = summariser(kernel.summaries, kernel.blocks, binding.symbols, self.device)
        scratch_bytes, memory = threads * printed.scratch_bytes(binding), ctypes.c_char * (head.size + len(numbers))

        def launch(buffers: Buffers) -> None:
            buffers, scratch = summarised(buffers), _scratch.at_least(scratch_bytes)
            if not all(addresses := [buffers[x].data_ptr() for x in pointers]):
                raise RuntimeError("A tensor that a fused kernel needs has had its memory freed.")
            given = memory.from_buffer_copy(head.pack(0, 0, scratch, *addresses) + numbers)
            if threads > 1:
                _pool(worker, given, threads, 0)
            else:
                worker(given)

        return launch

    tune = prepare  # there is only one kernel


def _multiplications(sweep: Sweep, symbols: Symbols) -> int:
    depth = sum(evaluate(axis.size, symbols) for axis in sweep.features)
    return evaluate(extent((*sweep.batch, sweep.rows, *sweep.streamed)), symbols) * (depth + 16)


class _Scratch(threading.local):
    """The tiles of every worker. Each calling thread keeps its own, from call to call."""

    size = address = 0

    def at_least(self, size: int) -> int:
        if size > self.size:
            self.memory = torch.empty(size + _CACHE_LINE, dtype=torch.uint8, device="cpu")
            self.size, self.address = size, self.memory.data_ptr()
        return self.address


_scratch = _Scratch()


def _after_fork() -> None:
    """The pool's threads are gone, and OpenMP would wait for them."""
    global _pool
    _pool = _python_threads


def _python_threads(kernel: Callable[[object], None], given: object, threads: int, flags: int) -> None:
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(kernel, [given] * threads))


# The OpenMP runtime that PyTorch has loaded, so that two pools never compete for the cores.
_pool: Callable[..., object] = _python_threads
if os.name == "posix":
    _pool = getattr(ctypes.CDLL(None), "GOMP_parallel", _python_threads)
    os.register_at_fork(after_in_child=_after_fork)
