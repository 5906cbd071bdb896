"""Weights that are set to 0 after the softmax."""

import math

import pytest
import torch
import torch.nn.functional as F
from backends import gluon_simulator, running_on, tile_interpreter
from oracle import assert_agrees, leaves, qkv, regions_of, step
from programs import hide_future, positions, scores, widen

import softfuse

LENGTH = 140


def by_both_masks(s, padding):
    """Neither mask empties the first rows alone."""
    i, j = positions(s)
    return hide_future(s).masked_fill(padding, -math.inf).softmax(-1).masked_fill(j > i, 0).masked_fill(padding, 0)


def renormalised(s, padding):
    p = s.softmax(-1).masked_fill(padding, 0)
    return p / (p.sum(-1, keepdim=True) + 1e-3)


def by_testing_for_nan(s, padding):
    p = s.masked_fill(padding, -math.inf).softmax(-1)
    return torch.where(p.isfinite(), p, 0)


def emptied(fill):
    def weights(s, padding):
        wide = s.masked_fill(padding, fill(s)).softmax(-1, dtype=torch.promote_types(s.dtype, torch.float32))
        return wide.to(s.dtype).masked_fill(padding, 0)

    return weights


def handwritten(s, padding):
    e = (s - s.amax(-1, keepdim=True)).exp().tril()
    return e / e.sum(-1, keepdim=True)


WEIGHTS = {
    "under -inf": emptied(lambda s: -math.inf),
    "under the lowest number": emptied(lambda s: torch.finfo(s.dtype).min),
    "by both masks": by_both_masks,
    "nan_to_num": lambda s, padding: hide_future(s).masked_fill(padding, -math.inf).softmax(-1).nan_to_num(),
    "by testing for NaN": by_testing_for_nan,
    "whole rows": lambda s, padding: s.softmax(-1).masked_fill(padding.mT, 0),
    "renormalised": renormalised,
    "before the sum": handwritten,
    "with a gain": lambda s, padding: (s.softmax(-1) * s.sigmoid()).tril(),
    "without a softmax": lambda s, padding: F.normalize(s.exp(), p=1, dim=-1).masked_fill(padding, 0),
}


def case(name, dtype=torch.float32):
    """Of the batch, one has some padding on the left, and one has nothing else."""
    padding = torch.arange(LENGTH) < torch.tensor([0, 70, LENGTH]).view(3, 1, 1)
    return lambda q, k, v, padding: WEIGHTS[name](scores(q, k), padding) @ v, (
        *qkv(3, LENGTH, 16, dtype=dtype),
        padding,
    )


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.thinned(2)
def test_each_pass_takes_one_sweep(name):
    function, args = case(name)
    with running_on(tile_interpreter(block=64)):
        assert_agrees(function, args)
        (variant,) = regions_of(function, *leaves(args))
        for executable in (variant.forward, variant.backward().executable):
            assert sum(bool(sweep.products) for sweep in executable.sweeps) == 1


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("name", "dtype"), [("under -inf", torch.float16), ("nan_to_num", torch.bfloat16)], ids=str)
def test_in_half_precision(name, dtype):
    launches = []
    with running_on(gluon_simulator(launches)):
        assert_agrees(*case(name, dtype))
    assert len(launches) == 2


@pytest.mark.parametrize("name", ["nan_to_num", "by testing for NaN", "whole rows", "renormalised"])
@pytest.mark.parametrize("score", [math.nan, math.inf])
def test_a_score_that_is_not_finite_spoils_the_rows_that_it_does_in_eager(name, score):
    function, (q, *others) = case(name)
    q[:, [3, 100], 0] = score
    with running_on(tile_interpreter(block=64)):
        torch.testing.assert_close(
            softfuse.fuse(function, strict=True)(q, *others), function(q, *others), equal_nan=True
        )


def test_an_empty_row_that_is_divided_by_its_sum_is_nan():
    def function(q, k, v):
        p = scores(q, k).softmax(-1).tril(-1)
        return p / p.sum(-1, keepdim=True) @ v

    args = qkv(2, LENGTH, 16)
    with running_on(tile_interpreter(block=64)):
        got, wanted = (step(f, leaves(args)) for f in (softfuse.fuse(function, strict=True), function))
    torch.testing.assert_close((got[0], got[1][:2]), (wanted[0], wanted[1][:2]), equal_nan=True, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_float16_weights_keep_a_normaliser_that_brings_them_in_range():
    def function(q, k, v):
        e = (widen(scores(q, k)) + 12).exp()
        return (e / e.sum(-1, keepdim=True)).tril().to(v.dtype) @ v

    with running_on(gluon_simulator()):
        assert_agrees(function, qkv(2, LENGTH, 16, dtype=torch.float16))
