"""Runs a sweep as Triton. This module is imported only for a CUDA tensor."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.util
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from softfuse.emit.arguments import Binding, View
from softfuse.emit.triton.printer import print_kernel
from softfuse.emit.triton.signature import Descriptor, Printed, descriptor_axes
from softfuse.errors import Unavailable
from softfuse.ir.axes import Symbols, evaluate, extent
from softfuse.plan.gpu_tiles import Tiling, tilings
from softfuse.plan.sweep import Sweep
from softfuse.plan.target import GPU
from softfuse.runtime import cache
from softfuse.runtime.hardware import triton_release, why_not_gluon
from softfuse.runtime.launch import Buffers, Launch, Listing, Shape, shape_of, splits_to_fill
from softfuse.runtime.spills import first_with_few_spills
from softfuse.runtime.summaries import summariser, with_summaries
from softfuse.runtime.tuning import fastest, milliseconds_on_card
from softfuse.tile.build import build_kernel
from softfuse.tile.statements import Kernel, Let, Store, every_statement, layout

_TMA_ALIGNMENT, _TMA_RANK = 16, 5
PORTABLE = "Triton (printed for the first tile size that is tried)"
_RACED = 3
_BLOCKS_IN_FLIGHT = 2  # on each multiprocessor


class Card(NamedTuple):
    capability: int
    shared_bytes: int
    processors: int = 132
    name: str = ""


def card_of(device: torch.device) -> Card:
    card: Any = torch.cuda.get_device_properties(device if device.type == "cuda" else None)
    return Card(10 * card.major + card.minor, card.shared_memory_per_block_optin, card.multi_processor_count, card.name)


class Built(NamedTuple):
    """A kernel bound to one set of sizes and strides."""

    function: Any
    arguments: Callable[[Buffers], list[Any]]
    programs: int
    options: dict[str, Any]

    def compile(self, buffers: Buffers) -> Any:
        return self.function.warmup(*self.arguments(buffers), grid=(1,), **self.options)


class TritonBackend:
    target, adds_atomically = GPU, True
    clock = staticmethod(milliseconds_on_card)

    def __init__(self, sweep: Sweep, device: torch.device) -> None:
        self.sweep, self.device = sweep, device
        self.chosen: dict[Shape, tuple[Kernel, Tiling]] = {}
        self.printed: dict[tuple[Kernel, frozenset[Let]], Printed] = {}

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
        return Listing(PORTABLE + f", and not Gluon because {cause}" * bool(cause), print_kernel(kernel).source)

    def require_support(self) -> None:
        if importlib.util.find_spec("triton") is None:
            raise Unavailable("needs Triton for CUDA tensors. Install it with `pip install triton`")
        if torch.version.hip or self.card.capability < 80:
            raise Unavailable("needs an NVIDIA GPU of compute capability 8.0 or later")

    def prepare(self, binding: Binding, buffers: Buffers) -> Launch:
        self.require_support()
        shape = shape_of(self.sweep, binding.symbols)
        if shape not in self.chosen:
            with self.on_device():
                self.chosen[shape] = self.choose(shape, binding, buffers)
        return self.launch(*self.chosen[shape], binding, buffers)

    def tune(self, binding: Binding, buffers: Buffers) -> Launch:
        """Sizes within a factor of two share a race."""
        self.require_support()
        sizes = [
            evaluate(x, binding.symbols).bit_length()
            for x in (extent(self.sweep.batch), self.sweep.rows.size, self.sweep.columns.size)
        ]
        layouts = [
            (x.stride()[-1:] == (1,), x.data_ptr() % 16, math.gcd(16, *x.stride()[:-1]))
            for x in map(buffers.__getitem__, self.sweep.inputs)
        ]

        def scratch() -> Buffers:  # an output may be a tensor that is updated in place
            return {**buffers, **{x: buffers[x].clone() for x in self.sweep.outputs}}

        with self.on_device():
            occasion = repr((self.card, triton_release(), sizes, layouts))
            return fastest(list(self.rivals(binding, buffers)), occasion, scratch, self.clock)

    def rivals(self, binding: Binding, buffers: Buffers) -> Iterator[tuple[str, Callable[[], Launch]]]:
        yield "", functools.partial(TritonBackend.prepare, self, binding, buffers)
        for kernel, tiling in self.candidates(shape_of(self.sweep, binding.symbols))[:_RACED]:
            text = f"{print_kernel(kernel).source}{tiling.warps} {tiling.stages}"
            yield text, functools.partial(self.launch, kernel, tiling, binding, buffers)

    def launch(self, kernel: Kernel, tiling: Tiling, binding: Binding, buffers: Buffers) -> Launch:
        built = self.build(kernel, tiling, binding, buffers)
        with self.on_device():
            return self.launcher(built, built.compile(buffers))

    def launcher(self, built: Built, compiled: Any) -> Launch:
        """Later calls have the same layouts and alignments, so they skip Triton's search for the compiled kernel."""
        grid, arguments, index = (built.programs, 1, 1), built.arguments, self.index
        run = built.function[grid] if compiled is None else compiled[grid]  # Triton's interpreter compiles nothing

        def launch(buffers: Buffers) -> None:
            with torch.cuda.device(index):
                # A new thread has no context, and Triton encodes descriptors before it makes sure of one.
                torch.cuda.set_device(index)
                run(*arguments(buffers))

        return launch

    @functools.cached_property
    def index(self) -> int:
        """Of the card. PyTorch ignores a negative one."""
        return torch.cuda.device(self.device).idx if self.device.type == "cuda" else -1

    def on_device(self) -> contextlib.AbstractContextManager:
        return torch.cuda.device(self.index)

    def candidates(self, shape: Shape) -> list[tuple[Kernel, Tiling]]:
        sizes = shape.sizes(self.sweep)
        operands = (x.attr.dtype.itemsize for p in self.sweep.products for x in (p.left, p.right) if x.op == "load")
        choices = tilings(self.sweep, sizes, max(operands, default=2))
        return [
            (build_kernel(self.sweep, self.target, tiling.blocks, sizes, shape.limit), tiling) for tiling in choices
        ]

    def choose(self, shape: Shape, binding: Binding, buffers: Buffers) -> tuple[Kernel, Tiling]:
        causes = ["no tile size fits its shared memory"]

        def fitting(candidate: tuple[Kernel, Tiling]) -> Iterator[tuple[tuple[Kernel, Tiling], Any]]:
            try:
                compiled = self.build(*candidate, binding, buffers).compile(buffers)
            except Unavailable:
                raise
            except Exception as error:
                causes.append(f"Triton raised {error!r:.300}")
                return
            if compiled.metadata.shared <= self.card.shared_bytes:
                yield candidate, compiled

        if not (found := first_with_few_spills(map(fitting, self.candidates(shape)))):
            raise Unavailable(f"could not build a kernel for this GPU: {causes[-1]}")
        return found[1]

    def build(self, kernel: Kernel, tiling: Tiling, binding: Binding, buffers: Buffers) -> Built:
        binding = with_summaries(kernel, binding)
        loads = (x for x in every_statement(kernel.body) if isinstance(x, Let) and x.value.op == "load")
        described = frozenset(x for x in loads if self.card.capability >= 90 and suits_tma(kernel, x, binding, buffers))
        if (kernel, described) not in self.printed:
            self.printed[kernel, described] = print_kernel(kernel, described)
        printed = self.printed[kernel, described]
        descriptors = [
            self.descriptor(x, [kernel.blocks.get(axis, 1) for axis in x.axes], binding) for x in printed.descriptors
        ]
        return self.bind(
            kernel, printed, descriptors, {"num_warps": tiling.warps, "num_stages": tiling.stages}, binding
        )

    def descriptor(self, described: Descriptor, block: list[int], binding: Binding) -> Callable[[Buffers], Any]:
        from triton import knobs
        from triton.tools.tensor_descriptor import TensorDescriptor

        return describer(TensorDescriptor, described, block, binding, is_compiled=not knobs.runtime.interpret)

    def bind(
        self,
        kernel: Kernel,
        printed: Printed,
        descriptors: list[Callable[[Buffers], Any]],
        options: dict[str, Any],
        binding: Binding,
    ) -> Built:
        _require_small_offsets(kernel, binding)
        symbols, numbers = binding.symbols, [x.value(binding) for x in printed.arguments.parameters.values()]
        summarised = summariser(kernel.summaries, kernel.blocks, symbols, self.device)
        pointers = list(printed.arguments.pointers)

        def arguments(buffers: Buffers) -> list[Any]:
            buffers = summarised(buffers)
            return [*map(buffers.__getitem__, pointers), *[make(buffers) for make in descriptors], *numbers]

        grid = (-(-evaluate(x.size, symbols) // kernel.blocks.get(x, 1)) for x in (*kernel.owned, *kernel.grid))
        # Contraction is off because the backward pass must round each score exactly as the forward pass did.
        options = {**options, "enable_fp_fusion": False}
        return Built(self.load(printed.source), arguments, math.prod(grid), options)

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


def _require_small_offsets(kernel: Kernel, binding: Binding) -> None:
    """Within a tile, offsets are 32 bits wide."""
    for statement in every_statement(kernel.body):
        place = (
            statement.place if isinstance(statement, Store) else statement.value if isinstance(statement, Let) else None
        )
        if place is not None and place.op == "load":
            view = View(place)
            if sum(abs(view.stride(axis, binding)) * block for axis, block in kernel.blocks.items()) >= 2**31:
                raise Unavailable("met a tensor whose strides are too large for a GPU tile. Make it contiguous")


def suits_tma(kernel: Kernel, let: Let, binding: Binding, buffers: Buffers) -> bool:
    view, tile = View(let.value), layout(let.target)
    if view.gathered or len(tile) != 2 or tile[1] not in kernel.sizes:
        return False
    *outer, last = axes = descriptor_axes(kernel, let)
    width = view.buffer.dtype.itemsize
    steps = [view.stride(axis, binding) * width for axis in outer if axis in view.axes]
    address = buffers[view.buffer].data_ptr() + view.offset(binding) * width
    aligned = address % _TMA_ALIGNMENT == 0 and all(step > 0 and step % _TMA_ALIGNMENT == 0 for step in steps)
    return aligned and len(axes) <= _TMA_RANK and view.stride(last, binding) == 1


@dataclasses.dataclass(slots=True)
class _Inside:
    """A place in a tensor, with all that a compiled kernel asks of a pointer. A view takes longer to make."""

    tensor: torch.Tensor
    dtype: torch.dtype
    offset: int

    def data_ptr(self) -> int:
        return self.tensor.data_ptr() + self.offset * self.dtype.itemsize


def describer(
    kind: type, described: Descriptor, block: list[int], binding: Binding, *rest: Any, is_compiled: bool = False
) -> Callable[[Buffers], Any]:
    """Only the address differs between calls, so the descriptor is checked once, and then copied."""
    _, view, axes = described
    fields: dict[str, Any] = {}
    shape = [evaluate(axis.size, binding.symbols) for axis in axes]
    strides = [view.stride(axis, binding) for axis in axes]
    strides = [stride or max(strides) for stride in strides]  # an axis that only pads has one position
    buffer, offset = view.buffer, view.offset(binding)

    def make(buffers: Buffers) -> Any:
        base: Any = buffers[buffer]
        if offset and is_compiled:
            base = _Inside(base, buffer.dtype, offset)
        elif offset:
            base = base.as_strided((), (), base.storage_offset() + offset)
        if not fields:
            fields.update(vars(kind(base, shape, strides, block, *rest)), base=None)
        descriptor: Any = object.__new__(kind)
        descriptor.__dict__ = fields.copy()
        descriptor.base = base
        return descriptor

    return make
