"""Prints a kernel as a Gluon module, in which one program is a producer and its consumers."""

from __future__ import annotations

import re

import torch

from softfuse.emit.arguments import Binding, View
from softfuse.emit.gluon.consumer import Consumer
from softfuse.emit.gluon.layouts import Layouts
from softfuse.emit.gluon.producer import Producer
from softfuse.emit.gluon.role import held_as
from softfuse.emit.lines import Lines
from softfuse.emit.triton.signature import Printed, Signature
from softfuse.emit.triton.spelling import helpers_for, triton_type
from softfuse.ir.axes import evaluate
from softfuse.ir.nodes import BOOL
from softfuse.plan.hopper import Pipeline
from softfuse.tile.roles import Roles
from softfuse.tile.statements import Kernel, layout

_IMPORTS = """from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

# Triton 3.9 has new names for these.
load_tile = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
"""
_HELPERS = '''
@gluon.jit
def write(cell, number):
    cell.store(gl.full([1], number, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))


@gluon.jit
def read(cell):
    return gl.max(cell.load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)


@gluon.jit
def sum_down(x, LAYOUT: gl.constexpr):
    """Each thread adds its two lines. One trip through shared memory then spares a tree of shuffles for each column."""
    pairs = gl.sum(x.reshape([x.shape[0] // 16, 2, 8, x.shape[1]]), 1)
    return gl.sum(gl.convert_layout(pairs.reshape([x.shape[0] // 2, x.shape[1]]), LAYOUT), 0)


@gluon.jit
def add_fragments(corner, down, x, FEATURES: gl.constexpr):
    """Adds x to a buffer in the order of its registers, in which each strip of 16 lines is `down` from the last."""
    STRIPS: gl.constexpr = x.shape[0] // 16
    WIDTH: gl.constexpr = x.shape[1] * 16
    x = x.reshape([STRIPS, 2, 8, WIDTH // 128, 4, 2]).permute((0, 3, 2, 4, 1, 5)).reshape([STRIPS, WIDTH])
    strips = gl.arange(0, STRIPS, gl.SliceLayout(1, x.type.layout))[:, None]
    along = gl.arange(0, WIDTH, gl.SliceLayout(0, x.type.layout))[None, :]
    gl.atomic_add(corner + strips * down + along, x, along < FEATURES * 16, sem="relaxed")


@gluon.jit
def load_diagonals(corner, down, rows, columns, offsets):
    inside = None if rows is None else (offsets < rows) & (-offsets < columns)
    return gl.load(corner + offsets * down, inside)


@gluon.jit
def moved_on(x, corner, down, rows, columns, offsets):
    """x[:, n - 1] at each n, which only renames registers. What is then missing at 0 is loaded."""
    if x.shape[1] == 1:
        return load_diagonals(corner, down, rows, columns, offsets)
    else:
        even, odd = x.reshape([x.shape[0], x.shape[1] // 2, 2]).split()
        offsets, _ = offsets.reshape([x.shape[0], x.shape[1] // 2, 2]).split()
        before = gl.convert_layout(moved_on(odd, corner, down, rows, columns, offsets), even.type.layout, True)
        return gl.join(before, even).reshape(x.shape)


@gluon.jit
def load_by_offset(corner, down, rows, columns, r, c):
    """corner[(r - c) * down]. A thread's second line is its first, 8 columns on, so half of the loads are spared."""
    offsets = ((r & ~8) - (c & 6)) + ((r & 8) - (c & ~6))  # its own bits, and then constants
    STRIPS: gl.constexpr = r.shape[0] // 16
    RUNS: gl.constexpr = c.shape[1] // 8
    pairs = offsets.reshape([STRIPS, 2, 8, RUNS, 8]).permute((0, 2, 4, 3, 1)).reshape([STRIPS * 64, RUNS, 2])
    first, second = pairs.split()
    x = load_diagonals(corner, down, rows, columns, first)
    x = gl.join(x, gl.convert_layout(moved_on(x, corner, down, rows, columns, second), x.type.layout, True))
    x = x.reshape([STRIPS, 8, 8, RUNS, 2]).permute((0, 4, 1, 3, 2)).reshape(offsets.shape)
    return gl.convert_layout(x, offsets.type.layout, True)


@gluon.jit
def is_set(x):
    """The move hides the bytes from LLVM, which would pack the answers into bits and then unpack them."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x.to(gl.int32)], gl.int32, True, 1) != 0


@gluon.jit
def signal(cell):
    """One thread arrives for all, so it must wait until they are done."""
    barrier()
    mbarrier.arrive(cell)


@gluon.jit
def take(ready, tickets, step, STAGES: gl.constexpr):
    """The next tile's first column, plus 1 if it is under a mask and 2 if it is at an edge."""
    mbarrier.wait(ready.index(step % STAGES), step // STAGES & 1)
    return read(tickets.index(step % STAGES))
'''
_BARRIERS = ("loaded", "published", "ready", "free", "tickets")
_RESERVED = (
    "gl gluon fence_async_shared mbarrier tma warpgroup_mma warpgroup_mma_wait load_tile barrier write read signal"
)
_RESERVED += " GROUP add_fragments load_diagonals moved_on load_by_offset is_set sum_down take produce consume step slot own ticket queue band heads maxnreg"
# The matrices of the heads that run together should stay in L2, of which each side of the chip has 25 MB.
_BAND_BYTES = 2**24


