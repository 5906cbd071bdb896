"""What every printed Gluon module starts with."""

import re

IMPORTS = """from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

# Triton 3.9 has new names for these.
load_tile = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
"""
HELPERS = '''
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
NAMES = (
    *("gl", "gluon", "fence_async_shared", "mbarrier", "tma", "warpgroup_mma", "warpgroup_mma_wait"),
    *("load_tile", "barrier", *re.findall(r"def (\w+)", HELPERS)),
)
