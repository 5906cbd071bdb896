"""Runs one sweep: as a kernel, as two if its columns are split, or else in chunks."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor

from softfuse import compat
from softfuse.emit.arguments import Binding
from softfuse.errors import AtomicsRefused, Unavailable
from softfuse.ir.axes import Size, evaluate
from softfuse.ir.interpret import allocate
from softfuse.ir.nodes import Buffer
from softfuse.plan.feeding import Feed, feed_of, leaves_scores_to_pytorch
from softfuse.plan.mixing import repeats_of_a_score
from softfuse.plan.splitting import can_split, split_columns
from softfuse.plan.sweep import Sweep
from softfuse.runtime.chunks import in_chunks
from softfuse.runtime.launch import Backend, Buffers, Call, Launch, Setting
from softfuse.runtime.merging import merged
from softfuse.runtime.progress import log, working_on

# Beyond this, PyTorch's threads fill a buffer faster than one `memset`.
_MEMSET_BYTES = 2**18
_SLOWER = "What has no kernel runs in PyTorch on bounded chunks of rows, which is slower"


def _filler(like: Tensor, number: Any) -> Callable[[Tensor], object]:
    """For new tensors of this size. Dispatching an op takes longer than clearing a small one."""
    if like.is_cpu and number == 0 and (size := like.nbytes) <= _MEMSET_BYTES:
        return lambda tensor: ctypes.memset(tensor.data_ptr(), 0, size)
    return lambda tensor: tensor.fill_(number)


class SweepRunner:
    def __init__(self, sweep: Sweep, setting: Setting, backend: type[Backend] | None) -> None:
        self.sweep, self.device, self.setting, self.kind = sweep, setting.device, setting, backend
        wants_kernel = setting.builds_kernels and not sweep.needs_pytorch  # the front end has warned of that
        self.backend = backend(sweep, self.device) if backend and wants_kernel else None
        self.in_pytorch = setting.in_pytorch or threading.Event()

    def prepare(self, buffers: Buffers, symbols: dict) -> Call:
        """Adds the size of the sweep's `part` axis to `symbols`."""
        return self.split(buffers, symbols) or self.whole(buffers, symbols, self.launcher)

    def whole(self, buffers: Buffers, symbols: dict, launcher: Callable[[Binding, Buffers], Launch]) -> Call:
        sweep, device = self.sweep, self.device
        symbols[sweep.part.size] = self.backend.parts(symbols) if self.backend else 1
        known, empty = dict(symbols), compat.allocator(device)
        blanks = {buffer: allocate(buffer, known, device) for buffer in sweep.outputs if buffer not in sweep.updated}
        buffers = {**buffers, **blanks}
        launch = launcher(Binding(known, {buffer: x.stride() for buffer, x in buffers.items()}), buffers)
        shapes = [(buffer, tuple(x.shape), x.stride(), x.dtype) for buffer, x in blanks.items()]
        fills: dict[Buffer, Any] = {output.buffer: 0 for output in sweep.shared}
        starts = sweep.down.init.values() if sweep.down else ()
        fills |= {output.buffer: start.number for output, start in zip(sweep.crossing, starts, strict=True)}
        fillers = [(buffer, _filler(blanks[buffer], number)) for buffer, number in fills.items()]

        def call(buffers: MutableMapping[Buffer, Tensor]) -> None:
            for buffer, shape, strides, dtype in shapes:
                buffers[buffer] = empty(shape, strides, dtype)
            for buffer, fill in fillers:
                fill(buffers[buffer])
            launch(buffers)
            if sweep.crossing:
                self.merge_parts(buffers, known)

        return call

    def merge_parts(self, buffers: Buffers, symbols: dict) -> None:
        assert self.sweep.down
        states, axes = zip(*((buffers[x.buffer], x.axes[1:]) for x in self.sweep.crossing), strict=True)
        for part in range(1, len(states[0])):
            joined = merged(self.sweep.down, axes, [x[0] for x in states], [x[part] for x in states], symbols)
            for state, value in zip(states, joined, strict=True):
                state[0] = value

    @functools.cached_property
    def repeats(self) -> Size:
        return repeats_of_a_score(self.sweep.nodes)

    @functools.cached_property
    def halves(self) -> list[SweepRunner]:
        return [SweepRunner(sweep, self.setting, self.kind) for sweep in split_columns(self.sweep)]

    @functools.cached_property
    def feed(self) -> Feed | None:
        # A GPU's TF32 passes would round a rare score otherwise if their operands changed places.
        return feed_of(self.sweep, may_turn=self.device.type == "cpu") if self.sweep.has_tiles else None

    @functools.cached_property
    def feeder(self) -> SweepRunner | None:
        return self.feed and SweepRunner(self.feed.sweep, self.setting, self.kind)

    def split(self, buffers: Buffers, symbols: dict) -> Call | None:
        if (
            not self.backend
            or self.in_pytorch.is_set()
            or not can_split(self.sweep)
            or (count := self.backend.splits(symbols)) < 2
        ):
            return None
        try:
            shares = self.halves[0].sweep
            known = {**symbols, shares.batch[-1].size: count}
            states = {x: allocate(x, known, self.device) for x in shares.outputs if x not in self.sweep.outputs}
            calls = [half.whole({**buffers, **states}, known, half.kernel) for half in self.halves]
        except Exception:
            log.debug("The columns of %s are not split.", self.setting.name, exc_info=True)
            return None
        symbols[self.sweep.part.size], spent = known[self.sweep.part.size], list(states)

        def call(buffers: MutableMapping[Buffer, Tensor]) -> None:
            for half in calls:
                half(buffers)
            for buffer in spent:
                del buffers[buffer]

        return call

    def kernel(self, binding: Binding, buffers: Buffers) -> Launch:
        if self.backend is None:
            raise Unavailable(f"has no kernels for {self.device.type} tensors")
        if self.setting.must_repeat and self.sweep.shared and self.backend.adds_atomically:
            raise Unavailable("adds up a gradient with atomics, and the same bits on every run were asked for")
        if (repeats := evaluate(self.repeats, binding.symbols)) > self.backend.target.most_repeats:
            raise Unavailable(f"mixes so many heads that a kernel would compute each score {repeats:,} times")
        with working_on(f"preparing a kernel for {self.setting.name}"):
            return (self.backend.tune if self.setting.options.tune else self.backend.prepare)(binding, buffers)

    def fed_chunks(self, binding: Binding, buffers: Buffers) -> Launch:
        def writer(symbols: dict) -> Call:
            assert self.feeder
            return self.feeder.split(buffers, symbols) or self.feeder.whole(buffers, symbols, self.feeder.kernel)

        if self.sweep.keeps_ties and leaves_scores_to_pytorch(self.sweep, self.feed):
            log.info("All of %s runs in PyTorch: no kernel can write the scores that it compares.", self.setting.name)
            return self.unfed_chunks(binding)
        return in_chunks(self.sweep, self.setting, binding, self.feed and (self.feed, writer))

    def unfed_chunks(self, binding: Binding) -> Launch:
        self.in_pytorch.set()
        return in_chunks(self.sweep, self.setting, binding)

    def launcher(self, binding: Binding, buffers: Buffers) -> Launch:
        ways = [self.fed_chunks] if self.sweep.needs_pytorch else [self.kernel, self.fed_chunks]
        for way in ways if self.setting.builds_kernels and not self.in_pytorch.is_set() else ():
            try:
                return way(binding, buffers)
            except (torch.OutOfMemoryError, AtomicsRefused):
                raise
            except Exception as error:  # a fault of ours must not stop the user's program either
                cause = error if isinstance(error, Unavailable) else f"failed to build a kernel ({error!r:.200})"
                if way is ways[0]:
                    self.setting.on_fallback(f"{cause}. {_SLOWER}")
                else:
                    log.info("All of %s runs in PyTorch: for its scores too, softfuse %s.", self.setting.name, cause)
        return self.unfed_chunks(binding)
