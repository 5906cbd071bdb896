"""A constant scale behind the pivot, and a mask that is added in half precision: neither is left in a full tile."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from backends import gluon_simulator, running_on, tile_interpreter
from oracle import assert_agrees, calls_of, leaves, qkv, step, sweep_tiles
from programs import hide_future, positions

import softfuse
from softfuse.plan.skipping import FULL
from softfuse.plan.target import GPU

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
LOWEST = torch.finfo(torch.bfloat16).min
BACKENDS = {
    "C++": contextlib.nullcontext,
    "tiles": lambda: running_on(tile_interpreter(GPU, 64)),
    "gluon": lambda: running_on(gluon_simulator()),
}
on_each_backend = pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)


def added(q, k, v, mask):
    return (q @ k.mT / math.sqrt(32) + mask.detach()).softmax(-1, dtype=torch.float32).to(v.dtype) @ v


def filled(q, k, v, mask):
    return (q @ k.mT / math.sqrt(32)).masked_fill(mask != 0, LOWEST).softmax(-1) @ v


def causal_mask(length, fill=LOWEST, padding=0):
    """The rows of the left padding see nothing."""
    hidden = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    hidden[..., :padding] = True
    return torch.zeros(hidden.shape).masked_fill(hidden, fill).bfloat16()


def full_shares(function, args):
    with running_on(tile_interpreter(GPU, 64)):
        (call,) = calls_of(function, *leaves(args))
        return [float((kinds == FULL).float().mean()) for kinds in sweep_tiles(*call, backward=True).values()]


@on_each_backend
@pytest.mark.parametrize("fill", [LOWEST, -1e4, -3.0, -math.inf])
@pytest.mark.thinned(4)
def test_an_added_mask_with_empty_rows(fill, backend):
    """A finite one absorbs their scores as it does in eager, which float64 does not show."""
    args = (*qkv(1, 2, 264, 32, dtype=torch.bfloat16), causal_mask(264, fill, padding=9))
    with backend():
        assert_agrees(added, args)
        found = softfuse.fuse(added, strict=True)(*args)
    torch.testing.assert_close(found[:, :, :9], added(*args)[:, :, :9], atol=0.01, rtol=0.02, equal_nan=True)


@on_each_backend
def test_a_score_is_not_rounded_where_its_mask_is_0(backend):
    """Bfloat16 has no number between 512 and 516. The keys lie in a full tile and in a masked one."""
    q, k, v = torch.zeros(3, 1, 2, 256, 32).bfloat16()
    q[..., :2], k[..., [3, 130], 0], k[..., 130, 1], v[..., 130, :] = 1, 512, 1, 1

    def function(q, k, v, mask):
        return (q @ k.mT + mask).softmax(-1) @ v

    with backend():
        found = softfuse.fuse(function, strict=True)(q, k, v, causal_mask(256))[:, :, 130:]
    torch.testing.assert_close(found, torch.ones_like(found).sigmoid(), atol=0.005, rtol=0)


@on_each_backend
@pytest.mark.parametrize("function", [added, filled])
def test_rows_of_one_huge_score_have_no_gradient(function, backend):
    """Both passes must find the largest weight to be exactly 1, whatever kind of tile each has it in."""
    q, k, v = qkv(1, 2, 256, 32, dtype=torch.bfloat16)
    q, k, v = (x.requires_grad_() for x in (q * 1e9, k, v.round()))
    with backend():
        out = softfuse.fuse(function, strict=True)(q, k, v, causal_mask(256))
        to_q, to_k = torch.autograd.grad(out, (q, k), torch.ones_like(out))
    chosen = hide_future(q.double() @ k.double().mT).argmax(-1, keepdim=True)
    assert torch.equal(out, v.gather(2, chosen.expand_as(v))) and not to_q.any() and not to_k.any()


def test_a_mask_that_only_an_outer_transform_learns_has_a_gradient_where_it_is_0():
    def penalty(function, q, k, v, mask):
        return torch.func.grad(lambda q: function(q, k, v, mask).square().sum())(q).square().sum()

    def function(q, k, v, mask):
        return (q @ k.mT / 4 + mask).softmax(-1) @ v

    args = (*qkv(1, 2, 80, 16, dtype=torch.bfloat16), torch.zeros(80, 80).bfloat16())
    found = torch.func.grad(penalty, 4)(softfuse.fuse(function, strict=True), *args)
    exact = torch.func.grad(penalty, 4)(function, *(x.double() for x in args))
    assert (found - exact).norm() < 0.02 * exact.norm()


USES_OF_THE_PIVOT = {
    "logsumexp": lambda s, v, sinks: (s.softmax(-1).to(v.dtype) @ v, s.logsumexp(-1)),
    "sinks": lambda s, v, sinks: torch.cat([s, sinks.expand(1, 2, 200, 1)], -1).softmax(-1)[..., :-1].to(v.dtype) @ v,
    "logged": lambda s, v, sinks: (s.softmax(-1).to(v.dtype) @ v, s.detach().amax(-1)),
    "logged by max": lambda s, v, sinks: (s.softmax(-1).to(v.dtype) @ v, s.detach().max(-1).values),
}


@on_each_backend
@pytest.mark.parametrize("finish", USES_OF_THE_PIVOT.values(), ids=USES_OF_THE_PIVOT)
@pytest.mark.parametrize("size", [1, 30])
@pytest.mark.thinned(5)
def test_a_pivot_with_other_uses_is_scaled_again(size, finish, backend):
    def function(q, k, v, sinks):
        i, j = positions(s := (q @ k.mT).to(sinks.dtype) * 0.3)
        return finish(s.masked_fill((j > i) | (i == 5), -math.inf), v, sinks)

    q, k, v = qkv(1, 2, 200, 32, dtype=torch.bfloat16)
    with backend():
        assert_agrees(function, (q * size, k, v, torch.randn(2, 1, 1) * size))


@pytest.mark.parametrize("finish", USES_OF_THE_PIVOT.values(), ids=USES_OF_THE_PIVOT)
def test_its_scores_are_not_scaled_first(finish):
    def function(q, k, v, sinks):
        return finish(hide_future((q @ k.mT).float() * 0.3), v, sinks)

    with running_on(tile_interpreter(GPU, 64)):
        ((variant, *_),) = calls_of(function, *qkv(1, 2, 200, 32, dtype=torch.bfloat16), torch.randn(2, 1, 1))
    (pivot,) = (x for sweep in variant.forward.sweeps for x in sweep.nodes if x.op == "pivot")
    assert [x.op for x in pivot.args[0].args if x.inexact] == ["sum"]


def emptied(s, bias):
    return {"filled": (s * 0.3).masked_fill(bias != 0, -math.inf), "biased": (s + bias) / 8}


@on_each_backend
@pytest.mark.parametrize("how", ["filled", "biased"])
def test_an_empty_row_leaves_all_weight_to_the_lowest_sink(how, backend):
    def function(q, k, v, bias):
        sink = bias.new_full((1, 2, 200, 1), torch.finfo(torch.float32).min)
        s = torch.cat([emptied((q @ k.mT).float(), bias)[how], sink], -1)
        return s.softmax(-1)[..., :-1].to(v.dtype) @ v, s.logsumexp(-1)

    bias = torch.zeros(200, 1).index_fill(0, torch.tensor(5), -math.inf)
    with backend():
        out, total = softfuse.fuse(function, strict=True)(*qkv(1, 2, 200, 32, dtype=torch.bfloat16), bias)
    assert not out[:, :, 5].any() and (total[:, :, 5] == torch.finfo(torch.float32).min).all()


@on_each_backend
def test_an_empty_row_less_an_infinite_shift_is_nan(backend):
    def function(q, k, v, bias):
        return ((q @ k.mT + bias) / 8 - bias).exp() @ v

    bias = torch.zeros(200, 1).index_fill(0, torch.tensor(5), -math.inf)
    with backend():
        out = softfuse.fuse(function, strict=True)(*qkv(200, 32), bias)
    assert torch.equal(out.isnan(), bias.isinf().expand_as(out))


KEPT_KEYS = {
    "filled": lambda s, keep: s.masked_fill(~keep, -math.inf).softmax(-1),
    "added": lambda s, keep: (s + (~keep).to(s.dtype) * LOWEST).softmax(-1),
    "filled twice": lambda s, keep: s.masked_fill(~keep, -math.inf).softmax(-1).masked_fill(~keep, 0),
    "without NaN": lambda s, keep: s.masked_fill(~keep, -math.inf).softmax(-1).nan_to_num(),
}


@pytest.mark.parametrize("weights", KEPT_KEYS.values(), ids=KEPT_KEYS)
def test_unpadded_keys_have_full_tiles_in_every_sweep(weights):
    def function(q, k, v, keep):
        return weights(q @ k.mT / 4, keep) @ v

    args = (*qkv(1, 2, 256, 16, dtype=torch.bfloat16), torch.arange(256) < 150)
    assert full_shares(function, args) == [0.5] * 3


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_poisoned_cotangent_does_not_reach_masked_keys(poison):
    """Their weights are 0, but only their mask keeps the product with it from being NaN."""
    q, k, v = leaves(qkv(1, 1, 256, 32, dtype=torch.bfloat16))
    with running_on(gluon_simulator()):
        out = softfuse.fuse(lambda q, k, v: hide_future(q @ k.mT / 4).softmax(-1) @ v, strict=True)(q, k, v)
        (to_k,) = torch.autograd.grad(out, k, torch.ones_like(out).index_fill(2, torch.tensor(150), poison))
    assert to_k[0, 0].isfinite().all(-1).tolist() == [key > 150 for key in range(256)]


@pytest.mark.parametrize("factor", [-2.0, 0.0, 1e-42, 1e30])
def test_an_absorbed_factor_of_any_kind(factor):
    """One row's factor has no logarithm, or a large one."""

    def function(q, k, v, gain):
        return (hide_future(q @ k.mT / 4).softmax(-1) * gain.detach()).to(v.dtype) @ v

    gain = torch.ones(256, 1).index_fill(0, torch.tensor(200), factor)
    with running_on(gluon_simulator()):
        assert_agrees(function, (*qkv(1, 1, 256, 32, dtype=torch.bfloat16), gain))


