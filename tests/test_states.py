"""Linear attention, whose states must not be taken for scores."""

import functools
import itertools

import pytest
import torch
from backends import Chunks, running_on
from oracle import assert_agrees, assert_fuses, qkv, regions_of

import softfuse

CHUNK = 16


def within(q, k, v):
    return (q @ k.mT).tril() @ v


def by_a_loop(q, k, v):
    state, results = q.new_zeros(2, 32, 32), []
    for a, b, c in zip(*(x.split(CHUNK, 1) for x in (q, k, v)), strict=True):
        results.append(within(a, b, c) + a @ state)
        state = 0.9 * state + b.mT @ c
    return torch.cat(results, 1)


def by_a_running_sum(q, k, v):
    q, k, v = (x.unflatten(1, (-1, CHUNK)) for x in (q, k, v))
    states = k.mT @ v
    return within(q, k, v) + q @ (states.cumsum(1) - states)


def token_by_token(q, k, v):
    return (q[..., None] * (k[..., None] * v[:, :, None]).cumsum(1)).sum(-2)


def step_by_step(q, k, v):
    state, results = 0, []
    for t in range(6):
        state = 0.9 * state + k[:, t, :, None] * v[:, t, None]
        results.append((q[:, t, :, None] * state).sum(-2))
    return torch.stack(results)


def collected(q, k, v):
    states = itertools.accumulate(k[:, t, :, None] * v[:, t, None] for t in range(6))
    return q[:, :6, None] @ torch.stack(list(states), 1)


@pytest.mark.parametrize(
    ("function", "chunks", "regions"),
    [(by_a_loop, 6, 6), (by_a_running_sum, 20, 1), (token_by_token, 3, 0), (step_by_step, 1, 0), (collected, 1, 0)],
)
def test_only_the_scores_within_chunks_are_fused(function, chunks, regions):
    with running_on(Chunks):
        assert_fuses(function, qkv(2, chunks * CHUNK, 32), regions)


@pytest.mark.parametrize(("weigh", "length"), [(lambda s: s.softmax(-1), 100), (torch.sigmoid, 600)])
def test_large_scores_that_layers_carry_stay_fused(weigh, length):
    def function(q, k, v):
        scores = 0
        for _ in range(6):
            scores = scores + q @ k.mT / 8
            q = weigh(scores) @ v
        return q

    with running_on(Chunks):
        assert len(regions_of(function, *qkv(2, length, 8))) == 6


def test_a_term_that_layers_share_is_not_carried():
    def function(q, k, v):
        shared = k @ v.mT
        for _ in range(6):
            q = (q @ k.mT + shared).softmax(-1) @ v
        return q

    with running_on(Chunks):
        assert len(regions_of(function, *qkv(2, 70, 32))) == 6


def test_scores_that_are_joined_piece_by_piece_are_no_state():
    def function(q, k, v):
        pieces = (q @ part.mT for part in k.split(CHUNK, 1))
        return functools.reduce(lambda a, b: torch.cat([a, b], -1), pieces).softmax(-1) @ v

    with running_on(Chunks):
        assert_fuses(function, qkv(2, 7 * CHUNK, 32))


def test_a_long_running_sum_of_whole_softmaxes_warns():
    def function(q, k, v):
        return (q @ k.mT).softmax(-1).cumsum(0) @ v

    with running_on(Chunks), pytest.warns(softfuse.FallbackWarning, match="running sum of more than 64"):
        assert_agrees(function, qkv(70, 40, 4), softfuse.fuse(function))


def with_a_column_of_ones(q, k, v):
    mixed = torch.nn.functional.pad(v, (0, 1), value=1.0).mT @ k.exp() @ q.exp().mT
    return (mixed[:, :-1] / mixed[:, -1:]).mT


def hyper_connections(q, k, v):
    streams = q[..., :20].unflatten(-1, (5, 4)) @ torch.stack([q, k, v, q + k], -2)
    return k[..., :20].unflatten(-1, (4, 5)) @ streams.tanh()


@pytest.mark.parametrize("function", [with_a_column_of_ones, hyper_connections])
def test_a_result_with_a_row_more_than_its_operand_is_no_region(function):
    assert not regions_of(function, *qkv(2, 300, 32))