def print_kernel(kernel: Kernel, roles: Roles, pipeline: Pipeline) -> Printed:
    signature, layouts = Signature(kernel, (*_BARRIERS, *_RESERVED.split())), Layouts()
    producer = Producer(kernel, signature, roles, pipeline, layouts)
    consumer = Consumer(kernel, signature, roles, pipeline, layouts)
    bodies = {"produce": producer.print(), "consume": consumer.print()}
    out = Lines("    ", "#", depth=1)
    known = [*_position(out, producer), *_allocate(out, consumer), *signature.parameters]

    functions, given = [], {}
    for name, body in bodies.items():
        used = set(re.findall(r"\w+", re.sub(r"#.*", "", body)))
        given[name] = "".join(f"{x}, " for x in known if x in used)
        parameters = given[name] + "GROUP: gl.constexpr" * (name == "consume")
        functions.append(f"\n@gluon.jit\ndef {name}({parameters}):\n{body}\n")
    consumers, (many, few) = pipeline.groups, pipeline.registers
    warps, registers = [pipeline.warps] * (consumers - 1) + [1], [many] * (consumers - 1) + [few]
    with out.block("gl.warp_specialize([", f"], {warps}, {registers})"):
        for group in range(consumers):
            out.add(f"(consume, ({given['consume']}{group})),")
        out.add(f"(produce, ({given['produce']})),")
    preamble = [_IMPORTS, f"{layouts}\n", _HELPERS, *helpers_for("".join(bodies.values())), *functions]
    return signature.printed("gluon", str(out), preamble)


def _position(out: Lines, role: Producer) -> list[str]:
    """Heads go in bands, and within a band the longest rows of every head come first."""
    arguments, rows, block = role.arguments, role.names.axis(role.rows), role.blocks[role.rows]
    streamed = [(View(x.value), role.blocks[layout(x.target)[1]]) for x in role.roles.streamed]

    def heads_in_band(binding: Binding) -> int:
        line = sum(width * view.buffer.dtype.itemsize for view, width in streamed)
        return max(1, _BAND_BYTES // (line * evaluate(role.columns.size, binding.symbols)))

    most = arguments.number("band", "heads_in_band", heads_in_band)
    count = f"tl.cdiv({arguments.size(role.rows)}, {block})"
    out.add(f"band = tl.program_id(0) // {count} // {most} * {most}")
    out.add(f"heads = tl.minimum({most}, tl.num_programs(0) // {count} - band)")
    out.add(f"task = tl.program_id(0) - band * {count}")
    number = "task // heads" if role.pipeline.first_rows_first else f"({count} - 1 - task // heads)"
    out.add(f"{rows}, task = {number} * {block}, band + task % heads")
    for axis in reversed(arguments.batch):
        size = arguments.size(axis)
        out.add(f"{role.names.axis(axis)}, task = (task % {size}).to(tl.int64), task // {size}")
    return [*map(role.names.axis, arguments.batch), rows]


def _allocate(out: Lines, role: Consumer) -> list[str]:
    roles, layouts, stages, groups = role.roles, role.layouts, role.pipeline.stages, role.pipeline.groups
    names = []

    def allocate(name: str, dtype: str, shape: list[int], arrangement: str) -> None:
        names.append(name)
        out.add(f"{name} = gl.allocate_shared_memory({dtype}, {shape}, {arrangement})")

    copied = zip((roles.resident, roles.streamed, roles.biases), (groups, stages, stages * groups), strict=True)
    matrices = [(x.target, count, role.lines(x), x.value.attr.dtype) for lets, count in copied for x in lets]
    matrices += [(sums.first, 1, role.scores, role.half) for sums in role.additions]
    for variable, count, axes, dtype in matrices:
        shape, dtype = [role.blocks[axis] for axis in axes], torch.uint8 if dtype == BOOL else dtype
        allocate(role.shared(variable), triton_type(dtype), [count, *shape], layouts.shared(shape[1], dtype))
    for variable in (*roles.staged, *roles.published):
        shape = [stages, role.blocks[role.columns]] if variable in roles.staged else [role.kernel.blocks[role.rows]]
        allocate(role.shared(variable), triton_type(held_as(variable)), shape, layouts.plain())
    for name in ("tickets", *map(role.shared, roles.outer)):
        allocate(name, "tl.int32", [stages, 1], layouts.plain())
    # The producer arrives twice at a slot: before the copies, and after its own stores.
    for name, arrivals in {"ready": 2, "free": groups}.items():
        allocate(name, "tl.int64", [stages, 1], "mbarrier.MBarrierLayout()")
        with out.block(f"for slot in gl.static_range({stages}):"):
            out.add(f"mbarrier.init({name}.index(slot), count={arrivals})")
    for name, arrivals in ({"loaded": 1} | ({"published": groups} if roles.published else {})).items():
        allocate(name, "tl.int64", [1], "mbarrier.MBarrierLayout()")
        out.add(f"mbarrier.init({name}, count={arrivals})")
    out.add("fence_async_shared()")
    return names
