"""Weights that come from no product of queries and keys."""

import math

import pytest
import torch
import torch.nn.functional as F
from backends import gluon_simulator, running_on, tile_interpreter
from oracle import assert_agrees, assert_agrees_in_less_than, assert_fuses, leaves, regions_of

import softfuse
from softfuse.plan.target import GPU


def offsets(v):
    i = torch.arange(v.shape[-2])
    return i[:, None] - i


def past(v):
    return torch.ones(v.shape[-2], v.shape[-2], dtype=torch.bool).tril()


def by_hand(x, v):
    weights = x.exp()[..., None, :] * past(v)
    return weights / weights.sum(-1, keepdim=True) @ v


WEIGHTS = {
    "toeplitz": lambda x, v: x[0][:, offsets(v).abs()] @ v,
    "gaussian": lambda x, v: (x[..., :1, None].abs() * -(offsets(v) ** 2) / 100).softmax(-1) @ v,
    "decay": lambda x, v: x[..., :1, None].sigmoid() ** offsets(v).clamp(min=0) * past(v) @ v,
    "a logit for each key": lambda x, v: torch.where(past(v), x[..., None, :], -math.inf).softmax(-1) @ v,
    "expanded logits": lambda x, v: x[..., None, :].expand(*x.shape, -1).tril() @ v,
    "normalised by hand": by_hand,
    "on the right": lambda x, v: v.mT @ torch.where(past(v).T, x[..., None], -math.inf).softmax(-2),
    "values that heads share": lambda x, v: torch.where(past(v), x[..., None, :], -math.inf).softmax(-1) @ v[0, 0],
    "a table with a column for each head": lambda x, v: x[0].T[offsets(v).abs()].permute(2, 0, 1) @ v,
    "equal classes": lambda x, v: (x.round()[..., None] == x.round()[..., None, :]).to(v.dtype) @ v,
    "one hot": lambda x, v: F.one_hot(x.argsort(-1), x.shape[-1]).to(v.dtype).mT @ v,
    # In a tile that its mask leaves whole, each of these falls apart into factors.
    "an outer product": lambda x, v: (x[..., None] * x.cos()[..., None, :]).tril() @ v,
    "a ratio": lambda x, v: (x.exp()[..., None] / x.exp()[..., None, :]).tril() @ v,
    "a gain for each head": lambda x, v: (x[..., :1, None] * (x[0, 0, :, None] - x[0, 0]).tanh()).tril() @ v[0, 0],
}


def inputs(length, dtype=torch.float32):
    return torch.randn(1, 2, length, dtype=dtype), torch.randn(1, 2, length, 16, dtype=dtype)


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.thinned(3)
def test_they_are_not_stored(name):
    assert_agrees_in_less_than(1000**2 * 2, WEIGHTS[name], inputs(1000))


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.thinned(2)
def test_as_a_gpu_plans_them(name):
    with running_on(tile_interpreter(GPU, 64)):
        assert_fuses(WEIGHTS[name], inputs(300))


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.thinned(3)
def test_as_hopper_plans_them(name):
    with running_on(gluon_simulator([])):
        assert_agrees(WEIGHTS[name], inputs(300, torch.bfloat16))


def test_weights_that_a_batch_shares():
    assert_fuses(lambda table, v: table[offsets(v).abs()] @ v, (torch.randn(700), torch.randn(3, 700, 48)))


def test_they_are_fused_once_they_have_grown():
    fused = softfuse.fuse(WEIGHTS["gaussian"], strict=True)
    for length in (20, 30, 600):
        assert_agrees(WEIGHTS["gaussian"], inputs(length), fused)
    assert regions_of(WEIGHTS["gaussian"], *leaves(inputs(600)))


def test_a_layer_whose_weights_are_unpacked_is_left_to_pytorch():
    def function(packed, scales, x):
        return x @ (packed.view(600, 20, 32) * scales).view(600, 640).to(x.dtype).T

    packed, scales = torch.randint(16, (600 * 640,)), torch.rand(600, 20, 1, dtype=torch.float64)
    assert not regions_of(function, packed, scales, torch.randn(16, 640))
