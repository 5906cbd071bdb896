"""Scores that are pooled, or viewed as a grid."""

import math

import pytest
import torch
import torch.nn.functional as F
from backends import gluon_simulator, running_on, tile_interpreter
from oracle import assert_agrees, assert_agrees_in_less_than, qkv, regions_of
from programs import hide_future, scores

import softfuse
from softfuse.plan.target import GPU
from softfuse.runtime.cpu import CppBackend

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

BACKENDS = {
    "cpu": (CppBackend, torch.float32),
    "gpu": (tile_interpreter(GPU), torch.float32),
    "gluon": (gluon_simulator(), torch.bfloat16),
}
POOLS = {
    "blocks": lambda s: F.max_pool2d(s, 16),
    "blocks past the end": lambda s: F.max_pool2d(s, (8, 32), ceil_mode=True),
    "padded blocks": lambda s: F.avg_pool2d(s, (8, 12), padding=(3, 5), ceil_mode=True),
    "without their padding": lambda s: F.avg_pool2d(s, 10, 10, 4, True, False),
    "a divisor": lambda s: F.avg_pool2d(s, (2, 9), divisor_override=-3),
    "heads too": lambda s: F.max_pool3d(s[None], (2, 4, 4))[0],
    "overlapping": lambda s: F.max_pool1d(s, 5, 4, 1),
    "dilated": lambda s: F.max_pool2d(s, (2, 3), (1, 2), 1, (3, 2), True),
    "smoothed": lambda s: F.avg_pool1d(s, 3, 1, 1, count_include_pad=False),
    "with gaps": lambda s: F.avg_pool2d(s, 2, (3, 5), ceil_mode=True),
}


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.thinned(5)
def test_pooled_scores_with_ties(pool, backend):
    def function(q, k):
        return POOLS[pool](q @ k.mT).div(8).sin().sum(-1)

    fused = softfuse.fuse(function, strict=True)
    with running_on(BACKENDS[backend][0]):
        for rows, columns in (96, 160), (101, 139), (131, 187):
            assert_agrees(function, (torch.randn(2, rows, 4).round(), torch.randn(2, columns, 4).round()), fused)


@pytest.mark.parametrize("pool", ["blocks", "overlapping"])
def test_a_nan_is_its_windows_maximum(pool):
    def function(q, k, bias):
        return POOLS[pool](q @ k.mT + bias).sum(-1)

    bias = torch.zeros(128, 128)
    bias[5, 7] = bias[40, 100] = math.nan
    args = *qkv(2, 128, 8)[:2], bias
    torch.testing.assert_close(softfuse.fuse(function, strict=True)(*args), function(*args), equal_nan=True)


def blocks_by_view(p):
    return p.unflatten(-1, (-1, 32)).unflatten(-3, (-1, 32)).mean((-3, -1))


def assert_linear(function, args):
    assert_agrees_in_less_than(4 * args[0].shape[-2] ** 2 / 2, function, args)


@pytest.mark.parametrize("pool", [blocks_by_view, lambda p: F.avg_pool2d(p, 32)], ids=["view", "op"])
def test_a_map_of_blocks_that_is_only_returned(pool):
    assert_linear(lambda q, k: pool(hide_future(scores(q, k)).softmax(-1)), qkv(1, 1024, 8)[:2])


def test_late_interaction_that_is_only_returned_trains_without_a_warning():
    def function(q, k):
        return torch.einsum("aid,bjd->abij", q, k).amax(-1).mean(-1)

    assert_agrees(function, (torch.randn(40, 12, 16), torch.randn(40, 20, 16)))


def test_layers_of_convolutions_and_pooling_fall_back():
    def function(q, k, first, second):
        s = F.max_pool2d(F.conv2d((q @ k.mT / 8)[:, None], first, padding=1).relu(), 2)
        return F.max_pool2d(F.conv2d(s, second, padding=1).relu(), 2).mean((-1, -2))

    with pytest.raises(softfuse.FusionError, match="too often"):
        softfuse.fuse(function, strict=True)(*qkv(2, 100, 16)[:2], torch.randn(8, 1, 3, 3), torch.randn(8, 8, 3, 3))


