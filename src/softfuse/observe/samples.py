"""Checks each region of a call against its own mathematics, on a few rows, in memory that is linear."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from softfuse import compat
from softfuse.frontend.splice import Site
from softfuse.ir.axes import Axis, Symbols, evaluate
from softfuse.ir.interpret import Interpreter
from softfuse.ir.program import Output, Program
from softfuse.observe.agreement import Agreement, judge
from softfuse.observe.explain import path_of, symbols_of
from softfuse.observe.references import independent_axis, sample, widened
from softfuse.observe.runs import Run
from softfuse.observe.trials import cotangent, gradients, is_float
from softfuse.observe.variables import dotted
from softfuse.runtime.region import Region


def sampled_agreements(run: Run, site: Site) -> Iterator[Agreement]:
    """Cotangents are 0 outside the sample. A result that needs every row is computed whole, in chunks."""
    region, symbols, nodes = site.region.region, symbols_of(run, site), site.call.args[0]
    given = [run.value(node).to(region.device) for node in nodes]  # type: ignore[union-attr, arg-type]
    precision = max((torch.finfo(x.dtype).eps for x in given if is_float(x)), default=1e-7)
    groups: dict[Axis | None, list[int]] = defaultdict(list)
    for at, output in enumerate(region.program.outputs[: len(site.results)]):
        groups[independent_axis(output.value)].append(at)
    for axis, chosen in groups.items():
        results = []
        for program in (None, region.program, widened(region.program)):
            inputs = (program or region.program).inputs
            tensors = [
                x.detach().to(y.dtype).requires_grad_(x.requires_grad) for x, y in zip(given, inputs, strict=True)
            ]
            with torch.enable_grad(), compat.no_autocast():
                results.append(_step(region, program, tensors, symbols, chosen, axis))
        names = [region.program.outputs[at].buffer.name for at in chosen]
        names += [f"{buffer.name}.grad" for buffer, x in zip(region.inputs, given, strict=True) if x.requires_grad]
        for name, *found in zip(names, *results, strict=True):
            yield judge(dotted(path_of(run, site), name), found, precision)


def _step(
    region: Region, program: Program | None, tensors: list[Tensor], symbols: Symbols, chosen: list[int], axis: Any
) -> list[Tensor]:
    """The chosen outputs on the sample, and then the gradients. Without a `program`, by the region's kernels."""
    outputs, wanted = (
        [(program or region.program).outputs[at] for at in chosen],
        [x for x in tensors if x.requires_grad],
    )
    if program is None or axis is None:
        runner = Region(program, region.setting._replace(builds_kernels=False)) if program else region
        results = runner(tensors, symbols)
        found = [_sampled(results[at], x, axis, symbols) for at, x in zip(chosen, outputs, strict=True)]
        return [*found, *gradients(found, wanted)]
    pieces, totals, start = [], [torch.zeros_like(x) for x in wanted], 0
    count, buffers = sum(map(len, sample(axis, symbols))), dict(zip(program.inputs, tensors, strict=True))
    for window in sample(axis, symbols):
        interpreter = Interpreter(buffers, symbols, region.device, {axis: window})
        values = zip(outputs, interpreter.run([x.value for x in outputs]), strict=True)
        found = [
            y.along(_axes(x, axis)).expand(interpreter.shape(_axes(x, axis))).to(x.buffer.dtype) for x, y in values
        ]

        def given(x: Tensor, at: int, start: int = start) -> Tensor:
            return cotangent(x.new_empty(count, *x.shape[1:]), at)[start : start + len(x)]

        totals = [a + b for a, b in zip(totals, gradients(found, wanted, given), strict=True)]
        pieces.append([x.detach() for x in found])
        start += len(window)
    return [*map(torch.cat, zip(*pieces, strict=True)), *totals]


def _axes(output: Output, first: Axis) -> Sequence[Axis]:
    return (first, *(axis for axis in output.axes if axis is not first))


def _sampled(tensor: Tensor, output: Output, axis: Axis | None, symbols: Symbols) -> Tensor:
    if axis is None:
        return tensor
    by_axis = tensor.reshape([evaluate(x.size, symbols) for x in output.axes]).movedim(output.axes.index(axis), 0)
    return by_axis[[at for window in sample(axis, symbols) for at in window]]
