"""`explain`: what was fused, how, and why not."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from softfuse.algebra.online import Recurrence
from softfuse.api import fuse
from softfuse.frontend.call import RegionCall
from softfuse.frontend.regions import Unfused
from softfuse.ir.axes import Axis, Symbols, evaluate, extent, ordered
from softfuse.ir.program import Program
from softfuse.ir.text import Text, program_text
from softfuse.observe import recording
from softfuse.observe.tiles import picture, sweep_tiles
from softfuse.plan.schedule import Step
from softfuse.plan.sweep import Sweep


@dataclass(frozen=True, repr=False)
class Explanation:
    """Print it. The wording is for people, and may change."""

    regions: tuple[str, ...]
    unfused: tuple[str, ...]
    bytes_not_stored: int

    def __repr__(self) -> str:
        count = f"{len(self.regions)} fused region{'' if len(self.regions) == 1 else 's'}"
        if self.regions:
            summary = f"{count}; {_amount(self.bytes_not_stored)} of large values never stored."
        else:
            summary = f"{count}.{'' if self.unfused else ' Nothing here makes a large value and reduces it again.'}"
        regions = (f"Region {number}: {region}" for number, region in enumerate(self.regions, 1))
        return "\n\n".join([summary, *regions, *(f"Not fused: {message}" for message in self.unfused)])


def explain(target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Call `target` once with fusion, and describe its regions and anything that stayed unfused.

    The backward pass is described for the arguments and parameters that require gradients.
    """
    with recording.watching() as events:
        fuse(target)(*args, **kwargs)
        calls = [event for event in events if isinstance(event[0], RegionCall)]
        regions = tuple(_region(*event) for event in calls)
    unfused = dict.fromkeys(event[0].message for event in events if isinstance(event[0], Unfused))
    return Explanation(regions, tuple(unfused), sum(_avoided(call, symbols) for call, _, symbols, _ in calls))


def _avoided(call: RegionCall, symbols: Symbols) -> int:
    return sum(evaluate(size, symbols) for size in call.avoided)


def _amount(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1024 or unit == "GiB":
            break
        size /= 1024
    return f"{size:.4g} {unit}"


def _indented(lines: Sequence[str] | str) -> str:
    return textwrap.indent(lines if isinstance(lines, str) else "\n".join(lines), "  ")


def _region(call: RegionCall, tensors: Sequence[Tensor], symbols: Symbols, recording_grad: bool) -> str:
    variant = call.region.variant(tuple(recording_grad and tensor.requires_grad for tensor in tensors))
    text = Text()
    parts = ["As written:", _indented(program_text(call.region.program, text))]
    kinds = sweep_tiles(variant, tensors, symbols)
    parts += _steps("Forward", variant.forward.steps, symbols, text, kinds)
    if variant.cotangents:
        saved = (text.names.of(buffer, buffer.name) for buffer in variant.derived.saved)
        parts.append(f"Saved for the backward pass: the inputs{''.join(f', {name}' for name in saved)}")
        parts += _steps("Backward", variant.backward().executable.steps, symbols, text, {})
    parts.append(f"Not stored: {_amount(_avoided(call, symbols))}, which eager allocates in the forward pass")
    return f"{call.place}\n{_indented(parts)}"


def _steps(
    title: str, steps: Sequence[Step], symbols: Symbols, text: Text, kinds: Mapping[Sweep, Tensor]
) -> Iterator[str]:
    sweeps = [step for step in steps if isinstance(step, Sweep)]
    for step in steps:
        own = Text(text.names)
        if isinstance(step, Program):
            yield f"{title}, small values in PyTorch:"
            yield _indented(program_text(step, own))
            continue
        products = f"{len(step.products)} matrix product{'' if len(step.products) == 1 else 's'} per tile"
        yield f"{title} sweep {sweeps.index(step) + 1} of {len(sweeps)}, {products}:"
        yield _indented(_sweep(step, symbols, own) + (picture(step, kinds[step]) if step in kinds else []))


def _sweep(sweep: Sweep, symbols: Symbols, text: Text) -> list[str]:
    def sized(axes: Sequence[Axis]) -> str:
        return ", ".join(f"{text.names.axis(axis)}={evaluate(extent([axis]), symbols)}" for axis in axes) or "none"

    grid = sized((*sweep.batch, sweep.rows))
    lines = [f"grid {grid}; streamed {sized(sweep.streamed)}; resident {sized(ordered(sweep.features))}"]
    start, step = recurrence_text(sweep.recurrence, text)
    step += text.lines([(text.formula(output.read()), output.value) for output in sweep.written])
    for output in sweep.shared:
        *first, last = text.lines([(text.formula(output.read()), output.value)])
        step += [*first, last.replace(" = ", " += ", 1)]
    text.defined.update({node: text.formula(variable) for node, variable in sweep.recurrence.finish.items()})
    finish = text.lines([(text.formula(output.read()), output.value) for output in sweep.owned])
    block = f"each block of {text.names.axis(sweep.columns)}:"
    for title, body in (("start:", start), (block, step), ("finish:", finish)):
        lines += [title, _indented(body)] if body else []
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
