"""What every printed Gluon module starts with."""

import re

from softfuse.emit.gluon.escapes import ESCAPES
from softfuse.emit.gluon.fragments import FRAGMENT_HELPERS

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
def signal(cell, is_due=True):
    """One thread arrives for all, so it must wait until they are done."""
    barrier()
    mbarrier.arrive(cell, pred=is_due)


@gluon.jit
def take(ready, tickets, step, STAGES: gl.constexpr):
    """The next tile's first column, plus 1 if it is under a mask and 2 if it is at an edge."""
    mbarrier.wait(ready.index(step % STAGES), step // STAGES & 1)
    return read(tickets.index(step % STAGES))


@gluon.jit
def claim(claimed, tasks, task):
    """The next task that no block has. With a block for each, the one that is given."""
    if tl.num_programs(0) < tasks:
        task = tl.atomic_add(claimed, 1, sem="relaxed")
    return task
'''
ON_DEMAND = FRAGMENT_HELPERS | ESCAPES
NAMES = (
    *("gl", "gluon", "fence_async_shared", "mbarrier", "tma", "warpgroup_mma", "warpgroup_mma_wait"),
    *("load_tile", "barrier", *re.findall(r"def (\w+)", "".join([HELPERS, *ON_DEMAND.values()]))),
)
