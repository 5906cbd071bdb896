"""A region as a function of tensors, which autograd can differentiate any number of times."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softfuse import compat
from softfuse.algebra.copies import compared_copies
from softfuse.algebra.derivatives import differentiable
from softfuse.algebra.lagging import has_plain_weights
from softfuse.algebra.normal import normalise
from softfuse.compiler import Derived, reached_from
from softfuse.ir.axes import Symbols
from softfuse.ir.program import Program, cotangent_for
from softfuse.ir.ties import ties
from softfuse.ir.transform import walk
from softfuse.plan.feeding import splits_a_function
from softfuse.runtime.executable import Check, Executable, target_for
from softfuse.runtime.launch import Setting
from softfuse.runtime.operator import Traceable
from softfuse.runtime.transforms import Transformed

_requires_grad, _version = operator.attrgetter("requires_grad"), operator.attrgetter("_version")


class Region:
    """Takes a tensor for each of the program's inputs, and returns one for each of its outputs."""

    def __init__(self, program: Program, setting: Setting, check: Check | None = None) -> None:
        self.program, self.inputs, self.device = program, program.inputs, setting.device
        self.check, self.in_pytorch = check, threading.Event()
        self.normal = normalise(program, target_for(setting).multiplies_halves)
        values = self.normal.values
        keeps_ties = setting.shares_scores or bool(ties(values) or compared_copies(walk(values)))
        plain_weights = not keeps_ties and has_plain_weights(values)
        self.setting = setting._replace(keeps_ties=keeps_ties, plain_weights=plain_weights, in_pytorch=self.in_pytorch)
        if splits_a_function(self.normal):
            self.in_pytorch.set()
        reached = reached_from(program.values, self.inputs)
        self._unreached = {at for at, x in enumerate(self.inputs) if x.dtype.is_floating_point and x not in reached}
        self._variants: dict[tuple[bool, ...], Variant] = {}
        self.derived: dict[tuple, Any] = {}  # what the rules of `Transformed` have made of it

    def variant(self, learns: tuple[bool, ...]) -> Variant:
        if learns not in self._variants:
            self._variants[learns] = Variant(self, learns)
        return self._variants[learns]

    def without_idle_edges(self, tensors: Sequence[Tensor]) -> list[Any]:
        """Detaches the inputs that no gradient reaches. Autograd would run, and free, the graph behind each."""
        return [x.detach() if at in self._unreached else x for at, x in enumerate(tensors)]

    def __call__(self, tensors: Sequence[Tensor], symbols: Symbols) -> Sequence[Tensor]:
        if self._unreached and torch.is_grad_enabled():
            tensors = self.without_idle_edges(tensors)
        if compat.is_transformed():
            return Transformed.apply(self, symbols, *tensors)
        learns = tuple(map(_requires_grad, tensors)) if torch.is_grad_enabled() else (False,) * len(tensors)
        variant = self._variants.get(learns) or self.variant(learns)
        if variant.cotangents:
            return compat.apply(_Differentiable, (variant, symbols), tensors)
        return variant.run(tensors, symbols)


