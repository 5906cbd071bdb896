"""A pooled heat map of a matrix that is never stored."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor

from softfuse.errors import Unsupported
from softfuse.frontend.values import Value
from softfuse.ir.axes import Axis
from softfuse.ir.nodes import FLOAT, Node, cast, const, index, position, reduce, sum_over
from softfuse.observe.formulas import SMALL, Formula

_POOLS: dict[str, Any] = {"max": torch.amax, "min": torch.amin, "mean": torch.mean}
# Positive values that span more than this are drawn on a logarithmic scale, which ends at the second ratio.
_LINEAR_RANGE, _LOGARITHMIC_RANGE = 30, 1e6


def heat_map(formula: Formula, name: str, index: Sequence[Any], pool: str, size: int, ax: Any) -> Any:
    try:
        from matplotlib import colormaps, colors, pyplot
    except ImportError:
        raise ImportError("plot() needs matplotlib. Install it with `pip install 'softfuse[plot]'`.") from None
    batch, rows, columns = _view(formula.shape, index)
    cells = pooled(formula, batch, rows, columns, pool, size).cpu()
    finite = cells[cells.isfinite()]
    low, high = (float(finite.min()), float(finite.max())) if finite.numel() else (0.0, 1.0)
    least = float(finite[finite > 0].min()) if (finite > 0).any() else high
    blank, norm, scheme = cells.isinf() & (cells < 0), colors.Normalize(low, high), "viridis"
    if low >= 0 and high > least * _LINEAR_RANGE:
        blank, norm = blank | (cells == 0), colors.LogNorm(max(least, high / _LOGARITHMIC_RANGE), high)
    elif low < 0 < high:
        norm, scheme = colors.CenteredNorm(halfrange=max(-low, high)), "coolwarm"
    ax = ax or pyplot.subplots(layout="constrained")[1]
    tall, wide = (-(-len(span) // size) * span.step for span in (rows, columns))
    left, top = columns.start - 0.5, rows.start - 0.5
    where = {"extent": (left, left + wide * cells.shape[1], top + tall * len(cells), top), "interpolation": "nearest"}
    image = ax.imshow(cells.masked_fill(blank, torch.nan).numpy(), colormaps[scheme], norm, aspect="auto", **where)
    if (broken := cells.isnan() | (cells == torch.inf)).any():
        ax.imshow(
            torch.where(broken, 1.0, torch.nan).numpy(), colors.ListedColormap(["magenta"]), aspect="auto", **where
        )
    ax.set(xlim=(left, left + len(columns) * columns.step), ylim=(top + len(rows) * rows.step, top))
    ax.set(xlabel="column", ylabel="row")
    ax.set_title(f"{name}{list(batch) or ''}{', NaN or +inf in magenta' * bool(broken.any())}", parse_math=False)
    ax.figure.colorbar(image, ax=ax, label=f"{pool} of {tall} x {wide}" if tall * wide > 1 else "")
    return ax


def _view(shape: torch.Size, index: Sequence[Any]) -> tuple[list[int], range, range]:
    batch, zoom = index[: max(0, len(shape) - 2)], index[max(0, len(shape) - 2) :]
    if len(shape) < 2 or len(zoom) > 2 or [isinstance(x, slice) for x in index] != [0] * len(batch) + [1] * len(zoom):
        raise IndexError(f"plot() of shape {list(shape)} takes a number for each batch dimension, then two slices")
    rows, columns = (range(size)[at] for size, at in zip(shape[-2:], (*zoom, slice(None), slice(None)), strict=False))
    if not rows or not columns or rows.step < 0 or columns.step < 0:
        raise IndexError("plot() needs at least one row and one column, in rising order")
    if not all(-size <= at < size for size, at in zip(shape, batch, strict=False)):
        raise IndexError(f"plot() of shape {list(shape)} has no batch position {list(batch)}")
    places = zip(shape[:-2], (*batch, *[0] * len(shape)), strict=False)
    return [range(size)[operator.index(at)] for size, at in places], rows, columns


def pooled(formula: Formula, batch: Sequence[int], rows: range, columns: range, pool: str, size: int) -> Tensor:
    if pool not in _POOLS or size < 1:
        raise ValueError(f"pool must be one of {', '.join(map(repr, _POOLS))}, and size at least 1")
    for dim, at in enumerate(batch):
        formula = formula.part(dim, range(at, at + 1))
    formula = replace(formula, value=formula.value.with_dims(formula.value.dims[-2:]))
    tall, wide = -(-len(rows) // size), -(-len(columns) // size)
    whole = len(rows) // tall * tall
    try:
        lines = _lines(formula, rows[:whole], tall, max(1, SMALL // formula.shape[1]), pool)
    except Unsupported:  # a running sum down the rows can start anywhere, but only at one place
        lines = _lines(formula, rows[:whole], tall, 1, pool)
    if rest := rows[whole:]:
        lines = [*lines, *_lines(formula, rest, len(rest), 1, pool)]
    return torch.cat([_across(x()[:, columns.start : columns.stop : columns.step], wide, pool) for x in lines])


def _across(lines: Tensor, wide: int, pool: str) -> Tensor:
    return torch.stack([_POOLS[pool](cell, 1) for cell in lines.split(wide, 1)], 1)


def _lines(formula: Formula, rows: range, tall: int, together: int, pool: str) -> list[Any]:
    """Functions that each pool some bands of `tall` rows into one line a band. They share one kernel."""
    start, functions, lines = sympy.Dummy("start", integer=True), {}, []
    for first in range(0, len(rows), tall * together):
        count = min(together, (len(rows) - first) // tall)
        if count not in functions:
            functions[count] = _bands(formula, const(start), rows.step, count, tall, pool).function()
        lines.append(lambda run=functions[count], row=rows[first]: run({start: row}))
    return lines


def _bands(formula: Formula, start: Node, step: int, count: int, tall: int, pool: str) -> Formula:
    within, bands = Axis(tall, tall, long=True), (Axis(count, count),) * (count > 1)
    value = formula.at(0, start + (position(bands) * tall + index(within)) * step, (*bands, within)).value
    x = cast(value.expr, FLOAT)
    if within in x.axes:
        x = -x if pool == "min" else x
        x = sum_over(x, [within]) / tall if pool == "mean" else reduce("max", x, [within])
        x = -x if pool == "min" else x
    return replace(formula, value=Value(x, (bands, value.dims[1]), FLOAT))
