"""Scores that are not one product, or that depend on other scores."""

import pytest
import torch
from backends import running_on, tile_interpreter
from coupled_cases import CASES, conformer, shaw, transformer_xl, xlnet
from oracle import assert_agrees, calls_of, leaves, qkv, regions_of, sweep_tiles

import softfuse
from softfuse.plan.skipping import DEAD, FULL
from softfuse.plan.target import GPU


@pytest.mark.parametrize("function", CASES)
@pytest.mark.thinned(6)
def test_fuses_and_agrees(function):
    args = CASES[function]()
    assert_agrees(function, args)
    operands = [x for _, tensors, _ in calls_of(function, *args) for x in tensors]
    assert max(x.numel() for x in operands) <= max(x.numel() for x in args)


@pytest.mark.parametrize(("function", "widest"), [(transformer_xl, torch.inf), (shaw, torch.inf), (shaw, 8)])
@pytest.mark.thinned(3)
def test_bands_as_planned_for_a_gpu(function, widest):
    with running_on(tile_interpreter(GPU, 64, widest)):
        assert_agrees(function, CASES[function]())


def test_a_sum_over_heads_that_is_small_in_some_tiles():
    def function(q, k):
        s = q @ k.mT
        return (s + s.mean(1, keepdim=True))[..., 0]

    with running_on(tile_interpreter(GPU, 32)):
        assert_agrees(function, qkv(2, 2, 45, 8)[:2])


def test_a_table_by_offset_takes_its_gradient_by_products():
    (variant,) = regions_of(shaw, *leaves(CASES[shaw]()))
    (sweep,) = variant.backward().executable.sweeps
    assert len(sweep.products) == 13


def test_a_shift_skips_dead_tiles():
    ((variant, tensors, symbols),) = calls_of(transformer_xl, *leaves(CASES[transformer_xl]()))
    for kinds in sweep_tiles(variant, tensors, symbols, backward=True).values():
        assert {DEAD, FULL} <= set(kinds.unique().tolist())


def xlnet_with_a_shared_table(q, k, v, r):
    """Its table is exactly twice as long as the keys, so the views' sizes hold `n**2 // n`."""
    return xlnet(q, k, v, torch.cat([k[0, 0], v[0, 0]]) * r[0, 0])


@pytest.mark.parametrize("function", [conformer, xlnet_with_a_shared_table])
def test_a_shift_follows_changing_lengths(function):
    fused = softfuse.fuse(function, strict=True)
    for n in (70, 90, 133):
        args = (*(torch.randn(2, 2, n, 16) for _ in range(3)), torch.randn(2, 2 * n - 1, 16))
        with torch.compiler.set_stance("fail_on_recompile" if n > 100 else "default"):
            assert_agrees(function, args, fused)