def test_a_chain_of_convolutions_falls_back():
    """Each score would be found 729 times."""

    def function(q, k, v, weights):
        s = q @ k.mT
        for weight in weights:
            s = F.conv2d(s, weight, padding=1, groups=2).relu()
        return s.softmax(-1) @ v

    with pytest.raises(softfuse.FusionError, match="too often"):
        softfuse.fuse(function, strict=True)(*qkv(1, 2, 100, 16), torch.randn(3, 2, 1, 3, 3))


def test_a_projection_that_is_smoothed_is_left_to_pytorch():
    assert not regions_of(
        lambda x, w: F.max_pool1d((x @ w).mT, 3, 1, 1).amax(-1), torch.randn(2, 1024, 64), torch.randn(64, 500)
    )


@pytest.mark.parametrize("is_of_rows", [False, True])
def test_a_pooled_maximum_equals_the_largest_in_half_precision(is_of_rows):
    def function(q, k):
        s = q @ k.mT / 8
        best = s.amax(-1, keepdim=True)
        return F.max_pool1d(best.mT, 5, 1, 2) == best.mT if is_of_rows else (F.max_pool1d(s, 3, 1, 1) == best).sum(-1)

    args = qkv(2, 200, 64, dtype=torch.bfloat16)[:2]
    assert (softfuse.fuse(function, strict=True)(*args) >= function(*(x.double() for x in args))).all()


def test_indices_of_maxima_are_not_fused():
    fused = softfuse.fuse(lambda q, k: F.max_pool2d(q @ k.mT, 16, return_indices=True), strict=True)
    with pytest.raises(softfuse.FusionError, match="by-product"):
        fused(*qkv(1, 128, 8)[:2])


def with_a_bias_for_each_side(q, k, v, *biases):
    sides = [x.shape[-1] for x in biases]
    s = scores(q, k).unflatten(-1, sides)
    for at, bias in enumerate(biases):
        s = s + bias.unflatten(-1, [n if other == at else 1 for other, n in enumerate(sides)])
    return s.flatten(2).softmax(-1).to(v.dtype) @ v


def on_a_grid(sides, dtype=torch.float32):
    length = math.prod(sides)
    return *qkv(1, length, 32, dtype=dtype), *(torch.randn(1, length, n, dtype=dtype) for n in sides)


@pytest.mark.parametrize("sides", [(32, 32), (10, 11, 12)], ids=str)
def test_the_queries_gradient_is_not_stored_for_each_line_of_a_grid(sides):
    assert_linear(with_a_bias_for_each_side, on_a_grid(sides))


def test_a_subscript_that_is_found_in_floats_makes_no_region_of_its_own():
    def function(q, k, v, table):
        lines = torch.arange(32) * 1.0
        rows = table[(lines[:, None] - lines + 31).long()]
        by_line = torch.einsum("bhwc,hkc->bhwk", q.unflatten(1, (32, 8)), rows).flatten(1, 2)
        return with_a_bias_for_each_side(q, k, v, by_line, q[..., :8])

    (variant,) = regions_of(function, *qkv(1, 256, 16), torch.randn(63, 16))
    assert (63, 16) not in [x.shape for x in variant.region.inputs]


def test_a_subscript_in_floats_still_fuses_where_no_product_takes_what_it_picks():
    def function(table, x):
        at = torch.arange(len(x)) * 1.0
        return (table[((at[:, None] - at).abs() / 16).long()] * x).sum(-1)

    assert len(regions_of(function, torch.randn(32), torch.randn(300))) == 1


@pytest.mark.parametrize("sides", [(18, 20), (4, 5, 16)], ids=str)
@pytest.mark.parametrize("backend", ["gpu", "gluon"])
@pytest.mark.thinned(3)
def test_biases_for_the_sides_of_a_grid_on_a_gpu(backend, sides):
    backend, dtype = BACKENDS[backend]
    with running_on(backend):
        assert_agrees(with_a_bias_for_each_side, on_a_grid(sides, dtype))
