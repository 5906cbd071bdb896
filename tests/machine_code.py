"""Reads what a pipeline does in a tile from its machine code. As a script, it counts that for some programs."""

import re
import sys

import torch
from backends import gluon_compiler, running_on
from oracle import leaves, step
from programs import PROGRAMS, Shape

import softfuse
from softfuse.runtime.spills import instructions, tile_loops


def asynchronous_steps(code):
    """Groups of products (P), waits by how many they leave running, and a tile's exponentials (E)."""
    marks = re.findall(r"HGMMA.*(gsb0)|WARPGROUP.DEPBAR.LE gsb0, 0x(\d)|MUFU.(EX2|TANH)", code)
    steps = "".join("P" if product else "E" if slow else wait for product, wait, slow in marks)
    return re.sub("E+", lambda run: "E" * (len(run[0]) >= 16), steps)  # fewer are those of the rows


def full_tile(binary):
    """The instructions of the shortest way round the first tile loop that leaves out no product or exponential."""
    code = instructions(binary)
    loop = tile_loops(code)[0][::16]
    ways = {loop[-1]: [code[loop[-1]]]}

    def cost(way):
        return -sum("HGMMA" in x or "MUFU.EX2" in x or "MUFU.TANH" in x for x in way) // 16, len(way)

    for at in reversed(loop[:-1]):
        target = int(code[at].rpartition("0x")[2], 16) if "BRA" in code[at] else None
        goes_on = target is None or re.search(r"\bU?P\d|DIV", code[at])
        if onward := [ways[x] for x in (goes_on and at + 16, target) if x in ways]:
            ways[at] = [code[at], *min(onward, key=cost)]
    return ways[loop[0]]


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with running_on(gluon_compiler(binaries := [])):
            args = leaves(PROGRAMS[name].inputs(Shape(2, 8, 256, 128, torch.bfloat16)))
            step(softfuse.fuse(PROGRAMS[name].fn, strict=True), args)
        print(name, *(len(full_tile(binary)) for _, _, binary in binaries))
