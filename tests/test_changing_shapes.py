"""What is decided at one shape must not spoil the calls at another."""

import math

import pytest
import torch
from backends import Chunks, noting_sweeps, running_on, tile_interpreter
from oracle import assert_agrees, leaves, qkv, sweep_tiles
from programs import positions, scores

import softfuse
from softfuse.frontend.call import RegionCall
from softfuse.observe import recording


def split_at_the_memory(q, k, v, known):
    s = scores(q, k)
    return torch.cat([s[..., :known], s[..., known:] * 2], -1).softmax(-1) @ v


def edited(q, k, v, known):
    s = scores(q, k)
    s[..., :known] += 1
    return s.softmax(-1) @ v


def scored_apart(q, k, v, known):
    return torch.cat([scores(q, k[:, :known]), scores(q, k[:, known:])], -1).softmax(-1) @ v


def masked_apart(q, k, v, known):
    n, m = q.shape[1], k.shape[1]
    seen = torch.cat([torch.ones(n, known), torch.ones(n, m - known).tril()], -1)
    return scores(q, k).masked_fill(seen == 0, -math.inf).softmax(-1) @ v


@pytest.mark.parametrize("function", [split_at_the_memory, edited, scored_apart, masked_apart])
def test_a_part_of_the_scores_may_be_empty(function):
    fused = softfuse.fuse(function, strict=True)
    with running_on(Chunks):
        for known in (0, 9, 0, 20):
            before = RegionCall.calls
            assert_agrees(function, (*qkv(2, 70, 8), known), fused)
            assert RegionCall.calls == before + 1


def test_another_use_of_an_empty_part_is_reported():
    def function(q, k, v):
        weights = scores(q, k).softmax(-1)
        return weights @ v + weights[..., :0].sum()

    with running_on(Chunks), pytest.warns(softfuse.FallbackWarning, match="empty"):
        assert_agrees(function, qkv(2, 70, 8), softfuse.fuse(function))


def test_what_only_makes_an_empty_part_keeps_its_gradient_of_zeros():
    def function(q, k, weight):
        return torch.cat([scores(q, k[:, :0] @ weight), scores(q, k)], -1).softmax(-1) @ k

    (q, k, _), weight = qkv(2, 70, 8), torch.randn(8, 8, requires_grad=True)
    with running_on(Chunks), pytest.warns(softfuse.FallbackWarning, match="empty"):
        softfuse.fuse(function)(q, k, weight).sum().backward()
    assert torch.equal(weight.grad, torch.zeros(8, 8))


@pytest.mark.filterwarnings("ignore::softfuse.FallbackWarning")
def test_an_empty_part_must_fit_its_place():
    def function(q, k, v):
        s = scores(q, k)
        return s.slice_scatter(s[..., :0], -1, 0, 5).softmax(-1) @ v

    with running_on(Chunks), pytest.raises(RuntimeError, match="expected src to have a size"):
        softfuse.fuse(function)(*qkv(2, 70, 8))


def last_sweeps(function, calls):
    fused, prepared = softfuse.fuse(function, strict=True), []
    with running_on(noting_sweeps(Chunks, prepared)):
        for args in calls:
            prepared.clear()
            torch.testing.assert_close(fused(*args), function(*args))
    return prepared


def test_tiles_follow_the_longer_factor_of_a_view():
    def function(q, k, block):
        return scores(q, k).unflatten(-1, (-1, block)).amax(-1)

    (sweep,) = last_sweeps(function, [(*qkv(n, 8)[:2], block) for n, block in ((64, 4), (128, 2), (256, 128))])
    assert min(sweep.rows.hint, sweep.columns.hint) == 128


def test_a_distance_becomes_a_product_once_it_has_many_coordinates():
    def function(x, y):
        return (-0.1 * (x[:, None] - y).square().sum(-1)).logsumexp(-1)

    sweeps = last_sweeps(function, [qkv(n, coordinates)[:2] for n, coordinates in ((50, 2), (60, 3), (70, 32))])
    assert any(sweep.products for sweep in sweeps)


def test_blocks_of_a_size_that_changes_are_skipped():
    def function(q, k, v, table, block):
        i, j = positions(s := scores(q, k))
        return s.masked_fill(~table[i // block, j // block], -math.inf).softmax(-1) @ v

    fused, given = softfuse.fuse(function, strict=True), (*qkv(1, 256, 8), torch.eye(64, dtype=torch.bool))
    with running_on(tile_interpreter(block=64)):
        for block in (32, 48, 5, 128):
            assert_agrees(function, (*given, block), fused)
        with recording.watching() as events:
            fused(*leaves(given), 128)
        ((call, tensors, symbols, _),) = events
        (kinds,) = sweep_tiles(call.region.variant(tuple(x.requires_grad for x in tensors)), tensors, symbols).values()
    assert kinds.count_nonzero() == 8
