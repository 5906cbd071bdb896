"""A mask or bias that attention recomputes is not stored for its other uses either."""

import pytest
import torch
from oracle import assert_agrees, assert_agrees_in_less_than, qkv, regions_of
from programs import hide_future, scores

import softfuse

LENGTH = 1024
USES = {
    "maximum": lambda bias, v: bias.max(-1).values,
    "sum of a function": lambda bias, v: bias.exp().sum(-1),
    "count": lambda bias, v: (bias > -1).sum(-2),
    "product": lambda bias, v: bias @ v,
    "second softmax": lambda bias, v: bias.softmax(-1) @ v,
    "one row": lambda bias, v: bias[..., -1, :].exp(),
    "over heads": lambda bias, v: bias.mean(0).amax(-1),
}


def assert_linear(function, args):
    assert_agrees_in_less_than(LENGTH**2, function, args)


@pytest.mark.parametrize("use", USES)
@pytest.mark.thinned(4)
def test_another_use_of_a_bias(use):
    def function(q, k, v, decay):
        bias = hide_future(decay[..., :, None] - decay[..., None, :], -30)
        return (scores(q, k) + bias).softmax(-1) @ v, USES[use](bias, v)

    assert_linear(function, (*qkv(2, LENGTH, 4), torch.randn(2, LENGTH)))


def test_a_product_with_the_mask():
    def function(q, k, v, keep):
        visible = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril() & keep
        return scores(q, k).masked_fill(~visible, -1e9).softmax(-1) @ v + visible.to(v.dtype) @ v

    assert_linear(function, (*qkv(2, LENGTH, 4), torch.arange(LENGTH) < 900))


def test_a_count_that_meets_a_tensor_as_large_as_the_mask():
    def function(q, k, v, ids):
        same = ids[:, None] == ids
        return scores(q, k).masked_fill(~same, -1e9).softmax(-1) @ v + v / same.sum(-1, keepdim=True)

    assert len(regions_of(function, *qkv(8, 64, 32), torch.arange(64) // 9)) == 2


@pytest.mark.parametrize("maximum", [lambda x: x.amax(-1, True), lambda x: x.max(-1, True).values])
def test_a_bias_that_is_stored_equals_its_maximum(maximum):
    def function(q, k, v, times):
        bias = (times[:, None] - times - 0.3).abs().neg().exp()
        return (scores(q, k) + bias).softmax(-1) @ v, bias == maximum(bias)

    _, is_largest = softfuse.fuse(function, strict=True)(*qkv(2, 300, 8), 30 * torch.randn(300))
    assert is_largest.any(-1).all()


def test_pairs_that_are_sliced_before_they_are_reduced():
    assert_linear(lambda x, y: (x[:, None] - y).abs()[1:, 1:].sum(1), torch.randn(2, LENGTH).unbind())


def test_a_bias_that_is_returned_or_meets_a_stored_matrix_gives_no_warning():
    def function(q, k, v, decay, dense):
        bias = decay[:, None] - decay
        return (scores(q, k) + bias).softmax(-1) @ v, bias.exp(), (bias[:, 1:] * dense).sum(-1)

    args = *qkv(2, 80, 16), torch.randn(80), torch.randn(80, 79)
    assert_agrees(function, args, softfuse.fuse(function, strict=True))


def decay(times):
    """Its peak is sharp, and a kernel's exponential may be just below PyTorch's."""
    return (times[:, None] - times - 0.3).abs().neg().exp()


def fourth(x):
    return x.topk(4).values[..., -1:]


def above(hidden):
    def function(q, k, v, times):
        bias = decay(times)
        return (scores(q, k) + bias).masked_fill(hidden(bias, times), -torch.inf).softmax(-1) @ v

    return function, (*qkv(2, 300, 8), 30 * torch.randn(300))


BY_PYTORCH = {
    "ranked": lambda bias, times: bias < fourth(bias),
    "by a column": lambda bias, times: bias < bias[:, :1].clamp(max=2),
    "looked up": lambda bias, times: bias < bias.gather(1, times.argsort()[:, None]).minimum(bias.amax(1, True)),
    "turned": lambda bias, times: bias.mT - bias.mT.kthvalue(297, -1, True).values < 0,
    "stacked": lambda bias, times: (both := torch.stack([bias, decay(0.7 * times)])) < fourth(both),
    "spelled twice": lambda bias, times: bias.sqrt() < fourth(bias.sqrt()),
    "by index": lambda bias, times: torch.zeros_like(bias).scatter(-1, bias.topk(4).indices, 1.0) == 0,
}


@pytest.mark.parametrize("name", BY_PYTORCH)
@pytest.mark.thinned(4)
def test_a_bias_keeps_the_element_that_gave_its_threshold(name):
    function, args = above(BY_PYTORCH[name])
    with pytest.warns(softfuse.FallbackWarning, match="is stored whole"):
        assert_agrees(function, args, softfuse.fuse(function))


def test_two_regions_keep_the_bits_of_a_bias_that_meets_its_maximum():
    function, args = above(lambda bias, times: bias < bias.amax(-1, True))
    assert [x.region.setting.shares_scores for x in regions_of(function, *args)] == [True, True]
    assert_agrees(function, args)


def test_a_returned_bias_equals_the_maximum_of_its_masked_copy():
    def function(q, k, v, times):
        masked = hide_future(bias := decay(times))
        return (scores(q, k) + masked).softmax(-1) @ v, bias, masked.amax(-1, True)

    _, bias, largest = softfuse.fuse(function, strict=True)(*qkv(2, 300, 8), 30 * torch.randn(300))
    assert (bias == largest).any(-1).all()


def test_a_returned_bias_may_be_normalised_without_a_warning():
    def function(q, k, v, times):
        bias = (bias := decay(times)) / bias.sum(-1, True).sqrt()
        return (scores(q, k) * bias) @ v, bias

    assert_agrees(function, (*qkv(2, 300, 8), torch.randn(300)))


def test_a_threshold_of_positions_stores_no_mask():
    def function(q, k, v):
        places = (torch.arange(LENGTH) * 0.37).sin()
        return scores(q, k).masked_fill(places[:, None] - places > places.max() / 4, -torch.inf).softmax(-1) @ v

    assert_linear(function, qkv(2, LENGTH, 4))
