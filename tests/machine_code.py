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


def kinds_of_tile(binary):
    """The instructions of each, the fewest first. A kind is told by its exponentials, so some may count as one."""
    code = instructions(binary)
    loop = tile_loops(code)[0][::16]
    heavy = {at for at in loop if re.search("HGMMA|MUFU.(EX2|TANH)", code[at])}
    ways = {loop[-1]: {frozenset(): (loop[-1],)}}  # from each instruction, the shortest for each set of heavy ones
    for at in reversed(loop[:-1]):
        target = int(code[at].rpartition("0x")[2], 16) if "BRA" in code[at] else None
        goes_on = target is None or re.search(r"\bU?P\d|DIV", code[at])
        onward = (way for x in (goes_on and at + 16, target) for way in ways.get(x, {}).items())
        ways[at] = {met | heavy & {at}: (at, *way) for met, way in sorted(onward, key=lambda x: -len(x[1]))}
    most = max(map(len, ways[loop[0]]))
    kinds = {}
    for met, way in sorted(ways[loop[0]].items(), key=lambda x: len(x[1])):
        if len(met) > most - 16 and all(len(met - other) >= 16 for other in kinds):  # fewer are those of the rows
            kinds[met] = [code[at] for at in way]
    return list(kinds.values())


def full_tile(binary):
    return kinds_of_tile(binary)[0]


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with running_on(gluon_compiler(binaries := [])):
            args = leaves(PROGRAMS[name].inputs(Shape(2, 8, 256, 128, torch.bfloat16)))
            step(softfuse.fuse(PROGRAMS[name].fn, strict=True), args)
        print(name, *([*map(len, kinds_of_tile(binary))] for _, _, binary in binaries))
