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


def with_threshold(threshold):
    """Eager keeps the element that gave the threshold. A kernel's exponential may be just below PyTorch's."""

    def function(q, k, v, times):
        bias = (times[:, None] - times - 0.3).abs().neg().exp().mT
        return (scores(q, k) + bias).masked_fill(bias < threshold(bias), -torch.inf).softmax(-1) @ v

    return function, (*qkv(2, 300, 8), 30 * torch.randn(300))


@pytest.mark.parametrize("threshold", [lambda x: x.topk(4)[0][:, -1:], lambda x: x.kthvalue(297, -1, True)[0]])
def test_a_bias_that_pytorch_ranks_is_read_and_reported(threshold):
    function, args = with_threshold(threshold)
    with pytest.warns(softfuse.FallbackWarning, match="is stored whole, since PyTorch runs its `(topk|kthvalue)`"):
        assert_agrees(function, args, softfuse.fuse(function))


def test_two_regions_keep_the_bits_of_a_bias_that_meets_its_maximum():
    function, args = with_threshold(lambda x: x.amax(-1, True))
    assert [x.region.setting.shares_scores for x in regions_of(function, *args)] == [True, True]
    assert_agrees(function, args)
