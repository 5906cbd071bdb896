"""Scores that are a sum of products, and the order in which wide gradients are found."""

import pytest
import torch
from backends import gluon_simulator, running_on, tile_interpreter
from hopper_cases import CASES, latent_and_rotary
from oracle import assert_agrees, leaves, regions_of

from softfuse.plan.hopper import has_pipeline
from softfuse.plan.summed_scores import terms_in_place
from softfuse.plan.target import GPU, HOPPER

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize(
    ("name", "products"),
    [
        ("latent_and_rotary", [3, 7, 3]),
        ("untied_positions", [3, 8]),
        ("causal_192", [2, 4, 2]),
        ("two_values", [3, 5, 3]),
        ("sinks_by_hand", [2, 5]),
    ],
)
@pytest.mark.thinned(2)
def test_products_of_each_pipeline(name, products):
    with running_on(gluon_simulator(launches := [])):
        assert_agrees(*CASES[name]())
    assert [len(sweep.products) for sweep, *_ in launches] == products


def test_of_three_wide_results_some_wait_and_not_all():
    def function(q, k, *values):
        return tuple((q @ k.mT / 8).softmax(-1) @ v for v in values)

    with running_on(tile_interpreter(HOPPER, 64)):
        assert_agrees(function, [torch.randn(150, 96).bfloat16() for _ in range(5)])


def test_products_in_blocks_share_an_accumulator_too():
    with running_on(tile_interpreter(GPU, 128, widest=64)):
        assert_agrees(*latent_and_rotary())


def three(a, b, c, near):
    return a + b + c


def masked_term(a, b, c, near):
    """It is a plain sum in a full tile, but must round there as it does in a partial one."""
    return a + b * near


def reused_term(a, b, c, near):
    return (a + b) * a.sigmoid()


def compared(a, b, c, near):
    return (a + b).masked_fill(b + a == (a + b).amax(-1, keepdim=True), 0)


@pytest.mark.parametrize(("join", "most"), [(three, 3), (masked_term, 0), (reused_term, 2), (compared, 0)])
def test_which_terms_share_an_accumulator(join, most):
    def function(q, k, v):
        parts = (x @ y.mT for x, y in zip(q.chunk(3, -1), k.chunk(3, -1), strict=True))
        return (join(*parts, torch.ones(150, 150).bool().tril()) / 4).softmax(-1) @ v

    args = [torch.randn(2, 150, 48).bfloat16() for _ in range(3)]
    with running_on(tile_interpreter(HOPPER, 64)):
        assert_agrees(function, args)
        (variant,) = regions_of(function, *leaves(args))
        for sweeps in (variant.forward.sweeps, variant.backward().executable.sweeps):
            assert max(len(terms_in_place(x)) for sweep in sweeps for x in sweep.nodes) == most


@pytest.mark.parametrize("heads_of", ["queries", "keys"])
def test_scores_that_are_summed_over_heads_are_not_planned_as_a_pipeline(heads_of):
    def function(many, one):
        s = (many @ one.mT if heads_of == "queries" else one @ many.mT).relu().sum(0)
        return s.softmax(-1) @ one

    with running_on(tile_interpreter(HOPPER, 64)):
        (variant,) = regions_of(function, torch.randn(9, 150, 16).bfloat16(), torch.randn(150, 16).bfloat16())
    assert [has_pipeline(x) for x in variant.forward.sweeps] == [False]


def test_weights_that_are_summed_over_heads():
    def function(q, k, v):
        return (q @ k.mT / 4).softmax(-1).mean(1) @ v[:, 0]

    with running_on(gluon_simulator()):
        assert_agrees(function, [torch.randn(2, 3, 150, 16).bfloat16() for _ in range(3)])
