"""The choice among compiled GPU kernels, on made-up machine code."""

import functools
import types

import pytest
from backends import CARDS

from softfuse.plan.hopper import Pipeline
from softfuse.runtime import hopper, spills
from softfuse.runtime.spills import Spills, cheapest, first_with_few_spills, spills_of


@pytest.fixture(autouse=True)
def binaries_are_their_dumps(monkeypatch):
    monkeypatch.setattr(spills, "dumped", lambda compiled, option: compiled[option != "--dump-resource-usage"])


def binary(stack, in_loop, others=0):
    """A loop over tiles inside another, a spill between the two, and a wait that returns from out of line."""
    body = ["HGMMA.64x64x16 R24", *["LDL R2, [R1]"] * in_loop, *["FADD R3, R3, R2"] * others]
    code = ["STL [R1], R0", *body, "@P0 BRA 0x10", "@!P1 BRA 0x0", "EXIT"]
    return f"STACK:{stack}", "\n".join(f"/*{16 * at:04x}*/ {x} ;" for at, x in enumerate([*code, "BRA 0x10"]))


def test_only_the_innermost_loop_counts():
    assert spills_of(binary(24, 3)) == Spills(3, 24)


@pytest.mark.parametrize("leaving", ["@!P0 CALL.REL.NOINC 0x50", "@!P0 BRA 0x50"])
def test_a_loop_that_is_left_before_its_end(leaving):
    code = ["STL [R1], R0", "HMMA.16816 R8", "LDL R2, [R1]", leaving, "BRA 0x10", "LDL R2, [R1]", "EXIT", "BRA 0x0"]
    assert spills_of(("STACK:8", "\n".join(f"/*{16 * at:04x}*/ {x} ;" for at, x in enumerate(code)))) == Spills(1, 8)


@pytest.mark.parametrize("code", ["/*0000*/ EXIT ;", "/*0000*/ STL [R1+0x18], R4 ; /*0010*/ LDL R2, [R15+0x18] ;"])
def test_an_unused_frame_or_the_array_of_a_sine_is_no_spill(code):
    assert spills_of(("STACK:32", code)) == Spills(0, 0)


@pytest.mark.parametrize(
    ("tiles", "chosen", "compiled"),
    [
        ([[(0, 0), (0, 0)], [(0, 0)]], (0, 0), 1),
        ([[(16, 0), (0, 0)], [(0, 0)]], (0, 1), 2),
        ([[(48, 2)], [(0, 0)]], (0, 0), 1),
        ([[(48, 30)], [(400, 0)], [(16, 1)], [(0, 0)]], (2, 0), 3),
        ([[(400, 0)], [(48, 30)], [(48, 20)]], (2, 0), 3),
    ],
)
def test_a_few_spills_do_not_cost_a_smaller_tile(tiles, chosen, compiled):
    built = []

    def ways(tile):
        for way, spilled in enumerate(tiles[tile]):
            built.append((tile, way))
            yield built[-1], binary(*spilled)

    assert first_with_few_spills(map(ways, range(len(tiles))))[1] == chosen
    assert len(built) == compiled


def test_products_that_wait_one_by_one_lose_to_a_later_way():
    def products(*ends):
        return "STACK:0", "".join(f"/*{16 * at:04x}*/ HGMMA.64x64x16 R24{x} ;" for at, x in enumerate(ends * 8))

    ways = [("serial", products(", gsb0", ", gsb0"))], [("grouped", products("", ", gsb0"))]
    assert first_with_few_spills(ways)[1] == "grouped"
    assert first_with_few_spills(ways[:1])[1] == "serial"


def test_a_share_of_registers_that_cannot_help_is_not_compiled():
    class Backend(hopper.HopperBackend):
        card = CARDS[90]

        def compile(self, shape, pipeline, binding, buffers):
            built.append((pipeline.reason, pipeline.registers[0]))
            return Binary(binary(*spilled[pipeline.reason]))

    built = []
    spilled = {"far": (168, 58), "nearer": (104, 30), "near": (72, 38), "producer": (16, 0), "edge": (8, 1)}
    shares = ((232, 40), (224, 56), (240, 24))
    choices = [Pipeline({}, "", 2, share, False, (), kind) for kind in spilled for share in shares]
    backend = Backend(types.SimpleNamespace(shared=()), None)
    backend.first_that_fits(None, choices[:-3], None, None)
    backend.first_that_fits(None, choices[-3:], None, None)
    tried = [[count for name, count in built if name == kind] for kind in spilled]
    assert tried == [[232], [232, 224], [232, 224, 240], [232, 224], [232, 224]]


class Binary(tuple):
    metadata = types.SimpleNamespace(num_warps=8, shared=100_000)


@pytest.mark.parametrize(
    ("tiles", "chosen", "compiled"),
    [
        ([(1, 0, 0), (2, 0, 0)], 0, 1),
        ([None, (2, 0, 0), (4, 0, 0)], 1, 2),
        ([(1, 200, 30), (2, 0, 0), (4, 0, 0)], 0, 2),
        ([(1, 200, 150), (2, 0, 0), (4, 0, 0)], 1, 2),
        ([(1, 900, 30), (2, 0, 0)], 1, 2),  # which L1 does not hold
        ([(1, 900, 400), (64, 0, 0)], 0, 1),
        ([None], None, 1),
    ],
)
def test_many_spills_cost_less_than_a_tiny_tile(tiles, chosen, compiled):
    """A tile has its steps for a score, its stack, and its spills in a loop of 300 other instructions."""
    built = []

    def compile_it(at):
        built.append(at)
        return tiles[at] and Binary(binary(*tiles[at][1:], others=300))

    ways = [(at, tile[0] if tile else 1, functools.partial(compile_it, at)) for at, tile in enumerate(tiles)]
    assert cheapest(ways, 227 * 1024) == chosen
    assert len(built) == compiled


def test_a_tile_is_chosen_even_without_a_disassembler():
    assert cheapest([(at, 1 + at, lambda: Binary(("STACK:400", ""))) for at in range(2)], 227 * 1024) == 0
