"""Weights that are a sum of terms with different normalisers."""

import math

import pytest
import torch
import torch.nn.functional as F
from backends import gluon_simulator, running_on, tile_interpreter
from oracle import assert_agrees, leaves, qkv, regions_of
from programs import hide_future, positions, scores, widen

import softfuse
from softfuse.plan.target import CPU, GPU, HOPPER

LENGTH = 140


def halves(q, k):
    return (hide_future(scores(a, b)) for a, b in zip(q.chunk(2, -1), k.chunk(2, -1), strict=True))


def difference(q, k, gain):
    first, second = (s.softmax(-1) for s in halves(q, k))
    return first - gain * second


def paired_heads(q, k, gain):
    s = hide_future(scores(*(x.unflatten(-1, (2, -1)).transpose(1, 2).flatten(0, 1) for x in (q, k))))
    p = widen(s).softmax(-1).to(s.dtype).unflatten(0, (-1, 2))
    return p[:, 0] - gain * p[:, 1]


def near_and_far(q, k, gain):
    s = scores(q, k)
    i, j = positions(s)
    return gain * s.softmax(-1) + (1 - gain) * s.masked_fill((i - j).abs() > 20, -math.inf).softmax(-1)


def renormalised(q, k, gain):
    p = gain * scores(q, k).softmax(-1) + (-scores(q, k)).softmax(-1)
    return p / p.sum(-1, keepdim=True)


# With the number of products in the forward and the backward pass.
WEIGHTS = {
    "difference": (difference, 4, 8),
    "paired heads": (paired_heads, 4, 8),
    "zeroed": (lambda q, k, gain: difference(q, k, gain).triu(-30), 4, 8),
    "near and far": (near_and_far, 3, 5),
    "smoothed": (lambda q, k, gain: gain * scores(q, k).softmax(-1) + (1 - gain) / LENGTH, 2, 5),
    "beside a sigmoid": (lambda q, k, gain: (s := scores(q, k)).softmax(-1) + gain * s.sigmoid(), 3, 5),
    "renormalised": (renormalised, None, None),
}


def attention(weights, dtype=torch.float32):
    args = *qkv(2, LENGTH, 32, dtype=dtype), torch.tensor([0.3, 0.8], dtype=dtype).view(2, 1, 1)
    return lambda q, k, v, gain: weights(q, k, gain) @ v, args


def products(function, args, target):
    """Of each sweep in each pass, once the values have been checked."""
    with running_on(tile_interpreter(target, block=64)):
        assert_agrees(function, args)
        (variant,) = regions_of(function, *leaves(args))
        passes = variant.forward, variant.backward().executable
        return [[len(sweep.products) for sweep in x.sweeps if sweep.products] for x in passes]


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.thinned(2)
def test_each_pass_takes_one_sweep_on_a_cpu(name):
    weights, *counts = WEIGHTS[name]
    found = products(*attention(weights), CPU)
    assert found == [[count or sweeps[0]] for count, sweeps in zip(counts, found, strict=True)]


@pytest.mark.parametrize(
    ("name", "target", "counts"),
    [
        ("difference", GPU, [[2, 2], [5, 6]]),
        ("paired heads", HOPPER, [[2, 2], [5, 5]]),
        ("near and far", HOPPER, [[3], [5]]),
    ],
)
def test_only_different_scores_get_sweeps_of_their_own_on_a_gpu(name, target, counts):
    assert list(map(sorted, products(*attention(WEIGHTS[name][0], torch.bfloat16), target))) == counts


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("gains", [(1e-4, 1e-4), (300.0, 1e-3)])
def test_float16_terms_stay_in_range(gains):
    def function(q, k, v, gain):
        s = scores(q, k)
        return (s.softmax(-1) @ v) * gain[0] + ((-s).softmax(-1) @ v) * gain[1]

    q, k, v = (x.requires_grad_() for x in qkv(1, LENGTH, 16, dtype=torch.float16))
    with running_on(gluon_simulator()):
        assert_agrees(function, (q, k, v * 100, torch.tensor(gains).half()))


@pytest.mark.parametrize(
    "weights",
    [
        lambda s: (widen(s).softmax(-1) - (widen(s) * 1.01).softmax(-1)).to(s.dtype),
        lambda s: (widen(s / 100).softmax(-1) - 1 / LENGTH).to(s.dtype),
    ],
)
def test_terms_that_cancel_before_a_cast_are_not_rounded_apart(weights):
    with running_on(gluon_simulator()):
        assert_agrees(lambda q, k, v: weights(scores(q, k)) @ v, qkv(1, LENGTH, 16, dtype=torch.bfloat16))


def test_a_cast_holds_no_normaliser_in_the_sum():
    def function(q, k, v):
        p = widen(scores(q, k)).softmax(-2) + 1e-8
        return (p / p.sum(-1, keepdim=True)).to(v.dtype) @ v

    assert products(function, qkv(1, LENGTH, 16, dtype=torch.bfloat16), CPU)[0] == [1, 2]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_nor_does_a_cast_of_weights_that_are_concatenated(dtype):
    def function(q, k, v):
        prompt, rest = (widen(x).softmax(-1).to(v.dtype) for x in scores(q, k).split([30, LENGTH - 30], -1))
        return torch.cat([prompt * 0.5, rest], -1) @ v

    assert products(function, qkv(1, LENGTH, 16, dtype=dtype), HOPPER) == [[2, 2], [5, 5]]


def test_scores_are_centred_before_their_product():
    def function(q, k, v):
        s = scores(q, k) + 1000
        return (s - s.mean(-1, keepdim=True)) @ v

    assert products(function, qkv(1, LENGTH, 16), CPU)[0] == [1, 2]


def test_dropout_drops_both_terms_alike():
    def function(q, k, v):
        s = scores(q, k)
        return F.dropout(s.softmax(-1) - (s + 1).softmax(-1), 0.5) @ v

    with running_on(tile_interpreter(block=64)):
        assert softfuse.fuse(function, strict=True)(*qkv(1, LENGTH, 16)).abs().max() < 1e-5
