"""What a pipeline leaves out of a tile: rescaling, a shift and a factor for each score, and shuffles of sums."""

import math

import pytest
import test_hopper
import torch
from backends import gluon_simulator, in_slices, running_on
from hopper_cases import given_mask, late_peaks, program
from oracle import qkv, regions_of
from programs import hide_future, positions, scores

import softfuse

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def simulated(function, args):
    """For each pipeline, the events of its first consumer in each block."""
    launches = test_hopper.simulated(function, args, few_blocks=False)
    return [[block[0] for block in kernel.trace] for _, kernel in launches]


def rescaled(events):
    return [x.detail for x in events if x.kind == "rescale"]


def listing(function, args):
    with running_on(gluon_simulator()):
        return softfuse.explain(function, *(x.requires_grad_(x.is_floating_point()) for x in args)).kernels


def test_sums_are_rescaled_only_where_a_maximum_leaps():
    (first_head, second_head), _ = simulated(*late_peaks())
    assert rescaled(first_head) == [True, True, False]
    assert rescaled(second_head) == [True, False, False]  # its peak is among the other consumer's rows


def test_the_nearest_tile_comes_first_so_that_a_bias_soon_leaves_the_pivot_alone():
    def function(q, k, v):
        i, j = positions(s := scores(q, k))
        return hide_future(s + (j - i) / 32).softmax(-1).to(v.dtype) @ v

    (last_rows, *_), _ = simulated(function, qkv(1, 512, 32, dtype=torch.bfloat16))
    assert rescaled(last_rows)[2:] == [False, False]  # the second may still move it, for a row that has seen few keys


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("peak", [3.0, 15.0, 50.0, 8e3, -8e3])
def test_a_peak_of_any_height(peak, dtype):
    simulated(*late_peaks(peak, dtype))


@pytest.mark.parametrize("size", [1e6, 1e12])
def test_rows_of_one_huge_score_have_no_gradient(size):
    """An offset that was rounded, or a largest weight that is not 1, would give one as large as the queries."""
    function, (q, k, v) = program("plain", length=256, heads=1)()
    q, k, v = (x.requires_grad_() for x in (q * size, k, v.round()))
    with running_on(gluon_simulator()):
        out = softfuse.fuse(function, strict=True)(q, k, v)
        to_q, to_k, to_v = torch.autograd.grad(out, (q, k, v), torch.ones_like(out))
    chosen = (q.double() @ k.double().mT).argmax(-1).flatten()
    assert torch.equal(out, v[:, :, chosen]) and not to_q.any() and not to_k.any()
    assert torch.equal(to_v[0, 0, :, 0], chosen.bincount(minlength=256).to(v.dtype))


def test_a_full_tile_with_a_huge_pivot_still_gets_its_mask():
    function, (q, *others) = given_mask(256, 64)
    simulated(function, (q * 100, *others[:2], torch.ones_like(others[2])))


@pytest.mark.parametrize("sign", [1, -1, 0])
def test_a_factor_of_any_sign(sign):
    def function(q, k, v, shift, factor):
        return ((scores(q, k) - shift).exp() * factor).to(v.dtype) @ v

    simulated(function, (*qkv(1, 256, 32, dtype=torch.bfloat16), torch.rand(256), (torch.rand(256) + 1) * sign))


WEIGHTS = {
    "softmax": (True, lambda s: s.softmax(-1)),
    "by hand": (True, lambda s: (e := ((s - s.amax(-1, keepdim=True)) / 3).exp()) / e.sum(-1, keepdim=True)),
    "gated": (True, lambda s: s.softmax(-1) * s.sigmoid()),
    "difference": (True, lambda s: s.softmax(-1) - (s * 2).softmax(-1) / 2),
    "complement": (False, lambda s: 1 - s.softmax(-1)),
    "power": (False, lambda s: (e := (s - s.amax(-1, keepdim=True)).exp() ** 50) / e.sum(-1, keepdim=True)),
    "logarithm": (False, lambda s: s.softmax(-1) * s.log_softmax(-1)),
    "tied": (False, lambda s: s.softmax(-1) * (s < s.amax(-1, keepdim=True))),
}


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.thinned(2)
def test_only_plain_weights_take_shortcuts(name):
    is_plain, weights = WEIGHTS[name]
    args = qkv(1, 300, 32, dtype=torch.bfloat16)

    def function(q, k, v):
        return weights(scores(q, k).float()).to(v.dtype) @ v

    assert [x.region.setting.plain_weights for x in regions_of(function, *args)] == [is_plain]
    simulated(function, args)


def test_the_gradient_of_a_cross_entropy_keeps_every_bit_of_its_weights():
    def function(q, k):
        return torch.nn.functional.cross_entropy((q @ k.mT).float(), torch.arange(256))

    kernels = listing(function, qkv(256, 32, dtype=torch.bfloat16)[:2])
    assert sum("warp_specialize" in x for x in kernels) == 2
    assert not any("tl.fma" in x or "<= 3.0" in x for x in kernels)


def test_float16_weights_with_another_factor_keep_their_range():
    def function(q, k, v, gain):
        return ((q @ k.mT).softmax(-1) * gain) @ v

    q, k, v = torch.zeros(128, 32), torch.zeros(256, 32), torch.rand(256, 32) / 1024
    q[:, 0], k[128:, 0] = 1, 2  # a pivot of 0 would make the later weights over 7
    args = [x.half() for x in (q, k, v, torch.full((256,), 3e4))]
    with running_on(gluon_simulator()):
        torch.testing.assert_close(softfuse.fuse(function, strict=True)(*args), function(*args), rtol=5e-3, atol=0)


def test_a_nan_among_the_scores_reaches_its_row():
    function, (q, k, v) = program("plain", length=384, heads=1)()
    q[..., 5, 0], k[..., 7, 1], q[..., 1] = math.nan, math.inf, -1
    q[..., 9, 1] = 1
    with running_on(gluon_simulator()):
        found = softfuse.fuse(function, strict=True)(q, k, v)
    assert found.isnan().any(-1).flatten().nonzero().flatten().tolist() == [5, 9]


def test_sums_of_rows_are_added_up_once_also_in_slices():
    function, args = program("forgetting")()
    with in_slices():
        simulated(function, args)
    assert sum("def sum_by_lane" in x for x in listing(function, args)) == 2
