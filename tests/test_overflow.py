"""Running sums that could overflow or cancel, mostly under a finite mask."""

import math

import pytest
import torch
from backends import Chunks, gluon_simulator, running_on, tile_interpreter
from oracle import assert_agrees, qkv, regions_of, step
from programs import positions, scores, widen

import softfuse
from softfuse.plan.target import GPU
from softfuse.runtime.cpu import CppBackend

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

LOWEST = torch.finfo(torch.float32).min
BACKENDS = {
    "cpu": (CppBackend, torch.float32),
    "chunks": (Chunks, torch.float32),
    "shares": (tile_interpreter(GPU, shares=3), torch.float32),
    "gluon": (gluon_simulator(), torch.bfloat16),
}
RESULTS = {
    "entropy": lambda s, v: s.logsumexp(-1) - (s.softmax(-1) * s).sum(-1),
    "down": lambda s, v: (s.softmax(-2) * s).sum(-2),
    "product": lambda s, v: (s.softmax(-1) * s).to(v.dtype) @ v,
    "prior": lambda s, v: (
        s.softmax(-1) * torch.where(is_near(s), torch.where(positions(s)[1] % 2 == 0, -3.0, -1.0), LOWEST)
    ).sum(-1),
    "varentropy": lambda s, v: ((logs := s.log_softmax(-1)).exp() * logs * logs).sum(-1),
}


def is_near(s):
    i, j = positions(s)
    return (j - i).abs() <= 40


def in_a_window(q, k):
    return (s := widen(scores(q, k))).masked_fill(~is_near(s), LOWEST)


@pytest.mark.parametrize("result", RESULTS)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.thinned(3)
def test_weights_times_masked_scores(backend, result):
    backend, dtype = BACKENDS[backend]
    with running_on(backend):
        assert_agrees(lambda q, k, v: RESULTS[result](in_a_window(q, k), v), qkv(1, 400, 32, dtype=dtype))


@pytest.mark.parametrize("backend", ["cpu", "gluon"])
def test_weights_times_a_bias_of_the_columns(backend):
    def function(q, k, prior):
        i, j = positions(s := widen(scores(q, k)) + prior)
        hidden = (i % 2 == 1) & ((j == 3) | (j == 390))
        return (s.masked_fill(hidden, -math.inf).softmax(-1) * prior).sum(-1)

    backend, dtype = BACKENDS[backend]
    prior = torch.rand(400).masked_fill((torch.arange(400) - 200).abs() > 50, LOWEST)
    prior[[3, 390]] = 0  # which every other row does not see
    with running_on(backend):
        assert_agrees(function, (*qkv(1, 400, 32, dtype=dtype)[:2], prior))


@pytest.mark.parametrize(
    "factor", [lambda n: (n.abs() / 8).clamp(max=30).exp(), lambda n: 9 * n * n], ids=["float", "int"]
)
def test_a_factor_that_float16_cannot_hold_under_the_mask(factor):
    def function(q, k, v):
        i, j = positions(s := in_a_window(q, k))
        return (s.softmax(-1) * factor(j - i)).to(v.dtype) @ (v / 64)

    with running_on(gluon_simulator(launches := [])):
        assert_agrees(function, qkv(1, 400, 32, dtype=torch.float16))
    assert len(launches) == 2


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nan_is_not_cleared_with_the_sums(backend):
    def function(q, k, w, bias):
        e = ((s := widen(scores(q, k)) + bias) - s.amax(-1, keepdim=True)).exp()
        return (e * w).sum(-1) / (e * w * w).sum(-1)

    backend, dtype = BACKENDS[backend]
    (q, k, _), bias = qkv(1, 600, 32, dtype=dtype), torch.zeros(600, 600)
    bias[:, 280:300], bias[3, 5], bias[4, 595] = 500, math.nan, math.nan
    with running_on(backend):
        found = softfuse.fuse(function, strict=True)(q, k, torch.rand(600, 600), bias)
    assert found[0].isnan().nonzero().flatten().tolist() == [3, 4]


def divergence(s, t):
    a, b = s.log_softmax(-1), t.log_softmax(-1)
    return (a.exp() * (a - b)).sum(-1)


