"""A region as it is called from the graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from softfuse.ir.axes import Size
from softfuse.ir.program import Program
from softfuse.observe import recording
from softfuse.runtime.launch import Setting
from softfuse.runtime.region import Region


class RequirementFailed(Exception):
    """An index was out of range or a divisor was 0. Eager is then run, to raise in its own words."""


class RegionCall:
    """With `checks`, the program's last output says whether a requirement failed, and is not returned.

    `avoided` has the bytes of each large tensor that eager would allocate.
    """

    calls = 0
    moves = False  # whether some input may be on another device: PyTorch lets a CPU scalar meet any tensor

    def __init__(
        self,
        program: Program,
        symbols: Sequence[Any],
        setting: Setting,
        checks: bool,
        place: str,
        avoided: Sequence[Size],
    ) -> None:
        self.symbols, self.place, self.avoided = symbols, place, avoided
        self.region = Region(program, setting, self.check if checks else None)

    def __call__(self, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Sequence[Tensor]:
        RegionCall.calls += 1
        if self.moves:
            tensors = [x.to(self.region.device) for x in tensors]
        symbols = dict(zip(self.symbols, numbers, strict=True)) if self.symbols else {}
        recording.note(self, tensors, symbols, torch.is_grad_enabled())
        return self.region(tensors, symbols)

    def check(self, results: list[Tensor]) -> None:
        failed = results[len(self.region.program.outputs) - 1].any()
        if failed.device.type != "cpu":
            torch._assert_async(~failed, f"{self.place}: an index is out of range, or a divisor is 0")
        elif failed:
            raise RequirementFailed(self.place)
