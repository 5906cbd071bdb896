"""A region on DTensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from softfuse import compat
from softfuse.algebra.derivatives import differentiable
from softfuse.compiler import Derived, reached_from
from softfuse.distributed.mesh import Mesh, layout_of, placements
from softfuse.distributed.passes import Pass
from softfuse.distributed.sharding import CannotSplit, Layout, Sharding
from softfuse.ir.axes import Symbols
from softfuse.ir.nodes import Buffer
from softfuse.ir.program import cotangent_for
from softfuse.runtime.executable import target_for
from softfuse.runtime.region import Region


class _Backward(NamedTuple):
    """`run` gives a term of a gradient for each input in `of`. The gradients of those in `zero` have no terms."""

    of: tuple[Buffer, ...]
    run: Pass
    zero: set[Buffer]


class ShardedRegion:
    """For one set of placements and sizes. What cannot stay sharded is gathered, and `gathered` says why."""

    def __init__(self, region: Region, tensors: Sequence[DTensor], learns: Sequence[bool], symbols: Symbols) -> None:
        self.region, self.mesh, outputs = region, Mesh(tensors[0].device_mesh), region.program.outputs
        self.wanted = [buffer for buffer, x in zip(region.inputs, learns, strict=True) if x]
        active = differentiable(region.program.values, self.wanted)
        self.cotangents = {at: cotangent_for(x.buffer) for at, x in enumerate(outputs) if x.value in active}
        self.derived = Derived(
            region.normal, self.cotangents, self.wanted, target_for(region.setting), looks_ahead=False
        )
        self.gradients = self.derived.backward(tuple(self.cotangents)).program
        self.gathered: list[str] = []
        layouts = dict(zip(region.inputs, map(layout_of, tensors), strict=True))
        while (sharding := self.attempt(layouts, symbols)) is None:
            pass
        self.sharding = sharding
        self.forward = Pass(self.derived.forward, sharding, self.mesh, region.setting.of_pass("forward"))
        self.backwards: dict[tuple[int, ...], _Backward] = {}

    def attempt(self, layouts: dict[Buffer, Layout], symbols: Symbols) -> Sharding | None:
        sharding = Sharding(layouts, self.mesh.shape, symbols)
        try:
            for buffer, layout in layouts.items():
                for mesh_dim in (at for at, dim in enumerate(layout) if dim is not None and dim in layout[:at]):
                    raise CannotSplit("has a dimension that is sharded twice", mesh_dim, [buffer])
            sharding.admit(self.derived.forward)
            for at, buffer in self.cotangents.items():
                sharding.like(buffer, self.region.program.outputs[at].buffer)
            sharding.admit(self.gradients)
            sharding.admit(self.derived.forward)  # with every axis that the backward pass has found
        except CannotSplit as cause:
            sharded = [x for x, layout in layouts.items() if layout[cause.mesh_dim] is not None]
            chosen = [x for x in sharded if x in cause.inputs] or sharded
            for buffer in chosen:
                layouts[buffer] = tuple(None if at == cause.mesh_dim else x for at, x in enumerate(layouts[buffer]))
            self.gathered.append(f"{cause}, so every rank gathers all of {', '.join(f'`{x.name}`' for x in chosen)}")
            return None
        return sharding

    def backward(self, used: tuple[int, ...]) -> _Backward:
        if used not in self.backwards:
            of, program, _ = self.derived.backward(used)
            self.sharding.admit(program)
            run = Pass(program, self.sharding, self.mesh, self.region.setting.of_pass("backward"))
            reached = reached_from([self.region.program.values[at] for at in used], self.wanted)
            self.backwards[used] = _Backward(of, run, reached.difference(of))
        return self.backwards[used]

    def must_repeat(self, was_in_pytorch: bool, *passes: Pass) -> bool:
        """Whether these passes mixed scores from kernels with PyTorch's. If so, PyTorch runs them from now on.

        Ranks that communicate decide together: a block may run on another rank in the next pass. That makes the host
        wait for the device, so they only do it for ties.
        """
        if (communicates := any(x.communicates for x in passes)) and not self.region.setting.keeps_ties:
            return False
        ways = was_in_pytorch, self.region.in_pytorch.is_set()
        ranks_differ = communicates and not self.mesh.agrees(ways, self.region.device)
        if is_mixed := ranks_differ or ways[0] != ways[1]:
            self.region.in_pytorch.set()
        return is_mixed

    def __call__(self, tensors: Sequence[DTensor]) -> list[DTensor]:
        if self.forward.communicates or self.gathered:
            claim = [(tuple(x.shape), x.dtype, x.placements, x.requires_grad) for x in tensors]
            self.mesh.require_agreement(claim, self.region.device)
        shards = []
        for buffer, x in zip(self.region.inputs, tensors, strict=True):
            wanted = tuple(placements(self.sharding.layouts[buffer]))
            shards.append((x if x.placements == wanted else x.redistribute(placements=wanted)).to_local())
            self.mesh.require_shard(shards[-1], x.shape, self.sharding.layouts[buffer])
        results = zip(_OnShards.apply(self, *shards), self.region.program.outputs, strict=True)
        return [self.mesh.joined(x, output.buffer, self.sharding) for x, output in results]


class _OnShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sharded: ShardedRegion, *shards: Tensor) -> tuple[Tensor, ...]:
        buffers = dict(zip(sharded.region.inputs, shards, strict=True))
        ctx.in_pytorch = sharded.region.in_pytorch.is_set()
        results = sharded.forward(buffers)
        if sharded.must_repeat(ctx.in_pytorch, sharded.forward):
            ctx.in_pytorch, results = True, sharded.forward(buffers)
        outputs = results[: len(sharded.region.program.outputs)]
        if sharded.region.check:
            sharded.region.check(outputs)
        ctx.save_for_backward(*shards, *(buffers[buffer] for buffer in sharded.derived.saved))
        ctx.sharded = sharded
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for at, x in enumerate(outputs) if at not in sharded.cotangents))
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    @compat.hidden_from_dynamo
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        sharded: ShardedRegion = ctx.sharded
        inputs, sharding = sharded.region.inputs, sharded.sharding
        buffers = dict(zip((*inputs, *sharded.derived.saved), ctx.saved_tensors, strict=True))
        used = tuple(at for at in sharded.cotangents if given[at] is not None)
        buffers |= {sharded.cotangents[at]: given[at] for at in used}
        of, backward, zero = sharded.backward(used)
        terms = backward(dict(buffers))
        if sharded.must_repeat(ctx.in_pytorch, sharded.forward, backward):
            sharded.forward(buffers)  # which replaces what was saved
            terms = backward(buffers)
        totals = {buffer: torch.zeros_like(buffers[buffer]) for buffer in zero}
        for buffer, output, term in zip(of, backward.program.outputs, terms, strict=True):
            if (wanted := sharding.layouts[buffer]) != sharding.layouts[output.buffer]:
                joined = sharded.mesh.joined(term, output.buffer, sharding)
                term = joined.redistribute(placements=placements(wanted)).to_local()
            totals[buffer] = totals[buffer] + term if buffer in totals else term
        return None, *map(totals.get, inputs)
