"""Functions whose tails a plain formula would lose."""

import math

import pytest
import torch
import torch.nn.functional as F
from backends import gluon_simulator, running_on
from oracle import assert_agrees, assert_fuses, qkv, step
from programs import hide_future, scores, widen

import softfuse


def at_each(function, points):
    """Its value and slope in a kernel. Each point is the one score of its row that counts."""
    fused = softfuse.fuse(lambda x, k: (function(x @ k.T) * torch.eye(1, len(k))).sum(-1).float(), strict=True)
    x = torch.stack([points, torch.zeros_like(points)], -1).requires_grad_()
    y = fused(x, torch.ones(300, 2))
    return y.detach().double(), torch.autograd.grad(y.sum(), x)[0][:, 0].double()


@pytest.mark.parametrize(("function", "low", "high"), [(torch.erfc, -8, 8), (torch.special.log_ndtr, -200, 11)])
def test_relative_errors(function, low, high):
    points = torch.cat([torch.linspace(low, high, 2000), torch.linspace(-1, 1, 201), torch.zeros(1)])
    exact = function(x := points.double().requires_grad_())
    for found, truth in zip(at_each(function, points), (exact, *torch.autograd.grad(exact.sum(), x)), strict=True):
        # The last bit of x changes exp(-x^2) by so much.
        assert ((found / truth - 1).abs() < 2e-6 + 3e-7 * x.square().clamp(max=144)).all()


def test_a_masked_score_has_no_tail():
    assert_fuses(lambda q, k, v: torch.erfc(-hide_future(scores(q, k))) @ v, qkv(1, 2, 70, 16))


@pytest.mark.parametrize("function", [torch.erfc, torch.special.log_ndtr])
def test_in_a_pipeline(function):
    def attention(q, k, v):
        return function(widen(scores(q, k))).softmax(-1).to(v.dtype) @ v

    with running_on(gluon_simulator([])):
        assert_agrees(attention, qkv(2, 140, 16, dtype=torch.bfloat16))


def test_float64_is_left_to_pytorch():
    function = lambda q, k, v: torch.erfc(scores(q, k)) @ v  # noqa: E731
    with pytest.warns(softfuse.FallbackWarning, match="no formula"):
        assert_agrees(function, qkv(2, 70, 16, dtype=torch.float64), softfuse.fuse(function))


def ranknet(s, grades):
    return F.binary_cross_entropy((s[:, None] - s).sigmoid(), (grades[:, None] > grades).to(s.dtype), reduction="sum")


@pytest.mark.parametrize("gap", [1, 30, 200])
def test_a_cross_entropy_of_probabilities_that_reach_0_and_1(gap):
    args = (torch.randn(300) + gap * (torch.arange(300) % 2)).requires_grad_(), torch.randint(4, (300,))
    found = step(softfuse.fuse(ranknet, strict=True), args)
    torch.testing.assert_close(found, step(ranknet, args), rtol=1e-4, atol=0.01)


@pytest.mark.parametrize("bad", [1.5, -0.1, math.nan])
def test_a_probability_out_of_range_raises_as_in_eager(bad):
    def function(p, target):
        return F.binary_cross_entropy(p[:, None] * p, target.expand(300, 300))

    p = torch.rand(300).index_fill(0, torch.tensor([7]), bad)
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        softfuse.fuse(function, strict=True)(p, torch.rand(300))
