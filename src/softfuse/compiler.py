"""The pipeline from a region's mathematics to the programs that are planned and run."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from softfuse.algebra.derivatives import differentiate
from softfuse.algebra.normal import finalise
from softfuse.ir.nodes import Buffer
from softfuse.ir.program import Program
from softfuse.plan.saving import choose_saved


class Backward(NamedTuple):
    """Each output is a term in the gradient of the input at its position in `of`.

    `program` reads what the forward pass saved. `unsaved` is the same in terms of the inputs alone.
    """

    of: tuple[Buffer, ...]
    program: Program
    unsaved: Program


class Derived:
    """The passes of a normalised program, for the gradients of `wanted` given cotangents of some outputs."""

    def __init__(self, program: Program, cotangents: Mapping[int, Buffer], wanted: Collection[Buffer]) -> None:
        self._normal, self._cotangents, self._wanted = program, cotangents, wanted
        self._passes = choose_saved(self._normal, self._gradients(cotangents)[1])
        self.forward = finalise(self._passes.forward)
        self.saved = tuple(output.buffer for output in self._passes.saved.values())

    def backward(self, used: Collection[int]) -> Backward:
        """Only the outputs in `used` count: a cotangent of zeros could meet an infinite slope."""
        of, unsaved = self._gradients(used)
        return Backward(of, finalise(self._passes.reading_saved(unsaved)), unsaved)

    def _gradients(self, used: Collection[int]) -> tuple[tuple[Buffer, ...], Program]:
        gradients = differentiate([(self._normal.outputs[at], self._cotangents[at]) for at in used], self._wanted)
        return tuple(x.of for x in gradients), Program(tuple(x.output for x in gradients))
