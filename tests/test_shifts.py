"""Maxima that the user subtracts for stability."""

import math

import pytest
import torch
from backends import running_on, tile_interpreter
from oracle import assert_agrees, leaves, qkv, regions_of
from programs import hide_future, positions, scores

from softfuse.plan.target import HOPPER

LENGTH = 100
LOWEST = torch.finfo(torch.float32).min


def lowered(s):
    return s - s.amax(-1, keepdim=True)


def future(s):
    i, j = positions(s)
    return j > i


def first_rows(s):
    return positions(s)[0] < 5


def normalised(s, denominator, guard=lambda top: top):
    e = (s - guard(s.amax(-1, keepdim=True))).exp()
    return e / denominator(e.sum(-1, keepdim=True))


def with_sink(s):
    sink = positions(s)[0].sin() * 3
    top = torch.maximum(s.max(-1, keepdim=True).values, sink)
    return (e := (s - top).exp()) / (e.sum(-1, keepdim=True) + (sink - top).exp())


def with_empty_rows(s):
    return hide_future(s).masked_fill(first_rows(s), -math.inf)


def in_one_where_zero(total):
    return torch.where(total == 0, 1, total)


def sweeps(weights, dtype=torch.float32):
    """Those with products in each pass, once the values have been checked."""

    def function(q, k, v):
        return weights(scores(q, k)) @ v

    args = qkv(2, LENGTH, 16, dtype=dtype)
    with running_on(tile_interpreter(*[HOPPER] * (dtype == torch.bfloat16), block=64)):
        assert_agrees(function, args)
        (variant,) = regions_of(function, *leaves(args))
        return [sum(bool(x.products) for x in y.sweeps) for y in (variant.forward, variant.backward().executable)]


IGNORED = {
    "before a finite mask": lambda s: lowered(s).masked_fill(future(s), LOWEST).softmax(-1),
    "before a bias": lambda s: (lowered(s) - positions(s)[1] / 10).softmax(-1),
    "before a scale": lambda s: (lowered(s) / -2).softmax(-1),
    "between two masks": lambda s: hide_future(lowered(s.masked_fill(first_rows(s), LOWEST))).softmax(-1),
    "of a log-softmax": lambda s: (s.log_softmax(-1) + positions(s)[1].sin()).softmax(-1),
    "of all scores": lambda s: (s - s.max()).softmax(-1),
    "with an epsilon": lambda s: normalised(s, lambda total: total + 1e-8),
    "with a floor": lambda s: normalised(s, lambda total: total.clamp(min=1e-8)),
    "before a large scale": lambda s: (lowered(s) * 3).softmax(-1),
    "beside a sink": with_sink,
    "made finite": lambda s: normalised(with_empty_rows(s), in_one_where_zero, lambda top: top.nan_to_num(neginf=0)),
    "clamped": lambda s: normalised(with_empty_rows(s), lambda x: x.clamp(min=0.1), lambda top: top.clamp(min=2)),
}


@pytest.mark.parametrize("name", IGNORED)
@pytest.mark.thinned(2)
def test_one_that_changes_nothing_costs_no_sweep(name):
    assert sweeps(IGNORED[name]) == [1, 1]


def test_a_threshold_passes_it_no_gradient():
    assert sweeps(lambda s: torch.where(lowered(s) > -1, lowered(s), -math.inf).softmax(-1)) == [2, 1]


UNSHIFTED = {
    "a second maximum": lambda s, top: (s - top).exp().amax(-1, keepdim=True) * top.exp(),
    "a sum": lambda s, top: (s - top).exp().sum(-1, keepdim=True) * top.exp(),
    "a sum in the denominator": lambda s, top: (-top).exp() / (s - top).exp().sum(-1, keepdim=True),
    "a sink": lambda s, top: ((e := (s - top).exp()) / (e.sum(-1, keepdim=True) + (-top).exp())).sum(-1),
    "added again": lambda s, top: (s - top + top).exp().sum(-1),
}


@pytest.mark.parametrize("name", UNSHIFTED)
def test_an_empty_row_keeps_its_nan_where_the_maximum_comes_back(name):
    def function(q, k):
        s = with_empty_rows(scores(q, k))
        return UNSHIFTED[name](s, s.amax(-1, keepdim=True))

    with running_on(tile_interpreter(block=64)):
        assert_agrees(function, qkv(2, LENGTH, 16)[:2])


def test_half_precision_neglects_a_larger_epsilon():
    assert sweeps(lambda s: normalised(s, lambda total: total + 1e-5), torch.bfloat16) == [1, 1]
    assert sweeps(lambda s: normalised(s, lambda total: total + 1e-5)) == [1, 2]


def test_float64_neglects_no_epsilon():
    assert sweeps(IGNORED["with an epsilon"], torch.float64) == [1, 2]


NEEDED = {
    "before a mild mask": lambda s: lowered(s).masked_fill(future(s), -3).softmax(-1),
    "before a scale for each key": lambda s: (lowered(s) * positions(s)[1].cos()).softmax(-1),
    "of each column": lambda s: (s - s.amax(-2, keepdim=True)).softmax(-1),
    "with a floor above 1": lambda s: normalised(s, lambda total: total.clamp(min=9)),
    "with a test above 1": lambda s: normalised(s, lambda total: torch.where(total < 9, 1, total)),
    "raised in some rows": lambda s: normalised(
        s, lambda total: total.clamp(min=0.5), lambda top: torch.where(top > 2.5, top + 9, top)
    ),
    "clamped in one place only": lambda s: (
        (s - s.amax(-1, keepdim=True).clamp(min=2.5)).exp() / lowered(s).exp().sum(-1, keepdim=True)
    ),
    "after a finite mask": lambda s: (lowered(s.masked_fill(first_rows(s), -1e9)) + s).softmax(-1),
    "between finite masks": lambda s: (
        lowered(s.masked_fill(first_rows(s), LOWEST)).masked_fill(future(s), LOWEST).softmax(-1)
    ),
    "before masks that cancel": lambda s: (
        lowered(s).masked_fill(future(s), LOWEST) - s.sin().masked_fill(future(s), LOWEST)
    ).softmax(-1),
    "before a large scale and a bias": lambda s: (lowered(s) * 30 + s.sin()).softmax(-1),
    "after an epsilon": lambda s: lowered(normalised(s, lambda total: total + 1e-8) * 9).exp(),
    "with an epsilon beside a mask": lambda s: (e := lowered(s * 9).exp().tril()) / (e.sum(-1, keepdim=True) + 1e-8),
}


@pytest.mark.parametrize("name", NEEDED)
@pytest.mark.thinned(2)
def test_one_that_changes_the_result_stays(name):
    assert sweeps(NEEDED[name]) != [1, 1]
