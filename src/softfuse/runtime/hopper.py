"""Runs a sweep as a Gluon pipeline, or else as portable Triton."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from softfuse.emit.arguments import Binding, view_of
from softfuse.emit.gluon.layouts import swizzle
from softfuse.emit.gluon.printer import print_kernel
from softfuse.emit.gluon.tasks import CLAIMED
from softfuse.emit.triton.signature import Described, Descriptor, Printed
from softfuse.errors import AtomicsRefused, Unavailable
from softfuse.ir.axes import Symbols
from softfuse.ir.nodes import Node
from softfuse.plan.biases import Biases, by_tma, is_bias
from softfuse.plan.hopper import ROWS, SHARED_BYTES, Pipeline, Unfit, has_pipeline, pipelines
from softfuse.plan.sweep import Sweep
from softfuse.plan.target import HOPPER
from softfuse.runtime.descriptors import aligned_copy, describer, descriptor_axes, matrix_axes, needed_axes
from softfuse.runtime.gpu import PORTABLE, Built, TritonBackend, card_of
from softfuse.runtime.hardware import why_not_gluon
from softfuse.runtime.launch import Buffers, Launch, Listing, Shape, shape_of, splits_to_fill
from softfuse.runtime.progress import log
from softfuse.runtime.spills import MOST_BYTES, first_with_few_spills, spills_and_waits, spills_of
from softfuse.runtime.summaries import with_summaries
from softfuse.tile.pipelines import tile_pipeline
from softfuse.tile.roles import Roles
from softfuse.tile.statements import Kernel

_LONGEST = 2**30  # tickets and the coordinates of a copy have 32 bits
_ENTRY_REGISTERS = 168  # a third of the 504 that the three warpgroups then share out anew
_RACED = 4
_FEW_WAVES = 2  # of blocks. Clearing a counter takes about as long as starting one.


def gpu_backend(device: torch.device) -> type[TritonBackend]:
    return TritonBackend if torch.version.hip or why_not_gluon(card_of(device).capability) else HopperBackend


def _by_kind(choices: list[Pipeline]) -> list[list[Pipeline]]:
    """Those of one tile and skeleton differ only in how they spend their registers."""
    return [list(alike) for _, alike in itertools.groupby(choices, lambda pipeline: pipeline.reason)]


def _compiled(built: Built, buffers: Buffers) -> Any:
    try:
        return built.compile(buffers)
    except (Unavailable, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise Unfit(f"made Gluon raise {error!r:.300}") from error


class HopperBackend(TritonBackend):
    target = HOPPER

    def __init__(self, sweep: Sweep, device: torch.device) -> None:
        super().__init__(sweep, device)
        # Portable Triton would add such a product element by element, which costs more than another sweep.
        self.adds_fragments = any(output.places for output in sweep.shared)
        self.kernels: dict[tuple, tuple[Kernel, Roles]] = {}
        self.pipelines: dict[tuple[Shape, Biases], Pipeline | Unfit] = {}
        # For `tune`: each kind of pipeline with its source, and the one of a kind that fits.
        self.raced: dict[tuple[Shape, Biases], list[tuple[str, list[Pipeline]]]] = {}
        self.fitted: dict[tuple[Shape, Biases, str], Pipeline] = {}

    @functools.cached_property
    def has_pipeline(self) -> bool:
        return has_pipeline(self.sweep)

    def splits(self, symbols: Symbols) -> int:
        if not self.has_pipeline:
            return super().splits(symbols)
        return splits_to_fill(self.sweep, symbols, ROWS, self.card.processors)  # each block takes a whole one

    def tiled(self, shape: Shape, pipeline: Pipeline) -> tuple[Kernel, Roles]:
        """A kernel of its own for each pipeline, so that it can stand for the pipeline in `printed`."""
        if (key := (shape, pipeline.reason, pipeline.stages, pipeline.registers, pipeline.biases)) not in self.kernels:
            if shape.limit > _LONGEST:
                raise Unfit("has positions beyond 32 bits")
            self.kernels[key] = tile_pipeline(self.sweep, pipeline, shape.sizes(self.sweep), shape.limit)
        return self.kernels[key]

    def module(self, shape: Shape, pipeline: Pipeline, matrices: Described = ()) -> Printed:
        """By default, for matrices that are not expanded."""
        kernel, roles = self.tiled(shape, pipeline)
        matrices = matrices or tuple((let, descriptor_axes(kernel, let)) for let in roles.matrices)
        if (kernel, matrices) not in self.printed:
            self.printed[kernel, matrices] = print_kernel(kernel, roles, pipeline, matrices)
        return self.printed[kernel, matrices]

    def with_room(self, shape: Shape, pipeline: Pipeline) -> Pipeline:
        """The plan cannot count the terms that pass between the roles, which may cost a stage."""
        while pipeline.stages > 2 and self.module(shape, pipeline).shared_bytes > SHARED_BYTES:
            pipeline = pipeline._replace(stages=pipeline.stages - 1)
        return pipeline

    def listing(self, symbols: Symbols) -> Listing:
        shape = shape_of(self.sweep, symbols)
        otherwise = "another plan, without atomics" if self.adds_fragments else "portable Triton"
        try:
            pipeline = self.pipelines.get((shape, by_tma(self.sweep.nodes)))
            pipeline = pipeline or self.with_room(shape, pipelines(self.sweep, shape.sizes(self.sweep))[0])
            if isinstance(pipeline, Unfit):
                raise pipeline
            source = self.module(shape, pipeline).source
        except Unfit as cause:
            portable, chosen = super().listing(symbols), otherwise if self.adds_fragments else PORTABLE
            return portable._replace(backend=f"{chosen}, and not Gluon because the sweep {cause}")
        caveat = f"A smaller tile is taken if this spills, and if none fits or TMA cannot load a matrix, {otherwise}"
        return Listing(f"Gluon for Hopper, {pipeline.reason}, in {pipeline.stages} stages. {caveat}", source)

    def prepare(self, binding: Binding, buffers: Buffers, is_persistent: bool = True) -> Launch:
        shape = shape_of(self.sweep, binding.symbols)
        try:
            with self.on_device():
                pipeline = self.pipeline(shape, binding, buffers)._replace(is_persistent=is_persistent)
                return self.pipeline_launch(shape, pipeline, binding, buffers)
        except Unfit as cause:
            if self.adds_fragments:
                raise AtomicsRefused(*cause.args) from None
            log.info("A sweep takes portable Triton because it %s.", cause)
            return self.portable(binding, buffers)

    def portable(self, binding: Binding, buffers: Buffers) -> Launch:
        return super().prepare(binding, buffers)

    def rivals(self, binding: Binding, buffers: Buffers) -> Iterator[tuple[str, Callable[[], Launch]]]:
        shape = shape_of(self.sweep, binding.symbols)
        yield "untuned", functools.partial(self.prepare, binding, buffers)
        if self.has_pipeline:
            yield "a block for each task", functools.partial(self.prepare, binding, buffers, is_persistent=False)
        if (key := (shape, self.biases(binding, buffers))) not in self.raced:
            raced = []
            with contextlib.suppress(Unfit):
                for alike in _by_kind(pipelines(self.sweep, shape.sizes(self.sweep), key[1]))[:_RACED]:
                    raced.append((self.module(shape, alike[0]).source, alike))
            self.raced[key] = raced
        for source, alike in self.raced[key]:
            yield source, functools.partial(self.rival, shape, alike, binding, buffers)
        if not self.adds_fragments:
            yield from super().rivals(binding, buffers)

    def rival(self, shape: Shape, alike: list[Pipeline], binding: Binding, buffers: Buffers) -> Launch:
        with self.on_device():
            if (key := (shape, alike[0].biases, alike[0].reason)) not in self.fitted:
                self.fitted[key] = self.first_that_fits(shape, alike, binding, buffers)
            return self.pipeline_launch(shape, self.fitted[key], binding, buffers)

    def biases(self, binding: Binding, buffers: Buffers) -> Biases:
        """Those that TMA can load. The others are not copied as a matrix is, which would take quadratic memory."""
        return by_tma(self.given_biases, lambda bias, axes: needed_axes(view_of(bias), axes, binding, buffers))

    @functools.cached_property
    def given_biases(self) -> list[Node]:
        return list(filter(is_bias, self.sweep.nodes))

    def pipeline(self, shape: Shape, binding: Binding, buffers: Buffers) -> Pipeline:
        key = shape, self.biases(binding, buffers)
        if key not in self.pipelines:
            choices = pipelines(self.sweep, shape.sizes(self.sweep), key[1])
            self.build_pipeline(shape, choices[0], binding, buffers)  # which refuses this call's layouts, not all
            try:
                self.pipelines[key] = self.first_that_fits(shape, choices, binding, buffers)
            except Unfit as cause:
                self.pipelines[key] = Unfit(*cause.args)
        if isinstance(found := self.pipelines[key], Unfit):
            raise Unfit(*found.args)
        return found

    def first_that_fits(self, shape: Shape, choices: list[Pipeline], binding: Binding, buffers: Buffers) -> Pipeline:
        def fitting(alike: list[Pipeline]) -> Iterator[tuple[Pipeline, Any]]:
            needed = [0, 0]  # by either role: a producer that is short of registers has made the consumers spill too
            stages, is_loop_free = self.with_room(shape, alike[0]).stages, False
            for pipeline in (x for x in alike if any(map(operator.ge, x.registers, needed))):
                # Spills around the loop are mostly the producer's, and not worth a frugal build.
                if is_loop_free and (pipeline.is_frugal or pipeline.registers[1] < alike[0].registers[1]):
                    return
                while not self.card.holds(compiled := compile_with(pipeline, stages)):
                    if (stages := stages - 1) < 2:
                        return
                yield pipeline._replace(stages=stages), compiled
                is_loop_free |= spills_and_waits(compiled).spare_the_loop
                if lacking := spills_of(compiled).lacking:
                    needed = [max(x, y + lacking) for x, y in zip(needed, pipeline.registers, strict=True)]

        def compile_with(pipeline: Pipeline, stages: int) -> Any:
            return self.compile(shape, pipeline._replace(stages=stages), binding, buffers)

        found = first_with_few_spills(map(fitting, _by_kind(choices)))
        if found is None or found[0].bytes > MOST_BYTES:
            raise Unfit("needs more registers or shared memory than a multiprocessor has")
        return found[1]

    def compile(self, shape: Shape, pipeline: Pipeline, binding: Binding, buffers: Buffers) -> Any:
        return _compiled(self.build_pipeline(shape, pipeline, binding, buffers), buffers)

    def build_pipeline(self, shape: Shape, pipeline: Pipeline, binding: Binding, buffers: Buffers) -> Built:
        kernel, roles = self.tiled(shape, pipeline)
        as_given = [(let, matrix_axes(kernel, let, binding, buffers)) for let in roles.matrices]
        # Such as the expanded gradient of a sum, or rows of 100. A copy costs less than a kernel without a pipeline.
        awkward = (let for let, axes in as_given if not axes)
        copies = {view_of(let.value): copy for let in awkward if (copy := aligned_copy(kernel, let, binding))}
        views = {old: copy.view for old, copy in copies.items()}

        def with_copies(buffers: Buffers) -> Buffers:
            return {**buffers, **{x.view.buffer: x.make(buffers[x.source]) for x in copies.values()}}

        buffers = with_copies(buffers)
        strides = {x.buffer: buffers[x.buffer].stride() for x in views.values()}
        binding = with_summaries(kernel, binding._replace(strides={**binding.strides, **strides}))
        matrices = tuple(
            (let, axes or matrix_axes(kernel, let, binding, buffers, views.get(view_of(let.value))))
            for let, axes in as_given
        )
        if not all(axes for _, axes in matrices):
            raise Unfit("has a matrix with over five axes, or one that TMA cannot load and that is not worth a copy")
        printed = self.module(shape, pipeline, matrices)
        blocks = {**kernel.blocks, roles.rows: kernel.blocks[roles.rows] // pipeline.groups}
        descriptors = [
            (x.view.buffer, self.gluon_descriptor(x, [blocks.get(axis, 1) for axis in x.axes], binding))
            for x in (x._replace(view=views.get(x.view, x.view)) for x in printed.descriptors)
        ]
        options: dict[str, Any] = {"num_warps": pipeline.warps, "maxnreg": _ENTRY_REGISTERS}
        options |= {"ptx_options": "--register-usage-level=2"} if pipeline.is_frugal else {}
        built = self.bind(kernel, printed, descriptors, options, binding)
        return self.with_counter(built._replace(laid_out=with_copies) if copies else built, pipeline)

    def blocks_for(self, tasks: int) -> int:
        return self.card.processors if tasks > _FEW_WAVES * self.card.processors else tasks

    def with_counter(self, built: Built, pipeline: Pipeline) -> Built:
        """A new one for each launch. One that was kept would be shared by streams, and by CUDA graphs."""
        laid_out = built.laid_out
        if pipeline.is_persistent and (blocks := self.blocks_for(built.programs)) < built.programs:
            zero = functools.partial(torch.zeros, 1, dtype=CLAIMED.dtype, device=self.device)
            return built._replace(programs=blocks, laid_out=lambda buffers: {**laid_out(buffers), CLAIMED: zero()})
        unused = torch.empty(0, dtype=CLAIMED.dtype, device=self.device)
        return built._replace(laid_out=lambda buffers: {**laid_out(buffers), CLAIMED: unused})

    def pipeline_launch(self, shape: Shape, pipeline: Pipeline, binding: Binding, buffers: Buffers) -> Launch:
        built = self.build_pipeline(shape, pipeline, binding, buffers)
        return self.launcher(built, _compiled(built, buffers), buffers)

    def gluon_descriptor(
        self, described: Descriptor, block: list[int], binding: Binding
    ) -> Callable[[torch.Tensor], Any]:
        from triton.experimental.gluon.language import NVMMASharedLayout
        from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

        dtype = described.view.buffer.dtype
        shared = NVMMASharedLayout(swizzle(block[-1], dtype), 8 * dtype.itemsize, len(block))
        return describer(TensorDescriptor, described, block, binding, shared)
