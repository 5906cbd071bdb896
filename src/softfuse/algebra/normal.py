"""The order in which rules are applied."""

from __future__ import annotations

from softfuse.algebra.copies import widen_compared_copies
from softfuse.algebra.detaching import drop_detach
from softfuse.algebra.distances import with_distances_as_products
from softfuse.algebra.exponents import fold_rough_scales, keep_cancellations
from softfuse.algebra.factors import group_matrix_product
from softfuse.algebra.float16 import keep_weights_in_range
from softfuse.algebra.headroom import leave_headroom
from softfuse.algebra.indices import split_concatenation
from softfuse.algebra.inverses import write_out_inverse
from softfuse.algebra.moments import write_as_moments
from softfuse.algebra.quick import quicken
from softfuse.algebra.shifts import drop_ignored_maxima
from softfuse.algebra.sums import (
    divide_in_turn,
    merge_nested_sums,
    multiply_by_reciprocal,
    pull_factor_out_of_sum,
    pull_out_divisor,
    split_scattered_products,
)
from softfuse.algebra.terms import sweeps_in_turn, term_by_term
from softfuse.algebra.zeroing import with_normalisers_outside_masks
from softfuse.ir.program import Program
from softfuse.ir.transform import Rule


def _of_sums(multiplies_halves: bool) -> tuple[Rule, ...]:
    rules = (pull_factor_out_of_sum, merge_nested_sums)
    return (keep_weights_in_range, *rules) if multiplies_halves else rules


def normalise(program: Program, multiplies_halves: bool) -> Program:
    """The form that is differentiated. Its row factors stand outside sums, so their gradients are small too."""
    program = drop_ignored_maxima(program).rewritten(split_concatenation, fold_rough_scales)
    program = with_distances_as_products(program)
    normal = _with_factors_outside(program, multiplies_halves)
    if (by_terms := term_by_term(program)) != program:
        normal = min(normal, _with_factors_outside(by_terms, multiplies_halves), key=sweeps_in_turn)
    return keep_cancellations(widen_compared_copies(normal))


def _with_factors_outside(program: Program, multiplies_halves: bool) -> Program:
    program = with_normalisers_outside_masks(program).rewritten(leave_headroom)
    return program.rewritten(*_of_sums(multiplies_halves), write_as_moments, group_matrix_product)


def finalise(program: Program, multiplies_halves: bool, keeps_ratios: bool = False, is_quick: bool = False) -> Program:
    """The form that is run, which need not say where gradients flow."""
    program = program.rewritten(drop_detach, split_scattered_products, write_out_inverse)
    program = program.rewritten(*_of_sums(multiplies_halves), group_matrix_product).rewritten(divide_in_turn)
    program = program if keeps_ratios else program.rewritten(multiply_by_reciprocal, pull_out_divisor)
    return program.rewritten(quicken) if is_quick else program
