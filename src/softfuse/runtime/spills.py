"""Chooses among compiled GPU kernels by what they spill. That is read from the binary, so it needs no GPU."""

from __future__ import annotations

import functools
import os
import re
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

Choice = TypeVar("Choice")

MOST_BYTES = 128  # a thread; a block's then still fit what shared memory leaves of L1
_FEW_INSTRUCTIONS = 8  # of the hundreds that a tile takes; a smaller tile would cost more
_NEXT_TO_NONE = 1  # which is mostly in the branch for edges, and not worth more compilations
_ARRAY_BYTES = 32  # in which a sine reduces a huge argument, whatever the tile
_SHORTEST_STEP = 200  # instructions, of addresses, copies and barriers
# What a spill costs in instructions, of which 4 are issued in a cycle. L1 moves its 128 bytes in 1 cycle, and L2 in 4.
_IN_L1, _IN_L2 = 4, 16
_LEAST_L1 = 28 * 1024  # what is left when a block takes all the shared memory that it may


class Spills(NamedTuple):
    in_loop: int  # instructions, in the worst loop over tiles
    bytes: int

    @property
    def are_few(self) -> bool:
        return self.in_loop <= _FEW_INSTRUCTIONS and self.bytes <= MOST_BYTES

    @property
    def spare_the_loop(self) -> bool:
        return self.are_few and self.in_loop <= _NEXT_TO_NONE

    @property
    def lacking(self) -> int:
        """An estimate of the registers that would leave few: one more has freed up to two places on the stack."""
        places = self.bytes // 4 - _FEW_INSTRUCTIONS
        return max(1, -(-places // 2)) if self.in_loop > _FEW_INSTRUCTIONS else 0


def first_with_few_spills(tiles: Iterable[Iterable[tuple[Choice, Any]]]) -> tuple[Spills, Choice] | None:
    """Or else the one that spills least. Each tile, best first, has some ways to build it, each with its binary."""
    found: list[tuple[Spills, Choice]] = []
    for ways in tiles:
        for choice, compiled in ways:
            found.append((spills_and_waits(compiled), choice))
            if not any(found[-1][0]):
                break
        if any(spills.are_few for spills, _ in found):
            break
    return min(found, key=lambda pair: (pair[0].bytes > MOST_BYTES, pair[0]), default=None)


def cheapest(tiles: Iterable[tuple[Choice, float, Callable[[], Any]]], shared_bytes: int) -> Choice | None:
    """Each tile, best first, has its loop steps for a score, and a way to its binary, or to None if it cannot run.

    The first with few spills ends the search. A larger one may still win: many spills cost less than a tiny tile.
    """
    found: list[tuple[float, Choice]] = []
    for choice, steps, compile_it in tiles:
        if any(cost <= steps * _SHORTEST_STEP for cost, _ in found) or not (compiled := compile_it()):
            continue
        if (is_last := spills_of(compiled).are_few) and not found:
            return choice
        found.append((steps * _cost_of_a_step(compiled, shared_bytes), choice))
        if is_last:
            break
    return min(found, key=lambda pair: pair[0])[1] if found else None


def _cost_of_a_step(compiled: Any, shared_bytes: int) -> float:
    """In instructions, on average over the tile loops."""
    code, threads = instructions(compiled), 32 * compiled.metadata.num_warps
    fits_l1 = spills_of(compiled).bytes * threads + compiled.metadata.shared <= shared_bytes + _LEAST_L1
    costs = {at: (_IN_L1 if fits_l1 else _IN_L2) if _is_local(text) else 1 for at, text in code.items()}
    loops = tile_loops(code) or [range(max(code, default=0) + 1)]
    return statistics.mean(sum(x for at, x in costs.items() if at in loop) for loop in loops)


def instructions(compiled: Any) -> dict[int, str]:
    """The machine instruction at each address."""
    return {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]+)\*/([^;]*);", dumped(compiled, "-sass"))}


def _is_local(instruction: str) -> bool:
    return bool(re.search(r"\b(LDL|STL)\b", instruction))


def spills_of(compiled: Any) -> Spills:
    if not (stack := sum(map(int, re.findall(r"STACK:(\d+)", dumped(compiled, "--dump-resource-usage"))))):
        return Spills(0, 0)
    code = instructions(compiled)
    local = [at for at, text in code.items() if _is_local(text)]
    has_array = any(not re.search(r"\[R1\b", code[at]) for at in local)  # a spill has a fixed place
    if (code and not local) or (has_array and stack <= _ARRAY_BYTES):
        return Spills(0, 0)
    return Spills(max((sum(at in loop for at in local) for loop in tile_loops(code)), default=len(local)), stack)


def spills_and_waits(compiled: Any) -> Spills:
    """A forced wait counts as a spill."""
    spills = spills_of(compiled)
    return spills._replace(in_loop=spills.in_loop + forced_waits(compiled))


def forced_waits(compiled: Any) -> int:
    """Short of registers, ptxas may spill nothing, and instead wait for each instruction of each product."""
    products = [text for text in instructions(compiled).values() if "HGMMA" in text]
    return len(products) * all("gsb0" in text for text in products)


def tile_loops(code: dict[int, str]) -> list[range]:
    """The addresses of the innermost loops that multiply matrices. A loop ends in a conditional branch back."""

    def is_conditional(at: int) -> bool:
        """For Ampere, a long loop is left by a conditional call past its branch."""
        return bool(re.search(r"\bU?P\d", code[at]) or re.search(rf"P\d CALL.* {at + 16:#x}", code.get(at - 16, "")))

    products = [at for at, text in code.items() if "MMA" in text]
    branches = {at: range(int(text.rpartition("0x")[2], 16), at + 1) for at, text in code.items() if "BRA" in text}
    loops = [loop for at, loop in branches.items() if is_conditional(at) and any(x in loop for x in products)]
    # Or it is left in the middle. Later branches back are returns from rare code, such as a wait.
    for product in products:
        if not any(product in loop for loop in loops):
            loops += [loop for loop in branches.values() if product in loop][:1]
    return [x for x in loops if not any(y != x and x.start <= y.start and y.stop <= x.stop for y in loops)]


@functools.lru_cache(16)
def dumped(compiled: Any, option: str) -> str:
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, cubin.name]
        beside = os.environ | {"NVDISASM_PATH": os.path.dirname(command[0])}
        return subprocess.run(command, capture_output=True, text=True, env=beside).stdout
