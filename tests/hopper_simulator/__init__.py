"""Runs the source of a Gluon kernel for Hopper on CPU tensors, and checks its synchronisation.

    module = hopper_simulator.load(source)
    module.kernel[grid](*arguments, num_warps=4)
    module.kernel.trace[program][partition]  # the events of the last launch

Races are found by happens-before, so one schedule stands for all. A partition is one agent: races between
its own warps are not seen, nor are races on global memory. Layouts are left to the real compiler.
"""

from . import errors
from .loader import load
from .tma import TensorDescriptor

__all__ = ["TensorDescriptor", "errors", "load"]