@on_each_backend
@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_a_divisor_whose_square_is_out_of_range(size, backend):
    def function(q, k, v, divisor):
        return (hide_future(q @ k.mT / 4).softmax(-1) / divisor.detach()).to(v.dtype) @ v

    with backend():
        assert_agrees(function, (*qkv(1, 1, 256, 32, dtype=torch.bfloat16), torch.full((256, 1), size)))


USES_OF_WEIGHTS = {
    "transposed": lambda p, v: p.mT @ v,
    "root": lambda p, v: p.sqrt() @ v,
    "Sinkhorn": lambda p, v: (p / p.sum(-2, keepdim=True)) @ v,
}


@pytest.mark.parametrize("shift", [-60, 60])
@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.parametrize("use", USES_OF_WEIGHTS.values(), ids=USES_OF_WEIGHTS)
@pytest.mark.thinned(3)
def test_a_normaliser_whose_square_is_out_of_range(is_gated, shift, use):
    def function(q, k, v, shift, gate):
        total = (e := (q @ k.mT / 4 + shift.detach()).exp()).sum(-1, keepdim=True)
        return use(e / (total * gate if is_gated else total), v)

    assert_agrees(function, (*qkv(128, 16), torch.tensor(float(shift)), torch.rand(128, 1) + 0.5))


