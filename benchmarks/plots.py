"""Speed-ups against the length: a row for each program, and a column for each mode and head size."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from programs import Shape
from tables import setting


class Point(NamedTuple):
    program: str
    mode: str
    shape: Shape
    rival: str
    speed_up: float


def draw(points: Sequence[Point], tokens: int | None, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = list(dict.fromkeys(x.program for x in points))
    columns = sorted({(x.mode, x.shape.dim) for x in points})
    rivals, lengths = sorted({x.rival for x in points}), sorted({x.shape.length for x in points})
    figure = Figure((max(9, 2.8 * len(columns)), 1 + 2.1 * len(rows)), layout="constrained")
    grid, lines = figure.subplots(len(rows), len(columns), sharex=True, sharey="row", squeeze=False), {}
    for program, panels in zip(rows, grid, strict=True):
        for (mode, dim), panel in zip(columns, panels, strict=True):
            here = [x for x in points if (x.program, x.mode, x.shape.dim) == (program, mode, dim)]
            for at, rival in enumerate(rivals):
                if line := sorted((x.shape.length, x.speed_up) for x in here if x.rival == rival):
                    (lines[rival],) = panel.plot(*zip(*line, strict=True), color=f"C{at}", marker="os^vDP"[at])
            panel.axhline(1, color="gray", linewidth=0.8)
            panel.set_title(f"{program}, {mode}, head size {dim}", fontsize="small")
            panel.set_xscale("log", base=2)
            panel.set_xticks(lengths, [f"{n // 1024}k" if n % 1024 == 0 else str(n) for n in lengths])
        panels[0].set(ylabel="softfuse's speed-up", ylim=(0, 1.1 * panels[0].get_ylim()[1]))
    shape = points[0].shape
    batch = f"{tokens} tokens a batch" if tokens else f"batch {shape.batch}"
    figure.suptitle(f"{setting(shape)}, {shape.heads} heads, {batch}", fontsize="medium", wrap=True)
    figure.supxlabel("length", fontsize="medium")
    figure.legend(lines.values(), lines, title="over", loc="outside right center")
    figure.savefig(path)
