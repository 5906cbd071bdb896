"""The machine code of the Gluon kernels. Run by test_triton.py, once with each Triton."""

import math
import re
from unittest import mock

import pytest
import torch
from backends import CARDS, gluon_compiler, running_on
from hopper_cases import (
    added_mask,
    expanded,
    given_mask,
    latent_and_rotary,
    one_key_head,
    routines,
    sinks_by_hand,
    upcast_scores,
)
from machine_code import asynchronous_steps, full_tile, kinds_of_tile
from oracle import leaves, step
from programs import PROGRAMS, Shape
from table_cases import looked_up

import softfuse
from softfuse.plan.hopper import ATOMIC, IN_TURN, OVERLAPPED
from softfuse.runtime import hardware, hopper
from softfuse.runtime.spills import dumped, instructions, spills_of, tile_loops

pytestmark = pytest.mark.skipif(hardware.triton_release() not in hardware.TRITONS, reason="Gluon is not used")

CASES = [(name, 128, torch.bfloat16) for name, program in PROGRAMS.items() if program.group == "score"]
CASES += [("causal", dim, torch.bfloat16) for dim in (64, 256)] + [("given_mask", 128, torch.bfloat16)]
OTHERS = {"given_mask": lambda dim: given_mask(256, dim), "expanded": expanded, "split_heads": one_key_head}
OTHERS |= {"routines": routines, "two_products": latent_and_rotary, "sinks_by_hand": sinks_by_hand}
OTHERS |= {"upcast_scores": upcast_scores, "added_mask": lambda dim: added_mask(256, dim)}
OTHERS |= {"unaligned_mask": lambda dim: given_mask(251, dim)}
THOROUGH = [("causal", 96, torch.bfloat16), ("plain", 128, torch.float16), ("sinks_by_hand", 128, torch.bfloat16)]
THOROUGH += [("upcast_scores", 128, torch.bfloat16), ("causal", 100, torch.bfloat16)]
THOROUGH += [("added_mask", 128, torch.bfloat16), ("unaligned_mask", 128, torch.bfloat16)]
THOROUGH += [("causal", 192, torch.bfloat16)]  # `wide_keys` has a head in pieces too
# The last spills unless it is sliced.
THOROUGH += [
    (name, 128, torch.bfloat16) for name in ("expanded", "split_heads", "routines", "two_products", "retention")
]
CASES += [pytest.param(*x, marks=pytest.mark.thorough) for x in THOROUGH]
# The most loads from memory that a kernel may have. A thread has 64 scores in each kind of tile. There are two
# consumers, and each has its first tile apart.
LOADS = {"given_mask": 16, "evoformer": 32, "relative_bias": 8 * 36}
# The most that a full causal tile may have, and a masked one. Another for each score adds 64 forward, and 32 backward.
INSTRUCTIONS = {
    "3.6": {OVERLAPPED: (500, 640), ATOMIC: (420, 500)},
    "3.9": {OVERLAPPED: (520, 660), ATOMIC: (470, 535)},
}
MASKED_FORWARD = {"evoformer": 900, "added_mask": 1040}  # the same, under a loaded bias
USUAL = [OVERLAPPED, ATOMIC]
SKELETONS = {
    ("wide_keys", 128): [*USUAL, OVERLAPPED],
    ("two_products", 128): [*USUAL, OVERLAPPED],
    ("causal", 192): [*USUAL, OVERLAPPED],
    ("causal", 256): [OVERLAPPED, IN_TURN, IN_TURN, OVERLAPPED],
}
# The most that a kernel may spill with each Triton: instructions in its tile loop, and bytes.
# For any other, Triton 3.9 may keep a few numbers on the stack from task to task, such as the thread's own.
USUAL_SPILLS = {"3.6": (0, 0), "3.9": (0, 40)}
SPILLS = {
    "3.6": {  # all in the producer
        ("grouped_query", 128, ATOMIC): (0, 8),
        ("added_mask", 128, ATOMIC): (0, 16),
        ("upcast_scores", 128, ATOMIC): (0, 8),
    },
    "3.9": {
        ("causal", 256, OVERLAPPED): (1, 24),
        ("documents", 128, ATOMIC): (1, 24),
        ("grouped_query", 128, ATOMIC): (1, 24),
        ("relative_bias", 128, ATOMIC): (3, 16),
        ("softcap", 128, ATOMIC): (1, 8),
        ("additive_padding", 128, ATOMIC): (1, 16),
        ("added_mask", 128, OVERLAPPED): (2, 40),
        ("added_mask", 128, ATOMIC): (1, 24),
        ("neighbourhood", 128, ATOMIC): (1, 24),
        ("forgetting", 128, ATOMIC): (3, 56),
        ("upcast_scores", 128, ATOMIC): (5, 64),
        ("retention", 128, ATOMIC): (3, 24),
        ("unaligned_mask", 128, OVERLAPPED): (5, 32),
        ("unaligned_mask", 128, ATOMIC): (2, 48),
    },
}


