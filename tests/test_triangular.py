"""Running sums that are spelled as a product with a triangle of ones."""

import pytest
import torch
import torch.nn.functional as F
from backends import running_on, tile_interpreter
from oracle import assert_agrees, assert_agrees_in_less_than, leaves, qkv, regions_of
from programs import scores

import softfuse
from softfuse.ir.transform import walk
from softfuse.plan.target import GPU

TRIANGLES = {
    "upper": lambda ones: ones.triu(),
    "lower": lambda ones: ones.tril(),
    "strictly upper": lambda ones: ones.triu(1),
    "more than lower": lambda ones: ones.tril(3),
    "more than upper": lambda ones: ones.triu(-5),
    "scaled": lambda ones: ones.tril(-2) * -0.5,
    "the rest": lambda ones: 1 - ones.tril(),
    "transposed": lambda ones: ones.tril(-1).T,
    "a comparison": lambda ones: (torch.arange(len(ones))[:, None] > torch.arange(len(ones))).to(ones),
    "past its corner": lambda ones: ones.triu(200),
}
OTHERS = {
    "a band": lambda ones: ones.tril().triu(-4),
    "flipped": lambda ones: ones.tril().flip(0),
    "no zeros": lambda ones: ones.tril() + 1,
    "steeper": lambda ones: (torch.arange(len(ones))[:, None] * 2 > torch.arange(len(ones))).to(ones),
}


def multiplied(matrix, side):
    def function(q, k, v):
        s = scores(q, k).sigmoid()
        square = matrix(s.new_ones(s.shape[side], s.shape[side]))
        return ((s @ square if side == -1 else square @ s) / 20).sin() @ v

    return function


@pytest.mark.parametrize("name", TRIANGLES | OTHERS)
@pytest.mark.parametrize("side", [-1, -2])
@pytest.mark.thinned(3)
def test_only_a_triangle_becomes_a_running_sum(name, side):
    function, args = multiplied((TRIANGLES | OTHERS)[name], side), (torch.randn(2, 70, 8), *qkv(2, 100, 8)[:2])
    with running_on(tile_interpreter(GPU, 64)):
        assert_agrees(function, args)
        values = [x for variant in regions_of(function, *leaves(args)) for x in variant.region.program.values]
    assert any(x.op == "scan" for x in walk(values)) == (name in TRIANGLES)


def test_triangles_that_are_not_square_or_mix_heads():
    def function(q, k, v):
        p = torch.einsum("hij,hg->gij", scores(q, k), q.new_ones(3, 3).triu()).softmax(-1)
        return p @ v + p @ q.new_ones(70, 8).tril()

    assert_agrees(function, qkv(3, 70, 8))


def stick_breaking(q, k, v):
    z = scores(q, k)
    ones = z.new_ones(z.shape[-2:])
    log_rest = F.logsigmoid(-z).masked_fill(ones.triu() > 0, 0)
    log_weights = F.logsigmoid(z).masked_fill(ones.triu() > 0, -1e5)
    return (log_weights + torch.einsum("bhij,jk->bhik", log_rest, ones.tril(-1))).exp() @ v


def test_stick_breaking_in_linear_memory():
    assert_agrees_in_less_than(1024**2 * 2, stick_breaking, qkv(1, 1, 1024, 16))


def test_of_a_broadcast_that_is_then_reduced():
    def function(a, b):
        return (a.new_ones(700, 700).tril() @ (a - b.mT).cos()).amax(0) @ b[0]

    assert_agrees_in_less_than(700**2 * 2, function, qkv(2, 700, 1)[:2])


@pytest.mark.thorough
def test_at_changing_lengths():
    fused = softfuse.fuse(stick_breaking, strict=True)
    for length in (70, 129, 200):
        assert_agrees(stick_breaking, qkv(1, 2, length, 16), fused)
