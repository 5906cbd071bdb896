"""What the back ends' launchers have in common."""

from __future__ import annotations

import threading
from collections.abc import Callable, Container, Iterable, Mapping, MutableMapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from softfuse.emit.arguments import Binding
from softfuse.ir.axes import Axis, Symbols, evaluate, extent
from softfuse.ir.nodes import DOUBLE, Buffer, Node
from softfuse.options import DEFAULTS, Options
from softfuse.plan.splitting import most_shares
from softfuse.plan.sweep import Sweep
from softfuse.plan.target import Target

Buffers: TypeAlias = Mapping[Buffer, Tensor]
Launch: TypeAlias = Callable[[Buffers], None]
# A step of a program, prepared for one set of symbols and layouts. It adds its outputs to the buffers.
Call: TypeAlias = Callable[[MutableMapping[Buffer, Tensor]], None]

_SMALLEST_LIMIT = 2**20


class Shape(NamedTuple):
    """All that a kernel assumes about sizes: those of the features, and a bound on every other integer."""

    features: tuple[int, ...]
    limit: int

    def sizes(self, sweep: Sweep) -> dict[Axis, int]:
        return dict(zip(sweep.features, self.features, strict=True))


def shape_of(sweep: Sweep, symbols: Symbols) -> Shape:
    largest = max(abs(evaluate(number, symbols)) for number in sweep.integers)
    limit = max(_SMALLEST_LIMIT, 1 << int(largest).bit_length())
    return Shape(tuple(evaluate(axis.size, symbols) for axis in sweep.features), limit)


def splits_to_fill(sweep: Sweep, symbols: Symbols, rows_in_block: int, wanted: int) -> int:
    blocks = evaluate(extent(sweep.batch), symbols) * -(-evaluate(sweep.rows.size, symbols) // rows_in_block)
    return max(1, min(wanted // blocks, most_shares(sweep, symbols)))


def spent_after(reads: Sequence[Iterable[Buffer]], needed: Container[Buffer]) -> list[list[Buffer]]:
    """For each step, the buffers that no later one reads."""
    last_reader = {buffer: at for at, buffers in enumerate(reads) for buffer in buffers if buffer not in needed}
    return [[x for x, last in last_reader.items() if last == at] for at in range(len(reads))]


class Setting(NamedTuple):
    """How programs run. `name` is for logs and profiles. `on_fallback` is told why a sweep has no kernel.

    A kernel and PyTorch round a score differently. So if one sweep of a region cannot have its scores from a kernel,
    `in_pytorch` is set, and then holds for all of them.

    Results are `final` if no backward pass subtracts from them, which would magnify their rounding.
    """

    device: torch.device
    name: str
    on_fallback: Callable[[str], None]
    builds_kernels: bool = True
    options: Options = DEFAULTS
    shares_scores: bool = False
    keeps_ties: bool = False
    plain_weights: bool = False
    in_pytorch: threading.Event | None = None
    final: bool = False

    @property
    def must_repeat(self) -> bool:
        """Whether the same bits on every run are asked for now."""
        return self.options.deterministic or torch.are_deterministic_algorithms_enabled()

    def repeats_products(self, nodes: Iterable[Node]) -> bool:
        """Whether PyTorch should find the same scores in every sweep. On a CPU, in float32, that costs little."""
        return self.keeps_ties or (self.device.type == "cpu" and all(x.dtype != DOUBLE for x in nodes))

    def of_pass(self, name: str, final: bool = False) -> Setting:
        return self._replace(name=f"{self.name} {name}", final=final)


class Listing(NamedTuple):
    """A printed kernel. With `prelude` before it, `source` is a whole file."""

    backend: str
    source: str
    prelude: str = ""


class Backend(Protocol):
    """Runs one sweep. The class says how programs are planned for it."""

    target: Target
    adds_atomically: bool

    def __init__(self, sweep: Sweep, device: torch.device) -> None: ...

    def parts(self, symbols: Symbols) -> int:
        """The size of the sweep's `part` axis."""

    def splits(self, symbols: Symbols) -> int:
        """Among how many blocks each row's columns should be shared, for there to be work for the whole machine."""

    def listing(self, symbols: Symbols) -> Listing:
        """Print the kernel without building it."""

    def prepare(self, binding: Binding, buffers: Buffers) -> Launch:
        """Build the kernel if need be, for buffers laid out and aligned as these are.

        Raises `Unavailable` where that cannot be done.
        """

    def tune(self, binding: Binding, buffers: Buffers) -> Launch:
        """As `prepare`, but chooses among kernels by timing them."""
