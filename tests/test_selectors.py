"""Attention whose blocks are chosen by the scores of pooled queries or keys."""

import math

import pytest
import torch
from backends import Chunks, running_on, tile_interpreter
from oracle import assert_agrees, calls_of, leaves, qkv, sweep_tiles
from programs import scores

import softfuse

BLOCK = 64


def pooled(x):
    return x.unflatten(-2, (-1, BLOCK)).mean(-2)


def stretched(table):
    return table.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)


def best_two(table):
    return torch.zeros_like(table, dtype=torch.bool).scatter(-1, table.topk(2).indices, True)


def attend(q, k, v, seen):
    return scores(q, k).masked_fill(~seen, -math.inf).softmax(-1) @ v


def by_threshold(q, k, v):
    table = scores(pooled(q), pooled(k))
    return attend(q, k, v, stretched(table > table.mean(-1, keepdim=True)))


def by_mass(q, k, v):
    weights, order = scores(pooled(q), pooled(k)).softmax(-1).sort(descending=True)
    chosen = torch.zeros_like(order, dtype=torch.bool).scatter(-1, order, weights.cumsum(-1) - weights < 0.3)
    return attend(q, k, v, stretched(chosen))


def beside_coarse_attention(q, k, v):
    weights = scores(pooled(q), pooled(k)).softmax(-1)
    return attend(q, k, v, stretched(best_two(weights))) + (weights @ pooled(v)).repeat_interleave(BLOCK, -2)


def for_each_query(q, k, v):
    return attend(q, k, v, best_two(scores(q, pooled(k))).repeat_interleave(BLOCK, -1))


def as_a_bias(q, k, v):
    return (scores(q, k) + stretched(scores(pooled(q), pooled(k)).log_softmax(-1))).softmax(-1) @ v


@pytest.mark.parametrize("function", [by_threshold, by_mass, beside_coarse_attention, for_each_query, as_a_bias])
@pytest.mark.thinned(3)
def test_the_attention_fuses_at_each_length(function):
    fused = softfuse.fuse(function, strict=True)
    with running_on(Chunks):
        for length in (192, 256):
            assert_agrees(function, args := qkv(2, length, 8), fused)
        ((_, operands, _),) = calls_of(function, *args)
    assert max(x.numel() for x in operands) == args[0].numel()


def test_blocks_may_be_gathered():
    def function(q, k, v):
        chosen = scores(pooled(q), pooled(k)).topk(2).indices
        q, k, v = (x.unflatten(0, (-1, BLOCK)) for x in (q, k, v))
        return scores(q, k[chosen].flatten(1, 2)).softmax(-1) @ v[chosen].flatten(1, 2)

    fused = softfuse.fuse(function, strict=True)
    with running_on(Chunks):
        for length in (192, 256):
            assert_agrees(function, qkv(length, 8), fused)


def test_blocks_that_were_not_chosen_are_skipped():
    with running_on(tile_interpreter(block=64)):
        (call,) = calls_of(beside_coarse_attention, *leaves(qkv(2, 256, 8)))
        (kinds,) = sweep_tiles(*call).values()
    assert kinds.count_nonzero() == kinds.numel() // 2


def test_a_small_attention_that_feeds_a_larger_one_still_warns():
    def function(q, k, v):
        coarse = torch.fft.fft(scores(q, pooled(k))).real.softmax(-1) @ pooled(v)
        return scores(coarse, k).softmax(-1) @ v

    with running_on(Chunks), pytest.warns(softfuse.FallbackWarning, match="fft"):
        softfuse.fuse(function)(*qkv(2, 640, 8))


def test_whole_scores_that_many_heads_share_still_warn():
    def function(q, k, v):
        index = scores(q[0], k[0])
        return attend(q, k, v, index >= index.kthvalue(60).values[:, None])

    with running_on(Chunks), pytest.warns(softfuse.FallbackWarning, match="whole row"):
        softfuse.fuse(function)(*qkv(16, 100, 8))