def order(name, sweep, pipeline):
    """A product that ptxas had serialised would be followed at once by a wait for 0."""

    def pieces(products):
        return [pipeline.blocks[x.feature].bit_count() * x.limbs for x in products]

    scores = pieces(x for x in sweep.products if not x.depth.long)
    sums = pieces(x for x in sweep.products if x.depth.long)
    first, last, running = "P" * sum(scores), "P" * sum(sums), min(scores + sums)
    if name == "retention":  # which has no exponentials
        return f"{first}0+{first}{last}1+0{last}0" if pipeline.skeleton == OVERLAPPED else f"{first}0+{last}10"
    if pipeline.skeleton == OVERLAPPED:  # whose first tile multiplies no weights
        return f"{first}(0E+)+{first}{last}({running}E+)+0{last}0"
    # Each kind of tile has its own first wait, or shares one. A cap has exponentials after both waits.
    work = f"({running}E(0E)+)+" if name == "softcap" else f"({running}?E0)+"
    work = "0E" if name == "routines" else work  # whose gradient needs the scores themselves
    work = f"(0E)*{running}E0(0E)*" if pipeline.deferred else work  # a mask is loaded after both waits
    owned = [x for x in sweep.products if x.depth is sweep.columns]
    during_atomics = sum(pieces(x for x in owned if x.left is owned[-1].left)) if pipeline.skeleton == ATOMIC else ""
    return f"{first}{work}{last}{during_atomics}0"


