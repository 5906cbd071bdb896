"""Markdown tables, printed row by row because a race can take minutes."""

from __future__ import annotations

import contextlib
import platform
import textwrap
from collections.abc import Sequence
from pathlib import Path

import torch
from programs import Shape


class Table:
    def __init__(self, shape: Shape, caption: str, columns: Sequence[str]) -> None:
        self.notes: dict[str, int] = {}
        self.widths = [max(len(column), 9) for column in columns]
        self.widths[0] = 20
        print(f"### {heading(shape)}\n\n{caption}\n")
        self.row(columns)
        self.row(["-" * self.widths[0], *("-" * (width - 1) + ":" for width in self.widths[1:])])

    def row(self, cells: Sequence[str]) -> None:
        """Cells left out at the end are blank."""
        first, *rest = [*cells, *[""] * (len(self.widths) - len(cells))]
        padded = [first.ljust(self.widths[0]), *map(str.rjust, rest, self.widths[1:])]
        print(f"| {' | '.join(padded)} |", flush=True)

    def note(self, text: str) -> str:
        """The mark of a footnote with this text."""
        return f"[{self.notes.setdefault(text, len(self.notes) + 1)}]"

    def close(self) -> None:
        print()
        if self.notes:
            print(*(f"{number}. {text}" for text, number in self.notes.items()), sep="\n", end="\n\n")


def heading(shape: Shape) -> str:
    sizes = f"batch {shape.batch}, {shape.heads} heads, length {shape.length}, head size {shape.dim}"
    return f"{setting(shape)}, {sizes}"


def setting(shape: Shape) -> str:
    if shape.device != "cuda":
        return f"{_cpu_name()}, torch {torch.__version__}, {torch.get_num_threads()} threads, {dtype_name(shape)}"
    import triton

    versions = f"torch {torch.__version__}, Triton {triton.__version__}, cuDNN {torch.backends.cudnn.version()}"
    return f"{torch.cuda.get_device_name()}, {versions}, {dtype_name(shape)}"


def dtype_name(shape: Shape) -> str:
    return str(shape.dtype).removeprefix("torch.")


def _cpu_name() -> str:
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def figure(value: float) -> str:
    """Three significant digits or more, and never an exponent for a large value."""
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def summary(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {textwrap.shorten(first_line, 240)}"