@pytest.mark.parametrize("is_gate_first", [True, False])
def test_a_gate_that_makes_up_for_its_normaliser(is_gate_first):
    def function(q, k, v, shift, gate):
        total = (e := (q @ k.mT / 4 + shift.detach()).exp()).sum(-1, keepdim=True)
        return (e / (gate.detach() * total if is_gate_first else total * gate.detach())) @ v * gate.detach()

    fused = softfuse.fuse(function, strict=True)
    for shift, gate in [(70.0, 1e-6), (60.0, 1e-13), (-60.0, 1e13)]:
        assert_agrees(function, (*qkv(128, 16), torch.tensor(shift), (torch.rand(128, 1) + 0.5) * gate), fused)


def test_a_divisor_that_is_squared_again_and_again():
    def function(q, k, v):
        divisor = 1 + (s := q @ k.mT / 4).mean(-1, keepdim=True) / 1000
        for _ in range(8):
            divisor = divisor * divisor
        return s.sigmoid() @ v / divisor

    assert_agrees(function, qkv(128, 16))


def test_no_two_rows_or_columns_drop_alike():
    def function(q, k, v):
        return (p := F.dropout((q @ k.mT).sigmoid(), 0.5)) @ v, p

    (_, p), _ = step(softfuse.fuse(function, strict=True), leaves(qkv(1024, 16)))
    signs = (p != 0).float() * 2 - 1
    for lines in (signs, signs.T):  # the largest of half a million standard normals passes 6 once in 1,000 draws
        assert ((lines @ lines.T).fill_diagonal_(0) / 32).abs().max() < 6
