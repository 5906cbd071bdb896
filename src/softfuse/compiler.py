"""The pipeline from a region's mathematics to what runs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from softfuse.algebra.derivatives import Gradient, differentiate
from softfuse.algebra.normal import finalise, normalise
from softfuse.ir.nodes import Buffer
from softfuse.ir.program import Output, Program
from softfuse.plan.saving import choose_saved


class Derived(NamedTuple):
    """`gradients` are the outputs of `backward`, but written in terms of the region's inputs alone."""

    forward: Program
    backward: Program
    saved: tuple[Buffer, ...]
    gradients: tuple[Gradient, ...]


def derive(program: Program, cotangents: Mapping[int, Buffer], wanted: Collection[Buffer]) -> Derived:
    """Both passes, for the gradients of `wanted` given cotangents of the outputs at these positions."""
    program = normalise(program)
    seeds: list[tuple[Output, Buffer]] = [(program.outputs[at], buffer) for at, buffer in cotangents.items()]
    gradients = tuple(differentiate(seeds, wanted))
    forward, backward, saved = choose_saved(program, Program(tuple(gradient.output for gradient in gradients)))
    return Derived(finalise(forward), finalise(backward), saved, gradients)
