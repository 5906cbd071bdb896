"""A pass of a region, described step by step."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from softfuse.algebra.online import Recurrence
from softfuse.errors import Unavailable
from softfuse.ir.axes import Axis, Symbols, evaluate, ordered
from softfuse.ir.program import Program
from softfuse.ir.text import Text, program_text
from softfuse.observe.pages import Code, Section
from softfuse.plan.batches import Gemm, RowBatches
from softfuse.plan.sweep import Sweep
from softfuse.runtime import toolchain
from softfuse.runtime.chunks import chunks_of
from softfuse.runtime.executable import Executable
from softfuse.runtime.launch import Listing
from softfuse.runtime.sweeps import SweepRunner


def described_steps(
    title: str,
    executable: Executable,
    symbols: Symbols,
    text: Text,
    listings: list[Listing],
    tiles: Mapping[Sweep, list[Any]],
) -> Iterator[Section]:
    """Adds each printed kernel to `listings`."""
    sweeps, folded = list(executable.sweeps), title != "Forward"
    symbols = {**dict.fromkeys((x.part.size for x in sweeps), 1), **symbols}  # a call decides these
    for step in executable.steps:
        own = Text(text.names)
        if isinstance(step, Program):
            yield Section(f"{title}, small values in PyTorch", [Code(program_text(step, own).splitlines())], folded)
            continue
        if isinstance(step, RowBatches):
            runner: Any = executable.runners[executable.steps.index(step)]
            inside = {**symbols, step.start: 0, step.batch.size: runner.rows_at_once(symbols)}
            parts: list[Section] = []
            for is_gemm, stages in itertools.groupby(runner.stages, lambda x: isinstance(x, Gemm)):
                if is_gemm:
                    parts.append(_gemms(list(stages), own))
                else:
                    parts += (x for inner in stages for x in described_steps(title, inner, inside, text, listings, {}))
            heading = f"{title}, for {inside[step.batch.size]} positions of {text.names.axis(step.rows)} at a time"
            yield Section(heading, parts, folded)
            continue
        blocks = [*_backend(executable.sweeps[step], symbols, listings), Code(_sweep(step, symbols, own))]
        products = f"{len(step.products)} matrix product{'' if len(step.products) == 1 else 's'} per tile"
        heading = f"{title} sweep {sweeps.index(step) + 1} of {len(sweeps)}, {products}"
        yield Section(heading, [blocks[0], blocks[-1], *tiles.get(step, ()), *blocks[1:-1]], folded)


def _gemms(gemms: Sequence[Gemm], text: Text) -> Section:
    lines = text.lines([(text.names.of(x.result.buffer, x.result.buffer.name), x.result.value) for x in gemms])
    return Section("By the vendor's GEMM", [Code(lines[-len(gemms) :])])


def _backend(runner: SweepRunner, symbols: Symbols, listings: list[Listing]) -> list[Any]:
    in_chunks = "Back end: PyTorch, on bounded chunks of rows."
    if runner.in_pytorch.is_set():
        return [f"{in_chunks} Part of this region has no kernel, and all of it must round the scores alike."]
    backend, lead = runner.backend, "Back end:"
    if runner.sweep.needs_pytorch and runner.feed and runner.feeder:
        backend, lead = runner.feeder.backend, f"{in_chunks} Their scores come from"
        symbols = runner.feed.placed(symbols, next(chunks_of(runner.sweep, symbols)))
    if backend is None:
        return [in_chunks]
    try:
        listing = backend.listing(symbols)
        if listing.prelude:
            toolchain.compiler()
    except Unavailable as cause:
        return [f"{in_chunks} softfuse {cause}."]
    if listing not in listings:
        listings.append(listing)
    name = f"kernels[{listings.index(listing)}]"
    printed = Section(f"The printed kernel, {name}", [Code(listing.source.splitlines())], True, only_on_page=True)
    return [f"{lead} {listing.backend}. Its source is {name}.", printed]


def _sweep(sweep: Sweep, symbols: Symbols, text: Text) -> list[str]:
    def sized(axes: Sequence[Axis]) -> str:
        return ", ".join(f"{text.names.axis(axis)}={evaluate(axis.size, symbols)}" for axis in axes) or "none"

    grid = sized((*sweep.batch, sweep.rows))
    lines = [f"grid {grid}; streamed {sized(sweep.streamed)}; resident {sized(ordered(sweep.features))}"]
    start, step = recurrence_text(sweep.recurrence, text)
    step += text.lines([(text.formula(output.read()), output.value) for output in sweep.written])
    for output in sweep.shared:
        *first, last = text.lines([(text.formula(output.read()), output.value)])
        step += [*first, last.replace(" = ", " += ", 1)]
    step += text.lines([(f"{text.formula(output.read())}'", output.value) for output in sweep.crossing])
    text.defined.update({node: text.formula(variable) for node, variable in sweep.recurrence.finish.items()})
    finish = text.lines([(text.formula(output.read()), output.value) for output in sweep.owned])
    block = f"each block of {text.names.axis(sweep.columns)}:"
    for title, body in (("start:", start), (block, step), ("finish:", finish)):
        lines += [title, *(f"  {line}" for line in body)] if body else []
    return lines


def recurrence_text(recurrence: Recurrence, text: Text) -> tuple[list[str], list[str]]:
    """The lines of `init` and of `step`. A prime marks a state's value after the block."""
    start = [f"{text.formula(variable)} = {text.formula(value)}" for variable, value in recurrence.init.items()]
    step: list[str] = []
    for variable, value in recurrence.step.items():
        name = f"{text.formula(variable)}'"
        step += text.lines([(name, value)], users=list(recurrence.step.values()))
        text.defined[value] = name
    return start, step
