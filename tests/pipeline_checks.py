"""The machine code of the Gluon kernels. Run by test_triton.py, once with each Triton."""

import re

import pytest
import torch
from backends import CARDS, gluon_compiler, running_on
from oracle import leaves, step
from programs import PROGRAMS, Shape

import softfuse
from softfuse.plan.hopper import ATOMIC, IN_TURN, OVERLAPPED
from softfuse.runtime import hardware
from softfuse.runtime.spills import dumped, spills_of

pytestmark = pytest.mark.skipif(hardware.triton_release() not in hardware.TRITONS, reason="Gluon is not used")

CASES = [(name, 128, torch.bfloat16) for name, program in PROGRAMS.items() if program.group == "score"]
CASES += [("causal", dim, torch.bfloat16) for dim in (64, 96, 192, 256)] + [("plain", 128, torch.float16)]
USUAL = [OVERLAPPED, ATOMIC]
SKELETONS = {
    ("relative_bias", 128): [OVERLAPPED, IN_TURN],
    ("wide_keys", 128): [*USUAL, IN_TURN],
    ("causal", 192): [*USUAL, IN_TURN],
    ("causal", 256): [OVERLAPPED, IN_TURN] * 2,
}
# Bytes a thread, outside the tile loop.
KEPT_ON_THE_STACK = {("documents", 128, ATOMIC): 8, ("forgetting", 128, ATOMIC): 8, ("causal", 64, ATOMIC): 24}
# Instructions in the tile loop.
SPILLS_WITH_NEWEST = {("forgetting", ATOMIC): 16}
# A product that ptxas had serialised would be followed at once by a wait for 0.
ORDER = {OVERLAPPED: r"PP+(nE)+0P+0", ATOMIC: r"PP+nE(0?n?E)*0E?PPP+n0", IN_TURN: r"PP+(n?E0)+P+0"}


def asynchronous_steps(code):
    """Groups of products (P), waits for all of them (0) or not for all (n), and a tile's exponentials (E)."""
    marks = re.findall(r"HGMMA.*(gsb0)|WARPGROUP.DEPBAR.LE gsb0, 0x(\d)|MUFU.(EX2|TANH)", code)
    steps = "".join("P" if product else "E" if slow else "n" if int(wait) else "0" for product, wait, slow in marks)
    return re.sub("E+", lambda run: "E" * (len(run[0]) >= 16), steps)  # fewer are those of the rows


@pytest.mark.parametrize(("name", "dim", "dtype"), CASES, ids=str)
def test_machine_code(name, dim, dtype):
    binaries, program = [], PROGRAMS[name]
    with running_on(gluon_compiler(binaries)):
        step(softfuse.fuse(program.fn, strict=True), leaves(program.inputs(Shape(2, 8, 256, dim, dtype))))
    assert [pipeline.skeleton for _, pipeline, _ in binaries] == SKELETONS.get((name, dim), USUAL)
    for _, pipeline, binary in binaries:
        code = dumped(binary, "-sass")
        assert binary.metadata.shared <= CARDS[90].shared_bytes
        assert re.fullmatch(f"({ORDER[pipeline.skeleton]})+", asynchronous_steps(code))
        assert "USETMAXREG" in code and "UTMALDG" in code
        spills = spills_of(binary)
        if hardware.triton_release() == "3.6":
            assert spills.in_loop == 0 and spills.bytes <= KEPT_ON_THE_STACK.get((name, dim, pipeline.skeleton), 0)
        else:
            assert spills.in_loop <= SPILLS_WITH_NEWEST.get((name, pipeline.skeleton), 2)
        assert "STG.E.U16" not in code  # as with a matrix whose alignment is not known
        assert ("REDG.E.ADD.F32x4" in code) == (pipeline.skeleton == ATOMIC)
