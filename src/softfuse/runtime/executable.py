"""Runs a program on a device, step by step."""

from __future__ import annotations

from collections.abc import Callable, MutableMapping
from typing import TypeAlias

import torch
from torch import Tensor

from softfuse import compat
from softfuse.emit.arguments import Binding
from softfuse.errors import Unavailable, Unsupported
from softfuse.ir.axes import Symbols
from softfuse.ir.interpret import allocate, run_program
from softfuse.ir.nodes import Buffer
from softfuse.ir.program import Program
from softfuse.plan.schedule import schedule
from softfuse.plan.sweep import Sweep
from softfuse.plan.target import CPU
from softfuse.runtime.chunks import in_chunks
from softfuse.runtime.cpu import CppBackend
from softfuse.runtime.launch import Backend, Buffers, Launch, Setting
from softfuse.runtime.progress import working_on

_REMEMBERED_CALLS = 64

# Looks at the results, and raises if eager would have.
Check: TypeAlias = Callable[[list[Tensor]], None]


def backend_for(device: torch.device) -> type[Backend] | None:
    """Meta tensors are planned as those of the best device here would be."""
    if device.type == "cuda" or (device.type == "meta" and torch.cuda.is_available()):
        from softfuse.runtime.gpu import TritonBackend

        return TritonBackend
    return CppBackend if device.type in ("cpu", "meta") else None


class Executable:
    def __init__(self, program: Program, setting: Setting, check: Check | None = None) -> None:
        self.program, self.device, self.check, self.name = program, setting.device, check, f"softfuse::{setting.name}"
        backend = backend_for(self.device)
        try:
            self.steps = schedule(program, backend.target if backend else CPU)
        except Unsupported as cause:
            setting.on_fallback(f"cannot plan a region that {cause}, so it runs unfused, in quadratic memory")
            self.steps = [program]
        self.sweeps = {step: SweepRunner(step, setting, backend) for step in self.steps if isinstance(step, Sweep)}
        last_reader = {buffer: at for at, step in enumerate(self.steps) for buffer in step.inputs}
        needed = {*program.inputs, *(output.buffer for output in program.outputs)}
        self.spent = [
            [x for x, last in last_reader.items() if last == at and x not in needed] for at in range(len(self.steps))
        ]

    def __call__(self, buffers: MutableMapping[Buffer, Tensor], symbols: Symbols, keep: bool = False) -> list[Tensor]:
        """Adds the outputs to `buffers`, and with `keep` every temporary too."""
        if self.device.type == "meta":
            return [allocate(output.buffer, symbols, self.device) for output in self.program.outputs]
        symbols = dict(symbols)
        with compat.profiled(self.name):
            for step, spent in zip(self.steps, self.spent, strict=True):
                if isinstance(step, Sweep):
                    self.sweeps[step](buffers, symbols)
                else:
                    run_program(step, buffers, symbols, self.device)
                for buffer in () if keep else spent:
                    del buffers[buffer]
        results = [buffers[output.buffer] for output in self.program.outputs]
        if self.check:
            self.check(results)
        return results


class SweepRunner:
    def __init__(self, sweep: Sweep, setting: Setting, backend: type[Backend] | None) -> None:
        self.sweep, self.device, self.setting = sweep, setting.device, setting
        self.wants_kernel = setting.builds_kernels and not sweep.needs_pytorch  # the front end has warned of that
        self.backend = backend(sweep, self.device) if backend and self.wants_kernel else None
        self.calls: dict[tuple, tuple[int, Launch]] = {}

    def __call__(self, buffers: MutableMapping[Buffer, Tensor], symbols: dict) -> None:
        sweep = self.sweep
        layouts = ((buffers[buffer].stride(), buffers[buffer].data_ptr() % 16) for buffer in sweep.inputs)
        key = (*symbols.values(), *layouts, torch.get_num_threads(), torch.are_deterministic_algorithms_enabled())
        known = self.calls.get(key)
        parts = symbols[sweep.part.size] = known[0] if known else self.backend.parts(symbols) if self.backend else 1
        for buffer in sweep.outputs:
            buffers[buffer] = allocate(buffer, symbols, self.device)
        for output in sweep.shared:
            buffers[output.buffer].zero_()
        if known is None:
            if len(self.calls) >= _REMEMBERED_CALLS:
                self.calls.clear()
            binding = Binding(dict(symbols), {buffer: tensor.stride() for buffer, tensor in buffers.items()})
            known = self.calls[key] = parts, self.prepare(binding, buffers)
        known[1](buffers)

    def prepare(self, binding: Binding, buffers: Buffers) -> Launch:
        if not self.wants_kernel:
            return in_chunks(self.sweep, self.device, binding)
        try:
            if self.backend is None:
                raise Unavailable(f"has no kernels for {self.device.type} tensors")
            with working_on(f"preparing a kernel for {self.setting.name}"):
                return self.backend.prepare(binding, buffers)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a fault of ours must not stop the user's program either
            cause = error if isinstance(error, Unavailable) else f"failed to build a kernel ({error!r:.200})"
            self.setting.on_fallback(f"{cause}. Its regions run in PyTorch on bounded chunks of rows, which is slower")
            return in_chunks(self.sweep, self.device, binding)
