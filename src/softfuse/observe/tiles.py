"""Which tiles a sweep runs on given inputs, and a picture of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from softfuse.ir.axes import Axis, Symbols, evaluate
from softfuse.ir.interpret import Interpreter
from softfuse.ir.nodes import Buffer, const, index
from softfuse.ir.transform import replace
from softfuse.plan.skipping import DEAD, FULL, PARTIAL, plan_skipping
from softfuse.plan.sweep import Sweep
from softfuse.runtime.region import Variant
from softfuse.runtime.summaries import summarised

BLOCK = 64
_WIDEST_PICTURE, _MOST_ROWS = 32, 128
_SIGNS = {DEAD: ".", PARTIAL: "+", FULL: "#"}


def tile_kinds(sweep: Sweep, buffers: Mapping[Buffer, Tensor], symbols: Symbols, device: torch.device) -> Tensor | None:
    """[batch, block of rows, block of columns], or None if no tile differs. Very many rows are sampled evenly.

    Tiles that a second pass may have to repair count as dead.
    """
    blocks: dict[Axis, int] = {sweep.rows: BLOCK, sweep.columns: BLOCK}
    skipping = plan_skipping(sweep, blocks)
    if skipping is None:
        return None
    first_pass = {index(skipping.passes): const(0)} if skipping.passes else {}
    (kind,) = replace([skipping.kind], first_pass)
    buffers = summarised(skipping.summaries, blocks, buffers, symbols, device)
    rows, axes = evaluate(sweep.rows.size, symbols), (*sweep.batch, *sweep.streamed[:-1], skipping.tiles)
    starts = range(0, rows, BLOCK)
    lines = []
    for start in starts[:: -(-len(starts) // _MOST_ROWS)]:
        interpreter = Interpreter(buffers, symbols, device, {sweep.rows: range(start, min(start + BLOCK, rows))})
        shape = interpreter.shape(axes)
        lines.append(interpreter.run([kind])[0].along(axes).expand(shape).reshape(-1, shape[-1]))
    return torch.stack(lines, 1).cpu()


def sweep_tiles(
    variant: Variant, tensors: Sequence[Tensor], symbols: Symbols, backward: bool = False
) -> dict[Sweep, Tensor]:
    """Runs the region, since a later sweep's tiles may depend on an earlier one's results."""
    buffers, device = dict(zip(variant.region.inputs, tensors, strict=True)), variant.region.device
    with torch.no_grad():
        results = variant.forward(buffers, symbols, keep=True)
        if backward:
            buffers.update({buffer: torch.ones_like(results[at]) for at, buffer in variant.cotangents.items()})
            variant.backward().executable(buffers, symbols, keep=True)
        sweeps = [*variant.forward.sweeps, *(variant.backward().executable.sweeps if backward else ())]
        return {sweep: kinds for sweep in sweeps if (kinds := tile_kinds(sweep, buffers, symbols, device)) is not None}


def picture(sweep: Sweep, kinds: Tensor) -> list[str]:
    share = float((kinds != DEAD).float().mean())
    legend = ", ".join(
        f"{_SIGNS[kind]} {name}" for kind, name in ((FULL, "full"), (PARTIAL, "masked"), (DEAD, "skipped"))
    )
    first = "; the first of the batch is drawn" if len(kinds) > 1 else ""
    lines = [f"{share:.0%} of {BLOCK} x {BLOCK} tiles are live ({legend}{first}):"]
    tall, wide = (-(-count // _WIDEST_PICTURE) for count in kinds.shape[1:])
    for band in kinds[0].split(tall):
        cells = (cell.unique().tolist() for cell in band.split(wide, 1))
        lines.append("  " + "".join(_SIGNS[cell[0] if len(cell) == 1 else PARTIAL] for cell in cells))
    skipping = plan_skipping(sweep, {sweep.rows: BLOCK, sweep.columns: BLOCK})
    return lines + ["A second pass runs the skipped tiles of rows that found no real score."] * bool(
        skipping and skipping.passes
    )
