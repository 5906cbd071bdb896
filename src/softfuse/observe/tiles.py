"""Which tiles a sweep runs on given inputs, and a picture of them."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import Tensor

from softfuse.ir.axes import Axis, Size, Symbols, evaluate, is_symbolic
from softfuse.ir.interpret import Interpreter, run_program
from softfuse.ir.nodes import Buffer, const, index
from softfuse.ir.program import Program
from softfuse.ir.transform import replace, walk
from softfuse.observe.pages import Tiles
from softfuse.plan.skipping import DEAD, FULL, PARTIAL, plan_skipping
from softfuse.plan.sweep import Sweep
from softfuse.runtime.executable import Executable
from softfuse.runtime.summaries import summariser

BLOCK = 64
ABOUT = "About "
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
    buffers = summariser(skipping.summaries, blocks, symbols, device)(buffers)
    rows, axes = evaluate(sweep.rows.size, symbols), (*sweep.batch, *sweep.streamed[:-1], skipping.tiles)
    starts = range(0, rows, BLOCK)
    lines = []
    for start in starts[:: -(-len(starts) // _MOST_ROWS)]:
        interpreter = Interpreter(buffers, symbols, device, {sweep.rows: range(start, min(start + BLOCK, rows))})
        shape = interpreter.shape(axes)
        lines.append(interpreter.run([kind])[0].along(axes).expand(shape).reshape(-1, shape[-1]))
    return torch.stack(lines, 1).cpu()


class _NoData(Exception):
    pass


class TileSurvey(dict):
    """The buffers of a pass, found without running a sweep, and only as far as its masks need them.

    What a sweep would compute is guessed. So are the `guessed` inputs, and on the meta device a product's operands.
    """

    def __init__(
        self,
        executable: Executable,
        sources: Mapping[Buffer, Callable[[], Tensor]],
        guessed: Container[Buffer],
        symbols: Symbols,
    ) -> None:
        super().__init__()
        self.steps, self.sources, self.guessed, self.symbols = executable.steps, sources, guessed, symbols
        self.is_meta, self.is_exact = executable.device.type == "meta", True
        self.in_pytorch = executable.in_pytorch.is_set()
        self.device = torch.device("cpu") if self.is_meta else executable.device
        sides = (side for sweep in executable.sweeps for x in sweep.products for side in (x.left, x.right))
        self.operands = {side.attr for side in sides if side.op == "load" and not side.is_large}

    def __missing__(self, buffer: Buffer) -> Tensor:
        if self.is_meta and buffer in self.operands:
            return self.guess(buffer, 0)
        if buffer in self.sources:
            if self.is_meta:
                raise _NoData(buffer.name)
            self.is_exact &= buffer not in self.guessed
            return self.setdefault(buffer, self.sources[buffer]().detach().to(self.device))
        for step in self.steps:
            if isinstance(step, Program) and (output := next((x for x in step.outputs if x.buffer is buffer), None)):
                return run_program(Program((output,)), self, self.symbols, self.device)[0]
        return self.guess(buffer, 1)

    def guess(self, buffer: Buffer, number: int) -> Tensor:
        self.is_exact = False
        shape = [evaluate(size, self.symbols) if _is_known(size, self.symbols) else 1 for size in buffer.shape]
        return torch.full((), number, dtype=buffer.dtype, device=self.device).expand(shape)

    def picture(self, sweep: Sweep) -> list[Any]:
        in_chunks = sweep.needs_pytorch or self.in_pytorch
        skipping = None if in_chunks else plan_skipping(sweep, {sweep.rows: BLOCK, sweep.columns: BLOCK})
        if skipping is None:
            return ["Every tile is live."]
        needed = [skipping.kind, *(summary.value for summary in skipping.summaries)]
        summaries = {summary.buffer for summary in skipping.summaries}
        try:
            with torch.no_grad():
                buffers = {x.attr: self[x.attr] for x in walk(needed) if x.op == "load" and x.attr not in summaries}
                kinds = tile_kinds(sweep, buffers, {**self.symbols, sweep.part.size: 1}, self.device)
        except _NoData as name:
            return [f"Which tiles are live depends on the data in `{name}`."]
        assert kinds is not None
        if (kinds == FULL).all():
            return ["Every tile is live."]
        share = f"{'' if self.is_exact else ABOUT}{float((kinds != DEAD).float().mean()):.0%}"
        tall, wide = (-(-count // _WIDEST_PICTURE) for count in kinds.shape[1:])
        bands = ((cell.unique().tolist() for cell in band.split(wide, 1)) for band in kinds[0].split(tall))
        rows = ["".join(_SIGNS[cell[0] if len(cell) == 1 else PARTIAL] for cell in band) for band in bands]
        first = "; the first of the batch is drawn" * (len(kinds) > 1)
        second = ["A second pass runs the skipped tiles of rows that found no real score."] * bool(skipping.passes)
        return [Tiles(f"{share} of {BLOCK} x {BLOCK} tiles are live", rows, first), *second]


def _is_known(size: Size, symbols: Symbols) -> bool:
    return not is_symbolic(size) or size.free_symbols <= symbols.keys()
