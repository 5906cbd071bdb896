"""A region under `torch.func` and forward-mode autograd. Each rule calls another region."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import sympy
import torch
from torch import Tensor

from softfuse import compat
from softfuse.algebra.batching import batched
from softfuse.algebra.derivatives import differentiate
from softfuse.ir.axes import Axis, Symbols
from softfuse.ir.interpret import allocate
from softfuse.ir.nodes import Buffer
from softfuse.ir.program import Program

if TYPE_CHECKING:
    from softfuse.runtime.region import Region


class Transformed(torch.autograd.Function):
    """It saves nothing but its inputs, since a transform would have to follow whatever else it kept."""

    @staticmethod
    def forward(region: Region, symbols: Symbols, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(region.variant((False,) * len(tensors)).run([x.detach() for x in tensors], symbols))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
        ctx.region, ctx.symbols, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x in output if not x.is_floating_point()))

    @staticmethod
    @compat.hidden_from_dynamo
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        variant = ctx.region.variant(tuple(ctx.needs_input_grad[2:]))
        return None, None, *variant.gradients(ctx.saved_tensors, given, ctx.symbols)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor | None, ...]:
        region, given = ctx.region, tangents[2:]
        moving = tuple(x is not None for x in given)
        if ("jvp", moving) not in region.derived:
            region.derived["jvp", moving] = _Tangents(region, moving)
        return region.derived["jvp", moving](ctx.saved_tensors, given, ctx.symbols)

    @staticmethod
    def vmap(info: Any, dims: tuple, region: Region, symbols: Symbols, *tensors: Tensor) -> tuple:
        mapped = tuple(dim is not None for dim in dims[2:])
        if ("vmap", mapped) not in region.derived:
            axis = Axis(sympy.Dummy("batch", integer=True), info.batch_size)
            program, new = batched(region.program, [x for x, y in zip(region.inputs, mapped, strict=True) if y], axis)
            region.derived["vmap", mapped] = type(region)(program, region.setting, region.check), new, axis
        twin, new, axis = region.derived["vmap", mapped]
        moved = (x if dim is None else x.movedim(dim, 0) for x, dim in zip(tensors, dims[2:], strict=True))
        buffers = {new.get(buffer, buffer): x for buffer, x in zip(region.inputs, moved, strict=True)}
        results = tuple(twin([buffers[buffer] for buffer in twin.inputs], {**symbols, axis.size: info.batch_size}))
        return results, (0,) * len(results)


class _Tangents:
    """The backward pass is linear in its cotangents, and its own gradient with respect to them is the forward mode."""

    def __init__(self, region: Region, moving: tuple[bool, ...]) -> None:
        self.source, variant = region, region.variant(moving)
        self.cotangents = variant.cotangents
        of, _, backward = variant.derived.backward(tuple(variant.cotangents))
        self.given = {buffer: Buffer(f"t_{buffer.name}", buffer.shape, buffer.dtype) for buffer in variant.wanted}
        seeds = [(output, self.given[buffer]) for buffer, output in zip(of, backward.outputs, strict=True)]
        terms = differentiate(seeds, set(variant.cotangents.values()))
        self.of = [term.of for term in terms]
        self.region = type(region)(Program(tuple(x.output for x in terms)), region.setting.of_pass("tangents"))

    def __call__(self, tensors: Sequence[Tensor], tangents: Sequence[Tensor], symbols: Symbols) -> tuple:
        inputs, device = self.source.inputs, self.source.device
        buffers = dict(zip(inputs, tensors, strict=True))
        buffers |= {self.given[buffer]: x for buffer, x in zip(inputs, tangents, strict=True) if x is not None}
        for buffer in set(self.cotangents.values()).intersection(self.region.inputs):
            # A derivative that is linear piece by piece has its slope wherever it is not at a kink.
            like = allocate(buffer, symbols, device)
            buffers[buffer] = torch.arange(like.numel(), device=device).sin().add(2).to(like.dtype).view(like.shape)
        terms = self.region([buffers[buffer] for buffer in self.region.inputs], symbols) if self.of else ()
        results: list[Tensor | None] = []
        for at, output in enumerate(self.source.program.outputs):
            own = [term for buffer, term in zip(self.of, terms, strict=True) if buffer is self.cotangents.get(at)]
            if not own and output.buffer.dtype.is_floating_point:
                own = [allocate(output.buffer, symbols, device).zero_()]
            results.append(functools.reduce(torch.add, own) if own else None)
        return tuple(results)