class Variant:
    """A region's passes, for one choice of the inputs that need gradients."""

    def __init__(self, region: Region, learns: tuple[bool, ...]) -> None:
        self.region = region
        self.wanted = [buffer for buffer, wanted in zip(region.inputs, learns, strict=True) if wanted]
        active = differentiable(region.program.values, self.wanted)
        self.cotangents = {
            at: cotangent_for(output.buffer)
            for at, output in enumerate(region.program.outputs)
            if output.value in active
        }
        self.derived = Derived(region.normal, self.cotangents, self.wanted, target_for(region.setting))
        setting = region.setting.of_pass("forward", final=not self.derived.saved or self.derived.saves_gradients)
        self.forward = Executable(self.derived.forward, setting, region.check)
        self._forward = Traceable(self.forward)
        self._backward: dict[tuple[int, ...], BackwardPass] = {}
        # Positions among the forward pass's results, of which the first are the region's.
        self.count, self.empty = len(region.program.outputs), compat.allocator(region.device)
        self.saved_at = [self.forward.outputs.index(buffer) for buffer in self.derived.saved]
        self.exposed = [at for at in self.saved_at if at < self.count]
        self.constant = [at for at in range(self.count) if at not in self.cotangents]

    def backward(self, used: tuple[int, ...] | None = None) -> BackwardPass:
        """For cotangents of the outputs at these positions, by default all."""
        used = tuple(self.cotangents) if used is None else used
        if used not in self._backward:
            self._backward[used] = BackwardPass(self, used)
        return self._backward[used]

    def run(self, tensors: Sequence[Tensor], symbols: Symbols) -> list[Tensor]:
        return self._forward(dict(zip(self.region.inputs, tensors, strict=True)), symbols)

    def saved(self, results: Sequence[Tensor]) -> list[Tensor]:
        return list(map(results.__getitem__, self.saved_at))

    def gradients(
        self,
        tensors: Sequence[Tensor],
        given: Sequence[Tensor],
        symbols: Symbols,
        saved: Sequence[Tensor] | None = None,
        was_in_pytorch: bool = False,
    ) -> list[Tensor | None]:
        """Without what the forward pass `saved`, they come from a region, and so can be differentiated in turn."""
        buffers = dict(zip(self.region.inputs, tensors, strict=True))
        used = tuple([at for at in self.cotangents if given[at] is not None])
        for at in used:
            buffers[self.cotangents[at]] = given[at]
        backward = self.backward(used)
        if not backward.of:
            terms: Sequence[Tensor] = ()
        elif saved is None:
            terms = backward.region([buffers[buffer] for buffer in backward.region.inputs], symbols)
        else:
            buffers.update(zip(self.derived.saved, saved, strict=True))
            is_last = self.derived.saves_gradients and not compat.is_tracing() and not compat.keeps_graph()
            terms = (backward.in_place if is_last else backward.traceable)(buffers, symbols)
            if self.region.in_pytorch.is_set() and not was_in_pytorch:  # so what was saved came from kernels
                buffers.update(zip(self.derived.saved, self.saved(self.run(tensors, symbols)), strict=True))
                terms = backward.traceable(buffers, symbols)
        totals = {buffer: torch.zeros_like(buffers[buffer]) for buffer in backward.zero}
        for buffer, term in zip(backward.of, terms, strict=True):
            totals[buffer] = totals[buffer] + term if buffer in totals else term
        return list(map(totals.get, self.region.inputs))


class BackwardPass:
    def __init__(self, variant: Variant, used: tuple[int, ...]) -> None:
        self.of, self.program, self._unsaved = variant.derived.backward(used)
        self._setting = variant.region.setting.of_pass("backward", final=True)
        self._saved = variant.derived.saved
        values = [variant.region.program.values[at] for at in used]
        # Behind a step function a gradient is zero, not missing.
        self.zero = reached_from(values, variant.wanted).difference(self.of)

    @functools.cached_property
    def executable(self) -> Executable:
        return Executable(self.program, self._setting)

    @functools.cached_property
    def in_place(self) -> Executable:
        """Overwrites what the forward pass saved."""
        return Executable(self.program, self._setting, donated=self._saved)

    @functools.cached_property
    def traceable(self) -> Traceable:
        return Traceable(self.executable)

    @functools.cached_property
    def region(self) -> Region:
        """The pass as a region like any other, for gradients of gradients."""
        return Region(self._unsaved, self._setting)


def _savable(x: Tensor) -> Tensor:
    """A copy of positions or a mask that were made for inference, which eager need not save. It stays expanded."""
    distinct = [size if step else 1 for size, step in zip(x.shape, x.stride(), strict=True)]
    return x.as_strided(distinct, x.stride()).clone().expand(x.shape)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, variant: Variant, symbols: Symbols, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.in_pytorch = variant.region.in_pytorch.is_set()  # read first: another thread may set it after the run
        results = variant.run(tensors, symbols)
        outputs, ctx.witnesses = tuple(results[: variant.count]), []
        # Eager lets the caller edit a result in place. `.data` permits that too, and a witness notices it: that
        # shares the result's version counter, without keeping its memory alive.
        for at in () if compat.is_tracing() else variant.exposed:
            witness, results[at] = results[at].detach(), results[at].data
            witness.data = variant.empty((0,), (1,), witness.dtype)
            ctx.witnesses.append(witness)
        ctx.versions = list(map(_version, ctx.witnesses))
        ctx.save_for_backward(*[_savable(x) if x.is_inference() else x for x in tensors], *variant.saved(results))
        ctx.variant, ctx.symbols = variant, symbols
        ctx.set_materialize_grads(False)
        if variant.constant:
            ctx.mark_non_differentiable(*(outputs[at] for at in variant.constant))
        return outputs

    @staticmethod
    @compat.hidden_from_dynamo
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        variant: Variant = ctx.variant
        stored, count = ctx.saved_tensors, len(variant.region.inputs)
        tensors, saved = stored[:count], stored[count:]
        if torch.is_grad_enabled() or compat.is_transformed():
            saved = None
        elif ctx.versions != list(map(_version, ctx.witnesses)):
            saved = variant.saved(variant.run(tensors, ctx.symbols))
        return None, None, *variant.gradients(tensors, given, ctx.symbols, saved, ctx.in_pytorch)
