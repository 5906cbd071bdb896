"""Programs that should keep the whole tiles and the few products of plain attention."""

import pytest
import torch
import torch.nn.functional as F
from backends import Chunks, running_on
from oracle import assert_agrees, leaves, qkv, regions_of
from programs import scores

SIDE = 12
N = SIDE * SIDE


def tiles(function, args):
    """The long axes of each sweep, and its number of products."""
    with running_on(Chunks):
        assert_agrees(function, args)
        (variant,) = regions_of(function, *leaves(args))
    sweeps = *variant.forward.sweeps, *variant.backward().executable.sweeps
    return [(x.rows.hint, x.columns.hint, len(x.products)) for x in sweeps]


@pytest.mark.parametrize("shape", [(2, SIDE, SIDE, 16), (2, N, 4, 4)])
def test_a_view_of_the_result(shape):
    def function(q, k, v):
        return (scores(q, k).softmax(-1) @ v).view(shape).tanh()

    assert tiles(function, qkv(2, N, 16)) == [(N, N, 2), (N, N, 5)]


def test_a_view_of_a_statistic():
    def function(q, k, v):
        s = scores(q, k)
        return s.softmax(-1) @ v, s.logsumexp(-1).view(2, SIDE, SIDE)

    assert tiles(function, qkv(2, N, 16)) == [(N, N, 2), (N, N, 5)]


def test_weights_that_no_product_has_made():
    def function(source, target, v):
        return F.leaky_relu(source + target.mT, 0.2).softmax(-1) @ v

    assert tiles(function, (*qkv(2, N, 1)[:2], torch.randn(2, N, 16))) == [(N, N, 1), (N, N, 2)]


def test_heads_that_are_made_by_a_product_for_each_token():
    def function(by_head, by_feature):
        q = (by_head @ by_feature).transpose(0, 1)  # a token has as many entries as there are tokens
        return scores(q, q).softmax(-1) @ q

    assert tiles(function, (torch.randn(N, 9, 2), torch.randn(N, 2, 16))) == [(N, N, 2), (N, N, 5)]
