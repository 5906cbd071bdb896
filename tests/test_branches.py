"""Attention beside a product of low rank, whose result is no larger than attention's own."""

import pytest
import torch
from backends import Chunks, running_on
from oracle import assert_agrees, leaves, qkv, regions_of


def linear(q, k, v):
    return q[..., :8].relu() @ (k[..., :8].relu().mT @ v) / 100


def gated_by_its_statistic(s, v, other):
    gate = s.logsumexp(-1, keepdim=True).sigmoid()
    return gate * (s.softmax(-1) @ v) + (1 - gate) * other


JOINS = {
    "added": lambda s, v, other: s.softmax(-1) @ v + other,
    "concatenated": lambda s, v, other: torch.cat([s.softmax(-1) @ v[..., :16], other], -1),
    "in a loss": lambda s, v, other: (s.softmax(-1) @ v - other).square().mean(-1),
    "gated": gated_by_its_statistic,
    "adapted": lambda s, v, other: (o := s.softmax(-1) @ v) + o[..., :4] @ v[..., :4, :],
    "back into the scores": lambda s, v, other: (s * (s.tanh() @ v * other).mean(-1, True).tanh()).softmax(-1) @ v,
}


@pytest.mark.parametrize("name", JOINS)
def test_attention_stays_fused(name):
    def function(q, k, v):
        return JOINS[name](q @ k.mT / 6, v, linear(q, k, v))

    with running_on(Chunks):
        assert_agrees(function, args := qkv(2, 140, 32))
        sweeps = [x for variant in regions_of(function, *leaves(args)) for x in variant.forward.sweeps]
    assert any(x.rows.hint == x.columns.hint == 140 and len(x.products) == 2 for x in sweeps)
