"""Runs a sweep as Triton. This module is imported only for a CUDA tensor."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from softfuse import compat
from softfuse.emit.arguments import Binding, view_of
from softfuse.emit.triton.printer import print_kernel
from softfuse.emit.triton.signature import Described, Descriptor, Printed
from softfuse.errors import Unavailable
from softfuse.ir.axes import Symbols, evaluate, extent
from softfuse.ir.interpret import allocate
from softfuse.ir.nodes import Buffer
from softfuse.plan.gpu_tiles import Tiling, pooling_tiling, steps_for_a_score, tilings
from softfuse.plan.sweep import Sweep
from softfuse.plan.target import GPU
from softfuse.runtime import cache
from softfuse.runtime.descriptors import Layout, describer, layout_of, matrix_axes
from softfuse.runtime.hardware import TRITONS, triton_release, why_not_gluon
from softfuse.runtime.launch import Buffers, Launch, Listing, Shape, shape_of, splits_to_fill
from softfuse.runtime.relaunch import relauncher
from softfuse.runtime.spills import cheapest
from softfuse.runtime.summaries import summariser_by_kernels, with_summaries
from softfuse.runtime.tuning import fastest, milliseconds_on_card
from softfuse.tile.build import build_kernel
from softfuse.tile.statements import Kernel

PORTABLE = "Triton (printed for the first tile size that is tried)"
_RACED = 3
_BLOCKS_IN_FLIGHT = 2  # on each multiprocessor


class Card(NamedTuple):
    capability: int
    shared_bytes: int
    processors: int = 132
    name: str = ""

    def holds(self, compiled: Any) -> bool:
        return compiled.metadata.shared <= self.shared_bytes


def card_of(device: torch.device) -> Card:
    card: Any = torch.cuda.get_device_properties(device if device.type == "cuda" else None)
    return Card(10 * card.major + card.minor, card.shared_memory_per_block_optin, card.multi_processor_count, card.name)


class Built(NamedTuple):
    """A kernel bound to one set of sizes and strides. `laid_out` copies tensors that lack those, and may add others."""

    function: Any
    kernel: Kernel
    binding: Binding
    tensors: list[tuple[Buffer, Callable[[Tensor], Any]]]  # each with the way to make its argument
    numbers: list[int | float]
    options: dict[str, Any]
    programs: int
    laid_out: Callable[[Buffers], Buffers] = lambda buffers: buffers

    def arguments(self, buffers: Buffers) -> list[Any]:
        return [*(make(buffers[buffer]) for buffer, make in self.tensors), *self.numbers]

    def examples(self, buffers: Buffers) -> Buffers:
        """Tensors like those of a launch."""
        device, summaries = next(iter(buffers.values())).device, (x.buffer for x in self.kernel.summaries)
        return {**self.laid_out(buffers), **{x: allocate(x, self.binding.symbols, device) for x in summaries}}

    def compile(self, buffers: Buffers) -> Any:
        return self.function.warmup(*self.arguments(self.examples(buffers)), grid=(1,), **self.options)


class TritonBackend:
    target, adds_atomically = GPU, True
    clock = staticmethod(milliseconds_on_card)

    def __init__(self, sweep: Sweep, device: torch.device) -> None:
        self.sweep, self.device = sweep, device
        self.chosen: dict[tuple[Shape, tuple[Layout, ...]], tuple[Kernel, Tiling]] = {}
        self.tilings: dict[Shape, list[tuple[Kernel, Tiling]]] = {}
        self.pooling: dict[tuple[Sweep, Shape], tuple[Kernel, Tiling]] = {}
        self.printed: dict[tuple[Kernel, Described], Printed] = {}

    @functools.cached_property
    def card(self) -> Card:
        return card_of(self.device)

    def parts(self, symbols: Symbols) -> int:
        return 1

    def splits(self, symbols: Symbols) -> int:
        return splits_to_fill(self.sweep, symbols, 128, _BLOCKS_IN_FLIGHT * self.card.processors)

    def listing(self, symbols: Symbols) -> Listing:
        kernel, _ = self.candidates(shape_of(self.sweep, symbols))[0]
        cause = why_not_gluon(self.card.capability) if self.card.capability == 90 else None
        return Listing(PORTABLE + f", and not Gluon because {cause}" * bool(cause), self.in_triton(kernel).source)

    def require_support(self) -> None:
        if importlib.util.find_spec("triton") is None:
            raise Unavailable("needs Triton for CUDA tensors. Install it with `pip install triton`")
        if torch.version.hip or self.card.capability < 80:
            raise Unavailable("needs an NVIDIA GPU of compute capability 8.0 or later")

    def prepare(self, binding: Binding, buffers: Buffers) -> Launch:
        self.require_support()
        shape = shape_of(self.sweep, binding.symbols)
        if (key := (shape, self.layouts(buffers))) in self.chosen:
            # Lengths and offsets too decide what takes shared memory. The tile chosen after an overflow stays.
            with contextlib.suppress(Unavailable):
                return self.launch(*self.chosen[key], binding, buffers)
        with self.on_device():
            self.chosen[key] = self.choose(shape, binding, buffers)
        return self.launch(*self.chosen[key], binding, buffers)

    def layouts(self, buffers: Buffers) -> tuple[Layout, ...]:
        return tuple(layout_of(buffers[x]) for x in self.sweep.inputs)

    def tune(self, binding: Binding, buffers: Buffers) -> Launch:
        """Sizes within a factor of two share a race."""
        self.require_support()
        sizes = [
            evaluate(x, binding.symbols).bit_length()
            for x in (extent(self.sweep.batch), self.sweep.rows.size, self.sweep.columns.size)
        ]

        def scratch() -> Buffers:  # an output may be a tensor that is updated in place
            return {**buffers, **{x: buffers[x].clone() for x in self.sweep.outputs}}

        with self.on_device():
            occasion = repr((self.card, triton_release(), sizes, self.layouts(buffers)))
            return fastest(list(self.rivals(binding, buffers)), occasion, scratch, self.clock)

    def rivals(self, binding: Binding, buffers: Buffers) -> Iterator[tuple[str, Callable[[], Launch]]]:
        yield "", functools.partial(TritonBackend.prepare, self, binding, buffers)
        for kernel, tiling in self.candidates(shape_of(self.sweep, binding.symbols))[:_RACED]:
            text = f"{self.in_triton(kernel).source}{tiling.warps} {tiling.stages}"
            yield text, functools.partial(self.launch, kernel, tiling, binding, buffers)

    def launch(self, kernel: Kernel, tiling: Tiling, binding: Binding, buffers: Buffers) -> Launch:
        built = self.build(kernel, tiling, binding, buffers)
        with self.on_device():
            if (compiled := built.compile(buffers)) and not self.card.holds(compiled):
                raise Unavailable("has a kernel that needs more shared memory than this GPU has")
            return self.launcher(built, compiled, buffers)

    def launcher(self, built: Built, compiled: Any, buffers: Buffers) -> Launch:
        """Later calls have the same layouts and alignments, so they skip Triton's search for the compiled kernel."""
        examples, laid_out, index = built.examples(buffers), built.laid_out, self.index
        pooling, run = functools.partial(self.pooling_launch, built, examples), self.runner(built, compiled, examples)
        summarised = summariser_by_kernels(built.kernel, built.binding.symbols, self.device, pooling)

        def launch(buffers: Buffers) -> None:
            with compat.on_card(index):
                run(summarised(laid_out(buffers)))

        return launch

    def runner(self, built: Built, compiled: Any, examples: Buffers) -> Launch:
        if compiled and triton_release() in TRITONS:  # Triton's interpreter compiles nothing
            tensors = [(buffer, examples[buffer]) for buffer, _ in built.tensors]
            return relauncher(compiled, built.programs, tensors, built.arguments(examples), self.index)
        start = (compiled or built.function)[built.programs, 1, 1]

        def run(buffers: Buffers) -> None:
            torch.cuda.set_device(self.index)  # which gives a new thread the context that descriptors need
            start(*built.arguments(buffers))

        return run

    def pooling_launch(self, built: Built, examples: Buffers, sweep: Sweep) -> Launch:
        shape = shape_of(sweep, built.binding.symbols)
        if (sweep, shape) not in self.pooling:
            tiling = pooling_tiling(sweep, built.kernel.blocks, shape.sizes(sweep))
            kernel = build_kernel(sweep, self.target, tiling.blocks, shape.sizes(sweep), shape.limit)
            self.pooling[sweep, shape] = kernel, tiling
        return self.launch(*self.pooling[sweep, shape], built.binding, examples)

    @functools.cached_property
    def index(self) -> int:
        """Of the card. PyTorch ignores a negative one."""
        return torch.cuda.device(self.device).idx if self.device.type == "cuda" else -1

    def on_device(self) -> contextlib.AbstractContextManager:
        return compat.on_card(self.index)

    def candidates(self, shape: Shape) -> list[tuple[Kernel, Tiling]]:
        if shape not in self.tilings:
            sweep, sizes = self.sweep, shape.sizes(self.sweep)
            operands = (x.attr.dtype.itemsize for p in sweep.products for x in (p.left, p.right) if x.op == "load")
            choices = tilings(sweep, sizes, max(operands, default=2))
            self.tilings[shape] = [(build_kernel(sweep, self.target, x.blocks, sizes, shape.limit), x) for x in choices]
        return self.tilings[shape]

    def choose(self, shape: Shape, binding: Binding, buffers: Buffers) -> tuple[Kernel, Tiling]:
        causes = ["no tile size fits its shared memory"]
        fitted = []

        def fitting(kernel: Kernel, tiling: Tiling) -> Any:
            if tiling.blocks in fitted:  # fewer stages are only for want of shared memory
                return None
            try:
                compiled = self.build(kernel, tiling, binding, buffers).compile(buffers)
            except (Unavailable, torch.OutOfMemoryError):
                raise
            except Exception as error:
                causes.append(f"Triton raised {error!r:.300}")
                return None
            if not self.card.holds(compiled):
                return None
            fitted.append(tiling.blocks)
            return compiled

        steps = functools.partial(steps_for_a_score, self.sweep, shape.sizes(self.sweep))
        tiles = ((x, steps(x[1]), functools.partial(fitting, *x)) for x in self.candidates(shape))
        if not (found := cheapest(tiles, self.card.shared_bytes)):
            raise Unavailable(f"could not build a kernel for this GPU: {causes[-1]}")
        return found

    def build(self, kernel: Kernel, tiling: Tiling, binding: Binding, buffers: Buffers) -> Built:
        binding = with_summaries(kernel, binding)
        matrices = ((x, matrix_axes(kernel, x, binding, buffers)) for x in kernel.loads if self.card.capability >= 90)
        described = tuple((let, axes) for let, axes in matrices if axes)
        printed = self.in_triton(kernel, described)
        descriptors = [
            (x.view.buffer, self.descriptor(x, [kernel.blocks.get(axis, 1) for axis in x.axes], binding))
            for x in printed.descriptors
        ]
        return self.bind(
            kernel, printed, descriptors, {"num_warps": tiling.warps, "num_stages": tiling.stages}, binding
        )

    def in_triton(self, kernel: Kernel, described: Described = ()) -> Printed:
        if (kernel, described) not in self.printed:
            self.printed[kernel, described] = print_kernel(kernel, described)
        return self.printed[kernel, described]

    def descriptor(self, described: Descriptor, block: list[int], binding: Binding) -> Callable[[Tensor], Any]:
        from triton.tools.tensor_descriptor import TensorDescriptor

        return describer(TensorDescriptor, described, block, binding)

    def bind(
        self,
        kernel: Kernel,
        printed: Printed,
        descriptors: list[tuple[Buffer, Callable[[Tensor], Any]]],
        options: dict[str, Any],
        binding: Binding,
    ) -> Built:
        _require_small_offsets(kernel, printed, binding)
        tensors = [(buffer, lambda tensor: tensor) for buffer in printed.arguments.pointers]
        numbers = [x.value(binding) for x in printed.arguments.parameters.values()]
        # Contraction is off because the backward pass must round each score exactly as the forward pass did.
        options = {**options, "enable_fp_fusion": False}
        function, programs = self.load(printed.source), kernel.tasks(binding.symbols)
        return Built(function, kernel, binding, [*tensors, *descriptors], numbers, options, programs)

    def load(self, source: str) -> Any:
        return load_module(source).kernel


@functools.cache
def load_module(source: str) -> Any:
    """Triton reads a kernel's source from its file."""
    path = cache.entry(cache.digest(source), ".py", lambda draft: draft.write_text(source))
    spec = importlib.util.spec_from_file_location(f"softfuse_kernel_{path.stem}", path)
    assert spec
    module = importlib.util.module_from_spec(spec)
    exec(compile(source, path, "exec"), vars(module))
    return module


def _require_small_offsets(kernel: Kernel, printed: Printed, binding: Binding) -> None:
    """Within a tile, offsets are 32 bits wide. TMA has its own."""
    for view in (view_of(x) for x in kernel.places if x.attr in printed.arguments.pointers):
        if sum([abs(view.stride(x, binding)) * block for x, block in kernel.blocks.items() if x in view.axes]) >= 2**31:
            raise Unavailable("met a tensor whose strides are too large for a GPU tile. Make it contiguous")
