"""Runs the PTX that Triton compiles, on CPU tensors, behind the stand-in for libcuda.

So it sees what an interpreter of the source cannot: layouts, inline assembly and the work of Triton's optimiser.
It refuses accesses that are misaligned or out of bounds, races on shared memory, missing waits and fences, registers
that a running `wgmma` owns, deadlocks, and any instruction that it does not know.

It does not model ptxas, time, races on global memory or among the lanes of a warp, `wgmma.fence`, or the error of
approximate functions other than `tanh`. A tensor core's sum is exact until it is cut to float32.
"""

from ptx_emulator.launching import KernelFault, emulating

__all__ = ["KernelFault", "emulating"]
