"""The pipeline from a region's mathematics to the programs that are planned and run."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from softfuse.algebra.copies import compared_copies
from softfuse.algebra.derivatives import differentiable, differentiate
from softfuse.algebra.masking import rounded_under_masks
from softfuse.algebra.normal import finalise
from softfuse.algebra.quick import keep_needed_bits, multiplies_only_halves
from softfuse.algebra.scales import scales_after_pivots
from softfuse.ir import transform
from softfuse.ir.nodes import Buffer, Node, cast, const, load
from softfuse.ir.program import Output, Program
from softfuse.ir.ties import compares_ratios
from softfuse.ir.transform import walk
from softfuse.plan.saving import choose_saved
from softfuse.plan.target import Target
from softfuse.plan.wide import in_row_batches


class Backward(NamedTuple):
    """Each output is a term in the gradient of the input at its position in `of`.

    `program` reads what the forward pass saved. `unsaved` is the same in terms of the inputs alone.
    """

    of: tuple[Buffer, ...]
    program: Program
    unsaved: Program


def reached_from(values: Sequence[Node], wanted: Collection[Buffer]) -> set[Buffer]:
    """The buffers to which eager gives a gradient. Behind a step function that is zero, not missing."""
    active = differentiable(values, wanted)
    return {x.attr for x in active.intersection(walk(values, active.__contains__)) if x.op == "load"}


class Derived:
    """The passes of a normalised program, for the gradients of `wanted` given cotangents of some outputs."""

    def __init__(
        self,
        program: Program,
        cotangents: Mapping[int, Buffer],
        wanted: Collection[Buffer],
        target: Target,
        looks_ahead: bool = True,
    ) -> None:
        is_quick = target.approximates and not target.keeps_ties and multiplies_only_halves(program)
        program = keep_needed_bits(program) if is_quick else program
        self._normal, self._cotangents, self._wanted, self._target = program, cotangents, wanted, target
        self._final = functools.partial(
            finalise,
            multiplies_halves=target.multiplies_halves,
            keeps_ratios=target.shares_scores or compares_ratios(program.values),
            is_quick=is_quick,
        )
        # Applied after differentiation, which leaves the scale outside the sums of the gradients.
        # It might move the scale of one copy of the scores, and not that of another.
        has_copies = target.shares_scores or compared_copies(walk(program.values))
        self._cheaper = [{} if has_copies or target.keeps_ties else rounded_under_masks(program, wanted)]
        self._cheaper += [] if has_copies else [scales_after_pivots(self._cheapened(program), target.keeps_ties)]
        program, gradients = self._cheapened(program), self._cheapened(self._gradients(cotangents)[1])
        self._ahead = self._gradients_ahead(program, gradients, target) if looks_ahead else ()
        self._passes = choose_saved(program, gradients)
        self.forward = self._final(Program(program.outputs + self._ahead) if self._ahead else self._passes.forward)
        self.saved = tuple(output.buffer for output in self._ahead or self._passes.saved)
        self.saves_gradients = bool(self._ahead)

    def _gradients_ahead(self, forward: Program, gradients: Program, target: Target) -> tuple[Output, ...]:
        """Those of a single loss can be found while its scores are at hand, and scaled later. That saves a product.

        In float16 they would underflow without the scale that the user gives the loss.
        """
        if [x.shape for x in self._cotangents.values()] != [()] or any(x.dtype == torch.float16 for x in self._wanted):
            return ()
        (given,) = self._cotangents.values()
        ahead = gradients.rewritten(lambda x: const(1, x.dtype) if x.op == "load" and x.attr is given else None).outputs
        return ahead if ahead and in_row_batches(self._final(Program(forward.outputs + ahead)), target) else ()

    def backward(self, used: Collection[int]) -> Backward:
        """Only the outputs in `used` count: a cotangent of zeros could meet an infinite slope."""
        of, unsaved = self._gradients(used)
        if self._ahead and used:
            scale = load(next(iter(self._cotangents.values())), ())
            scaled = (Output(replace(x.buffer), x.dims, x.read() * cast(scale, x.read().dtype)) for x in self._ahead)
            return Backward(of, Program(tuple(scaled)), unsaved)
        return Backward(of, self._final(self._passes.reading_saved(self._cheapened(unsaved))), unsaved)

    def _gradients(self, used: Collection[int]) -> tuple[tuple[Buffer, ...], Program]:
        seeds = [(self._normal.outputs[at], self._cotangents[at]) for at in used]
        gradients = differentiate(seeds, self._wanted, self._target.multiplies_halves)
        return tuple(x.of for x in gradients), Program(tuple(x.output for x in gradients))

    def _cheapened(self, program: Program) -> Program:
        """Not to be differentiated again: a mask would get no gradient where it is 0."""
        return program.with_values(functools.reduce(transform.replace, self._cheaper, list(program.values)))
