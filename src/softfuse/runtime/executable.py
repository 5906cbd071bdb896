"""Runs a program on a device, step by step. All that does not depend on the data is decided once, and remembered."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable, Collection, Iterator, MutableMapping
from typing import TypeAlias

import torch
from torch import Tensor

from softfuse import compat
from softfuse.errors import AtomicsRefused, Unsupported
from softfuse.ir.axes import Symbols
from softfuse.ir.interpret import Recipe, allocate, run_program
from softfuse.ir.nodes import Buffer
from softfuse.ir.program import Program
from softfuse.ir.transform import walk
from softfuse.plan.batches import RowBatches
from softfuse.plan.schedule import Step, schedule
from softfuse.plan.sweep import BY_PYTORCH, Sweep
from softfuse.plan.target import CPU, Target
from softfuse.runtime.batches import BatchRunner
from softfuse.runtime.cpu import CppBackend
from softfuse.runtime.launch import Backend, Buffers, Call, Setting, spent_after
from softfuse.runtime.progress import log
from softfuse.runtime.sweeps import SweepRunner
from softfuse.runtime.tapes import Taped

# Looks at the results, and raises if eager would have.
Check: TypeAlias = Callable[[list[Tensor]], None]

_REMEMBERED_CALLS = 512  # batches of varying length meet hundreds, and each takes some tens of kilobytes


def backend_for(device: torch.device) -> type[Backend] | None:
    """Meta tensors are planned as those of the best device here would be."""
    if device.type == "cuda" or (device.type == "meta" and torch.cuda.is_available()):
        from softfuse.runtime.hopper import gpu_backend

        return gpu_backend(device)
    return CppBackend if device.type in ("cpu", "meta") else None


def target_for(setting: Setting) -> Target:
    backend = backend_for(setting.device)
    target = backend.target if backend else CPU
    return dataclasses.replace(
        target, keeps_ties=setting.keeps_ties, shares_scores=setting.shares_scores, plain_weights=setting.plain_weights
    )


class SmallStep:
    """Runs a step in PyTorch."""

    def __init__(self, step: Program, spent: Collection[Buffer], setting: Setting) -> None:
        self.inputs, self.outputs = step.inputs, [output.buffer for output in step.outputs]
        nodes, recipe = walk(step.values), Recipe(step.values, donated=spent)
        has_scores = any(x.is_large and x.inexact for x in nodes)
        repeatable = setting.keeps_ties or (has_scores and setting.repeats_products(nodes))
        self.run = functools.partial(run_program, step, device=setting.device, recipe=recipe, repeatable=repeatable)
        self.can_tape = not has_scores and not any(x.op in BY_PYTORCH for x in nodes)

    def prepare(self, buffers: Buffers, symbols: dict) -> Call:
        run: Callable = functools.partial(self.run, symbols=dict(symbols))
        run, outputs = Taped(self.inputs, run) if self.can_tape else run, self.outputs
        return lambda buffers: buffers.update(zip(outputs, run(buffers), strict=True))


class Executable:
    """A call that finds it must run wholly in PyTorch starts again.

    The tensors of `donated` inputs may be overwritten, so with those it is the caller who must start again.
    """

    def __init__(
        self,
        program: Program,
        setting: Setting,
        check: Check | None = None,
        donated: Collection[Buffer] = (),
        atomics: bool = True,
    ) -> None:
        self.program, self.device, self.check, self.name = program, setting.device, check, f"softfuse::{setting.name}"
        backend, self.is_meta = backend_for(self.device), self.device.type == "meta"
        target = target_for(setting)
        if setting.must_repeat or donated or not atomics:
            target = dataclasses.replace(target, shares_products=False)
        # For the calls that are `refused`, and those after `torch.use_deterministic_algorithms(True)`.
        replanned = functools.cache(lambda: Executable(program, setting, check, atomics=False))
        self.without_atomics = replanned if target.shares_products else None
        self.refused: set[tuple] = set()
        self.in_pytorch, self.can_restart = setting.in_pytorch or threading.Event(), not donated
        try:
            self.steps = schedule(program, target)
        except Unsupported as cause:
            setting.on_fallback(f"cannot plan a region that {cause}, so it runs unfused, in quadratic memory")
            self.steps = [program]
            self.in_pytorch.set()
        reads = [step.inputs for step in self.steps]
        needed = {*program.inputs, *(output.buffer for output in program.outputs)}.difference(donated)
        self.spent = spent_after(reads, needed)
        self.sweeps = {step: SweepRunner(step, setting, backend) for step in self.steps if isinstance(step, Sweep)}
        self.runners = [self.runner(step, spent, setting) for step, spent in zip(self.steps, self.spent, strict=True)]
        self.read = [buffer for buffer in program.inputs if any(buffer in x for x in reads)]
        self.outputs = [output.buffer for output in program.outputs]
        self.prepared: dict[tuple, list[tuple[Call, list[Buffer]]]] = {}

    def runner(self, step: Step, spent: list[Buffer], setting: Setting) -> SweepRunner | BatchRunner | SmallStep:
        if isinstance(step, Sweep):
            return self.sweeps[step]
        if isinstance(step, RowBatches):
            # A stage that adds in place could not start again if its atomics were refused.
            return BatchRunner(step, setting, lambda stage: Executable(stage, setting, atomics=False))
        return SmallStep(step, spent, setting)

    def __call__(self, buffers: MutableMapping[Buffer, Tensor], symbols: Symbols) -> list[Tensor]:
        """Adds the outputs to `buffers`."""
        if self.is_meta:
            return [allocate(buffer, symbols, self.device) for buffer in self.outputs]
        in_pytorch, must_repeat = self.in_pytorch.is_set(), torch.are_deterministic_algorithms_enabled()
        # All that a prepared step may depend on. The layouts of the values between steps follow from it.
        key: tuple = (in_pytorch, torch.get_num_threads(), must_repeat)
        key += tuple([x or repr(x) for x in symbols.values()])  # -0.0 equals 0.0
        for buffer in self.read:
            tensor = buffers[buffer] = compat.in_memory(buffers[buffer])
            key += tensor.stride(), tensor.data_ptr() % 16, tensor.dtype, tensor.is_cpu
        if not (calls := self.prepared.get(key)) and self.without_atomics and (must_repeat or key in self.refused):
            return self.without_atomics()(buffers, symbols)
        try:
            # Autocast had its say when the graph was captured.
            with compat.profiled(self.name), compat.no_autocast(), compat.no_modes():
                for call, spent in calls or self.prepare(key, buffers, dict(symbols)):
                    call(buffers)
                    for buffer in spent:
                        del buffers[buffer]
        except AtomicsRefused as cause:
            log.info("%s is planned again without atomics, because a sweep %s.", self.name, cause)
            self.refused = {key, *self.refused} if len(self.refused) < _REMEMBERED_CALLS else {key}
            assert self.without_atomics
            return self.without_atomics()(buffers, symbols)
        if self.in_pytorch.is_set() != in_pytorch and self.can_restart:
            return self(buffers, symbols)
        results = list(map(buffers.__getitem__, self.outputs))
        if self.check:
            self.check(results)
        return results

    def prepare(self, key: tuple, buffers: Buffers, symbols: dict) -> Iterator[tuple[Call, list[Buffer]]]:
        """Each step must be run before the next is asked for, which is prepared for its results."""
        for buffer in self.read:
            if ((tensor := buffers[buffer]).dtype, tensor.device.type) != (buffer.dtype, self.device.type):
                raise RuntimeError(
                    f"A fused kernel expects `{buffer.name}` as {buffer.dtype} on {self.device.type}, but got"
                    f" {tensor.dtype} on {tensor.device.type}. A saved-tensor hook must give back what it was given."
                )
        calls = []
        for runner, spent in zip(self.runners, self.spent, strict=True):
            calls.append((runner.prepare(buffers, symbols), spent))
            yield calls[-1]
        if len(self.prepared) >= _REMEMBERED_CALLS:
            self.prepared.clear()
        self.prepared[key] = calls