@pytest.mark.parametrize("fill", [-1e9, LOWEST, torch.tensor(-1e9)])
@pytest.mark.parametrize(
    ("is_added", "shape"), [(False, (300, 300)), (True, (300, 300)), (True, (300, 1)), (True, (300,))]
)
@pytest.mark.thinned(2)
def test_the_divergence_of_two_empty_rows_is_0(fill, is_added, shape):
    def function(q, k, v, hidden):
        mask = torch.zeros(hidden.shape).masked_fill(hidden, fill)
        return divergence(*(s + mask if is_added else s.masked_fill(hidden, fill) for s in (q @ k.mT, q @ v.mT)))

    args, hidden = qkv(1, 300, 4), torch.rand(shape) < 0.5
    hidden[3 if len(shape) > 1 else ...] = True
    found = softfuse.fuse(function, strict=True)(*args, hidden)
    torch.testing.assert_close(found, function(*args, hidden), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("offsets", [(0, 0), (-100, -100), (0, 50)], ids=str)
@pytest.mark.parametrize("backend", ["cpu", pytest.param("shares", marks=pytest.mark.thorough)])
def test_the_divergence_of_nearby_distributions_in_one_sweep(backend, offsets):
    def function(ours, theirs, words, a, b):
        return divergence(ours @ words.T + a, theirs @ words.T + b)

    ours, words, bias = torch.randn(300, 32), torch.randn(2000, 32) / 4, torch.randn(2000)
    args = ours, ours + torch.randn(300, 32) / 100, words, *(bias + x for x in offsets)
    with running_on(BACKENDS[backend][0]):
        assert_agrees(function, args)
        (variant,) = regions_of(function, *args)
        assert len(variant.forward.sweeps) == 1


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.thinned(3)
def test_the_divergence_of_scaled_scores_in_a_window(backend):
    backend, dtype = BACKENDS[backend]
    with running_on(backend):
        assert_agrees(lambda q, k, v: divergence(in_a_window(q, k), in_a_window(q, v)), qkv(1, 400, 32, dtype=dtype))
        assert_agrees(lambda q, k, v: divergence(widen(q @ k.mT) / 4, 3 * widen(q @ v.mT)), qkv(1, 200, 8, dtype=dtype))


STATISTICS = {
    "entropy": RESULTS["entropy"],
    "gap": lambda s, v: (s.softmax(-1) * (s.amax(-1, keepdim=True) - s)).sum(-1),
    "by logarithms": lambda s, v: (s.log_softmax(-1).exp() * s).sum(-1),
    "with a temperature": lambda s, v: -((s / 2).softmax(-1) * (s / 4 + 1)).sum(-1),
    "soft labels": lambda s, v: s.logsumexp(-1) - (s.detach().div(2).softmax(-1) * s).sum(-1),
    "a product": lambda s, v: ((s.softmax(-1) * s) @ v.sigmoid())[..., 0],
}


@pytest.mark.parametrize("statistic", STATISTICS)
@pytest.mark.parametrize("is_added", [False, True])
@pytest.mark.thinned(4)
def test_a_statistic_of_rows_that_are_all_padding_is_finite(statistic, is_added):
    def function(q, k, v, is_real):
        i, j = positions(s := scores(q, k))
        hidden, lowest = (j > i) | ~is_real, torch.finfo(s.dtype).min
        masked = s + torch.zeros_like(s).masked_fill(hidden, lowest) if is_added else s.masked_fill(hidden, lowest)
        return STATISTICS[statistic](masked, v) * is_real

    assert_agrees(function, (*qkv(1, 256, 16), torch.arange(256) >= 3))


@pytest.mark.parametrize("pick", [torch.mul, lambda x, mask: torch.where(mask, x, 0)], ids=["times", "where"])
def test_a_mean_of_scores_whose_weights_are_all_tiny(pick):
    def function(q, k, bias, is_other):
        s = scores(q, k) + bias
        p = s.softmax(-1)
        return (p * pick(s, is_other)).sum(-1) / (p * is_other).sum(-1)

    args = *qkv(1, 200, 8)[:2], 75.0 * (torch.arange(200) == 7), torch.arange(200) != 7
    torch.testing.assert_close(softfuse.fuse(function, strict=True)(*args), function(*args), rtol=1e-3, atol=1e-3)


def test_a_mean_score_that_is_small_beside_the_largest():
    q, k = torch.randn(40, 16) / 30, torch.randn(30000, 16) / 30
    assert_agrees(lambda q, k: ((s := q @ k.T).softmax(-1) * s).sum(-1), (q, k))


def test_other_scores_less_a_statistic_that_is_far_from_their_maximum():
    def function(q, k, v, outlier):
        t = q @ v.mT + outlier
        weights = (q @ k.mT).masked_fill(outlier > 0, -math.inf).softmax(-1)
        return (weights * (t - t.amax(-1, keepdim=True).clamp(max=1))).sum(-1)

    assert_agrees(function, (*qkv(1, 200, 8), 1e5 * (torch.arange(200) == 7)))


def test_a_mean_of_scores_far_below_a_clamped_maximum():
    def function(q, k, bias):
        s = scores(q, k) + bias - 72
        e = (s - s.amax(-1, keepdim=True).clamp(min=0).detach()).exp()
        return (e * s).sum(-1) / e.sum(-1)

    assert_agrees(function, (*qkv(1, 200, 8)[:2], torch.randn(200, 200)))


@pytest.mark.parametrize("dim", [-1, -2, 0])
def test_the_gradient_of_a_maximum_that_is_nan(dim):
    def function(q, k, bias):
        return (q @ k.mT + bias).amax(dim).sum(-1)

    bias = torch.zeros(70, 70)
    bias[3, 5] = math.nan
    args = [*(torch.randn(3, 70, 8, requires_grad=True) for _ in range(2)), bias]
    _, expected = step(function, args)
    _, found = step(softfuse.fuse(function, strict=True), args)
    assert all(x.isnan().any() for x in expected)
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("bounds", [(-1e8, 1e8), (0, None), (None, 1)])
def test_a_clamp_passes_no_gradient_to_a_nan(bounds):
    def function(x, grades):
        return ((x[:, None] - x).clamp(*bounds) * (grades[:, None] > grades)).sum()

    args = torch.randn(129).index_fill(0, torch.tensor([40]), math.nan).requires_grad_(), torch.randint(4, (129,))
    torch.testing.assert_close(step(softfuse.fuse(function, strict=True), args)[1], step(function, args)[1])
