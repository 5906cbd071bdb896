"""Runs a program on a device, step by step."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Collection, MutableMapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from softfuse import compat
from softfuse.errors import Unsupported
from softfuse.ir.axes import Symbols
from softfuse.ir.interpret import Recipe, allocate, run_program
from softfuse.ir.nodes import Buffer
from softfuse.ir.program import Program
from softfuse.ir.transform import walk
from softfuse.plan.schedule import Step, schedule
from softfuse.plan.sweep import BY_PYTORCH, Sweep
from softfuse.plan.target import CPU, Target
from softfuse.plan.wide import RowBatches
from softfuse.runtime.batches import BatchRunner
from softfuse.runtime.cpu import CppBackend
from softfuse.runtime.launch import Backend, Setting
from softfuse.runtime.sweeps import SweepRunner
from softfuse.runtime.tapes import Taped

# Looks at the results, and raises if eager would have.
Check: TypeAlias = Callable[[list[Tensor]], None]


def backend_for(device: torch.device) -> type[Backend] | None:
    """Meta tensors are planned as those of the best device here would be."""
    if device.type == "cuda" or (device.type == "meta" and torch.cuda.is_available()):
        from softfuse.runtime.gpu import TritonBackend

        return TritonBackend
    return CppBackend if device.type in ("cpu", "meta") else None


def target_for(device: torch.device) -> Target:
    backend = backend_for(device)
    return backend.target if backend else CPU


class Executable:
    """The tensors of `donated` inputs may be overwritten."""

    def __init__(
        self, program: Program, setting: Setting, check: Check | None = None, donated: Collection[Buffer] = ()
    ) -> None:
        self.program, self.device, self.check, self.name = program, setting.device, check, f"softfuse::{setting.name}"
        backend, self.is_meta = backend_for(self.device), self.device.type == "meta"
        try:
            self.steps = schedule(program, target_for(self.device))
        except Unsupported as cause:
            setting.on_fallback(f"cannot plan a region that {cause}, so it runs unfused, in quadratic memory")
            self.steps = [program]
        self.in_pytorch = setting.in_pytorch or threading.Event()
        last_reader = {buffer: at for at, step in enumerate(self.steps) for buffer in step.inputs}
        needed = {*program.inputs, *(output.buffer for output in program.outputs)}.difference(donated)
        self.spent = [
            [x for x, last in last_reader.items() if last == at and x not in needed] for at in range(len(self.steps))
        ]
        self.sweeps = {step: SweepRunner(step, setting, backend) for step in self.steps if isinstance(step, Sweep)}
        self.runners = [self.runner(step, spent, setting) for step, spent in zip(self.steps, self.spent, strict=True)]
        self.schedule = list(zip(self.runners, self.spent, strict=True))

    def runner(self, step: Step, spent: list[Buffer], setting: Setting) -> Callable[[Any, dict], object]:
        if isinstance(step, Sweep):
            return self.sweeps[step]
        if isinstance(step, RowBatches):
            return BatchRunner(step, self.device, lambda inner: Executable(inner, setting))
        run = functools.partial(run_program, step, device=self.device, recipe=Recipe(step.values, donated=spent))
        if any(node.op in BY_PYTORCH or (node.is_large and node.inexact) for node in walk(step.values)):
            return run
        taped, outputs = Taped(step.inputs, run), [output.buffer for output in step.outputs]
        return lambda buffers, symbols: buffers.update(zip(outputs, taped(buffers, symbols), strict=True))

    def __call__(self, buffers: MutableMapping[Buffer, Tensor], symbols: Symbols) -> list[Tensor]:
        """Adds the outputs to `buffers`."""
        if self.is_meta:
            return [allocate(output.buffer, symbols, self.device) for output in self.program.outputs]
        symbols, was_in_pytorch = dict(symbols), self.in_pytorch.is_set()
        with compat.profiled(self.name), compat.no_autocast():  # it had its say when the graph was captured
            for run, spent in self.schedule:
                run(buffers, symbols)
                for buffer in spent:
                    del buffers[buffer]
        if self.in_pytorch.is_set() != was_in_pytorch:
            return self(buffers, symbols)
        results = [buffers[output.buffer] for output in self.program.outputs]
        if self.check:
            self.check(results)
        return results