@pytest.mark.parametrize(("name", "dim", "dtype"), CASES, ids=str)
def test_machine_code(name, dim, dtype):
    binaries, program, shape = [], PROGRAMS.get(name), Shape(2, 8, 256, dim, dtype)
    function, args = (program.fn, program.inputs(shape)) if program else OTHERS[name](dim)
    with running_on(gluon_compiler(binaries)):
        step(softfuse.fuse(function, strict=True), leaves(args))
    assert [pipeline.skeleton for _, pipeline, _ in binaries] == SKELETONS.get((name, dim), USUAL)
    for sweep, pipeline, binary in binaries:
        code = dumped(binary, "-sass")
        assert binary.metadata.shared <= CARDS[90].shared_bytes
        assert re.fullmatch(f"({order(name, sweep, pipeline)})+", asynchronous_steps(code))
        assert not any("BRX" in x for x in full_tile(binary))
        assert "USETMAXREG" in code and "UTMALDG" in code
        if (name, dim) == ("causal", 128):
            (full, masked, _), most = kinds_of_tile(binary), INSTRUCTIONS[hardware.triton_release()][pipeline.skeleton]
            assert len(full) <= most[0] and len(masked) <= most[1]
            assert sum("BAR.SYNC" in x for x in full_tile(binary)) <= 3  # more would keep the warpgroups in step
        if name == "added_mask":
            assert len(full_tile(binary)) <= INSTRUCTIONS[hardware.triton_release()][pipeline.skeleton][0] + 20
        if name in MASKED_FORWARD and pipeline.skeleton == OVERLAPPED:
            assert len(kinds_of_tile(binary)[1]) <= MASKED_FORWARD[name]
        assert code.count(" BRA") < 192  # a branch for each score would add so many at least
        spills, release = spills_of(binary), hardware.triton_release()
        in_loop, stack = SPILLS[release].get((name, dim, pipeline.skeleton), USUAL_SPILLS[release])
        assert spills.in_loop <= in_loop and spills.bytes <= stack
        assert code.count(" LDG.") <= LOADS.get(name, math.inf)
        assert "STG.E.U16" not in code  # as with a matrix whose alignment is not known
        assert ("REDG.E.ADD.F32x4" in code) == (pipeline.skeleton == ATOMIC)
        if any(x.value.op == "scatter" for x in sweep.shared):  # in each kind of tile, 18 shuffles for 32 scores
            (span,) = tile_loops(by_address := instructions(binary))
            loop = "".join(x for at, x in by_address.items() if at in span)
            assert (loop.count("SHFL.IDX"), code.count("REDG.E.ADD.F32.")) == (2 * 18, 2 * 3)
        if pipeline.skeleton == ATOMIC:  # straight from the product's registers, 512 bytes to a warp
            added = sum(pipeline.blocks[x.width] for x in sweep.products if x.depth is sweep.rows)
            offsets = re.findall(r"REDG.E.ADD.F32x4.*\.64(?:\+(0x\w+))?\]", code)
            assert len(offsets) == pipeline.blocks[sweep.columns] * added // 1024
            assert all(int(x or "0", 16) % 512 == 0 for x in offsets)
            assert "SHFL" not in code[code.rindex("HGMMA", 0, code.index("F32x4")) : code.rindex("F32x4")]


@pytest.mark.skipif(hardware.triton_release() != "3.6", reason="the other spills a little")
@pytest.mark.parametrize("name", ["plain", "causal"])
def test_machine_code_at_the_first_try(name):
    program, build = PROGRAMS[name], hopper.HopperBackend.compile
    with running_on(gluon_compiler([])), mock.patch.object(hopper.HopperBackend, "compile", autospec=True) as spy:
        spy.side_effect = build
        step(softfuse.fuse(program.fn, strict=True), leaves(program.inputs(Shape(2, 8, 256, 128, torch.bfloat16))))
    assert len({repr(call.args[2]) for call in spy.call_args_list}) == 2


@pytest.mark.thorough
@pytest.mark.skipif(hardware.triton_release() != "3.6", reason="the other spills a little")
@pytest.mark.parametrize("name", [name for name, program in PROGRAMS.items() if program.group == "score"])
def test_machine_code_for_inference(name):
    """It saves nothing for a backward pass, and so is another kernel."""
    with running_on(gluon_compiler(binaries := [])), torch.no_grad():
        softfuse.fuse(PROGRAMS[name].fn, strict=True)(*PROGRAMS[name].inputs(Shape(2, 8, 256, 128, torch.bfloat16)))
    ((sweep, pipeline, binary),) = binaries
    assert (pipeline.skeleton, pipeline.blocks[sweep.columns], *spills_of(binary)) == (OVERLAPPED, 128, 0, 0)
    assert re.fullmatch(f"({order(name, sweep, pipeline)})+", asynchronous_steps(dumped(binary, "-sass")))


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "most_atomics"), [("blocks", 8), ("kinds", 128)])
def test_machine_code_of_tables(name, most_atomics):
    """Neighbours that are known to share an entry need no atomic of their own. A thread has up to 128 scores in all."""
    function, args = looked_up(name, 256, 256, dim=64, batch=2)
    with running_on(gluon_compiler(binaries := [])):
        step(softfuse.fuse(function, strict=True), leaves(args))
    _, (_, pipeline, binary) = binaries
    assert pipeline.skeleton == ATOMIC and spills_of(binary).in_loop <= {"3.6": 8, "3.9": 10}[hardware.triton_release()]
    assert 0 < dumped(binary, "-sass").count("REDG.E.ADD.F32.") <= most_atomics
