"""Heads that are mixed: written out, in a loop, by GEMMs of stored scores, or in chunks."""

import pytest
import torch
import torch.nn.functional as F
from backends import noting_sweeps, running_on, tile_interpreter
from coupled_cases import causal
from oracle import assert_agrees, calls_of, leaves, qkv, regions_of
from programs import PROGRAMS, Shape

import softfuse
from softfuse.ir.axes import hinted_extent
from softfuse.observe.measure import peak_bytes
from softfuse.plan.batches import RowBatches
from softfuse.plan.target import CPU, GPU
from softfuse.runtime.chunks import chunks_of

HEADS, LENGTH = 9, 70
talking_heads = PROGRAMS["talking_heads"].fn


def mixed(s, weights):
    return torch.einsum("bhij,hg->bgij", s / 4, weights / 3)


def with_a_table(q, k, v, weights, table):
    i = torch.arange(q.shape[-2])
    return mixed(q @ k.mT + table[:, (i - i[:, None]).clamp(-4, 4) + 4], weights).softmax(-1) @ v


def with_a_dense_bias(q, k, v, weights, bias):
    return mixed(causal(mixed(q @ k.mT, weights) + bias).softmax(-1), weights) @ v


def by_each_query(q, k, v, weights, own):
    return torch.einsum("bhij,bihg->bgij", q @ k.mT / 12, own + weights).softmax(-1) @ v


def through_few_heads(q, k, v, weights, bias):
    s = q @ k.mT
    return (s / 4 + mixed(mixed(s, weights[:, :3]).tanh(), bias)).softmax(-1) @ v


def as_a_linear_layer(q, k, v, weights, bias):
    s = F.linear((q @ k.mT / 12).permute(0, 2, 3, 1), weights, bias).permute(0, 3, 1, 2)
    return s.softmax(-1) @ v, s.logsumexp(-1), s.softmax(-1).sum(-2)


def through_more_heads(q, k, v, weights, more):
    return mixed(mixed(q @ k.mT, weights @ more).clamp(-3, 3).softmax(-1).nan_to_num(), more.T) @ v


def overlaps(q, k, v, weights, others):
    shared = mixed(q[:1] @ v[:1].mT, others).softmax(-1)
    return (mixed(q @ k.mT, weights).softmax(-1)[:, :, None] * shared[:, None]).sum((-1, -2))


def down_the_columns(q, k, v, weights, bias):
    return (mixed(q @ k.mT, weights) + bias).softmax(-2) @ v


STORED = {
    with_a_table: (HEADS, 9),
    with_a_dense_bias: (LENGTH, LENGTH),
    by_each_query: (2, LENGTH, HEADS, HEADS),
    through_few_heads: (3, HEADS),
    as_a_linear_layer: (HEADS,),
    down_the_columns: (LENGTH, 1),
    overlaps: (HEADS, HEADS),
    through_more_heads: (HEADS, HEADS + 1),
}


@pytest.mark.parametrize(("function", "target"), [*zip(STORED, [CPU, GPU] * 4, strict=True)])
@pytest.mark.thinned(3)
def test_many_heads_are_mixed_in_batches_of_rows(function, target):
    args = *qkv(2, HEADS, LENGTH, 8), torch.randn(HEADS, HEADS), torch.randn(STORED[function])
    with running_on(tile_interpreter(target, 128)):
        assert_agrees(function, args)
        ((variant, tensors, _),) = calls_of(function, *leaves(args))
        assert max(x.numel() for x in tensors) <= max(x.numel() for x in args)
        for executable in (variant.forward, variant.backward().executable):
            assert not executable.sweeps and any(isinstance(x, RowBatches) for x in executable.steps)


def test_an_mlp_on_given_pairs_is_no_obstacle():
    def function(q, k, v, pairs, first, second):
        return (q @ k.mT / 4 + (F.gelu(pairs @ first) @ second).permute(2, 0, 1)).softmax(-1) @ v

    with running_on(tile_interpreter(CPU, 128)):
        assert_agrees(function, (*qkv(4, LENGTH, 8), *map(torch.randn, [(LENGTH, LENGTH, 4), (4, 16), (16, 4)])))


def test_batches_hold_few_scores_and_follow_the_length():
    fused = softfuse.fuse(talking_heads, strict=True)
    for length in (70, 150):
        assert_agrees(talking_heads, PROGRAMS["talking_heads"].inputs(Shape(1, HEADS, length, 8)), fused)
    args = PROGRAMS["talking_heads"].inputs(Shape(1, HEADS, 1024, 8))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert peak_bytes(lambda: fused(*leaves(args)), "cpu") < HEADS * 1024**2


@pytest.mark.thorough
def test_a_few_heads_are_a_loop_on_a_gpu():
    """Written out, they would take Triton many minutes to compile."""
    args = PROGRAMS["talking_heads"].inputs(Shape(1, 8, 40, 8))
    with running_on(tile_interpreter(GPU, 64)):
        assert_agrees(talking_heads, args)
        (variant,) = regions_of(talking_heads, *leaves(args))
        sweeps = (*variant.forward.sweeps, *variant.backward().executable.sweeps)
    assert max(len(x.products) for x in sweeps) < 8


def over_heads(q, k, v):
    return (q @ k.mT / 3).softmax(1) @ v


def normed_after_mixing(q, k, v, weights):
    p = mixed((q @ k.mT / 3).softmax(-1), weights)
    return F.layer_norm(p.movedim(1, -1), p.shape[1:2]).movedim(-1, 1) @ v


@pytest.mark.parametrize(("function", "heads"), [(over_heads, 3), (over_heads, 12), (normed_after_mixing, 12)])
def test_no_head_repeats_a_reduction_over_heads(function, heads):
    args = *qkv(1, heads, 40, 8), torch.randn(heads, heads)
    with running_on(noting_sweeps(tile_interpreter(block=64), prepared := [])):
        assert_agrees(function, args[: function.__code__.co_argcount])
    for sweep in prepared:
        around, added = {*sweep.batch, *sweep.streamed}, {output.value for output in sweep.shared}
        assert not any(x.is_large and x.over & around for x in sweep.nodes if x not in added)


def mean_of_heads(q, k, v):
    return (q @ k.mT / 3).mean(1, keepdim=True).softmax(-1) @ v


def talking_with_one_key_head(q, k, v, weights):
    return mixed(q @ k[:, :1].mT / 3, weights).softmax(-1) @ v[:, :1]


def over_grouped_heads(q, k, v):
    return over_heads(q, k[:, :2].repeat_interleave(2, 1), v)


def mean_of_weights(q, k, v):
    return (q @ k.mT / 3).softmax(-1).mean(1, keepdim=True) @ v


def best_of_heads(q, k, v):
    return (q @ k.mT / 3).amax(1, keepdim=True).softmax(-1) @ v


@pytest.mark.parametrize(
    ("function", "heads", "products"),
    [
        (mean_of_heads, 4, 7),
        (mean_of_heads, 12, 8),
        (talking_with_one_key_head, 4, 7),
        (over_grouped_heads, 4, 9),
        (mean_of_weights, 4, 10),
        (mean_of_weights, 12, 10),
        (best_of_heads, 12, 8),
    ],
)
def test_scores_are_not_found_again_for_each_head_or_feature(function, heads, products):
    """A batch of rows counts as 128 of them."""
    args = *qkv(1, heads, 128, 16), torch.randn(heads, heads)
    with running_on(noting_sweeps(tile_interpreter(block=64), prepared := [])):
        assert_agrees(function, args[: function.__code__.co_argcount])
    multiplications = sum(
        hinted_extent({*x.batch, *x.streamed, *y.left.axes, *y.right.axes}) for x in prepared for y in x.products
    )
    assert 0 < multiplications <= products * heads * 128 * 128 * 16


@pytest.mark.parametrize(
    ("function", "heads"),
    [(lambda q, k, v, weights: mixed(q @ k.mT, weights).amax(-1), 17), (lambda *args: best_of_heads(*args[:3]), 18)],
)
def test_many_heads_with_ties_run_in_chunks_of_all_heads(function, heads):
    """A kernel, or a chunk for each head, would compute a score many times."""
    args = *qkv(1, heads, 80, 8), torch.randn(heads, heads)
    with pytest.warns(softfuse.FallbackWarning, match=f"each score {heads} times"):
        assert_agrees(function, args, softfuse.fuse(function))
    ((variant, _, symbols),) = calls_of(function, *leaves(args))
    sweeps = [*variant.forward.sweeps, *variant.backward().executable.sweeps]
    assert {len(list(chunks_of(sweep, symbols))) for sweep in sweeps} == {1}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_many_heads_on_a_gpu(dtype):
    assert_agrees(talking_heads, PROGRAMS["talking_heads"].inputs(Shape(2, 16, 333, 64, dtype)), device="cuda")


def additive(q, k, v):
    s = (q[..., None, :] + k[..., None, :, :]).tanh().sum(-1)
    return s.masked_fill(torch.ones(s.shape[-2:], dtype=torch.bool).triu(1), -torch.inf).softmax(-1) @ v


SPREAD = {
    "additive scores": additive,
    "a norm of each pair": lambda q, k, v: torch.layer_norm(q[:, :, None] + k[:, None], q.shape[-1:]).mean(2) * v,
    "distances by L1": lambda q, k, v: (-torch.cdist(q, k, p=1)).softmax(-1) @ v,
}


@pytest.mark.parametrize(("name", "target"), [*zip(SPREAD, [GPU, CPU, CPU], strict=True)])
def test_a_sum_over_features_is_not_repeated_for_each(name, target):
    """The rows take two batches."""
    args = [x / 4 for x in qkv(2, 150, 20)]
    with running_on(tile_interpreter(target, 128)):
        assert_agrees(SPREAD[name], args)
        (variant,) = regions_of(SPREAD[name], *leaves(args))
        assert any(isinstance(x, RowBatches) for x in variant.backward().executable.steps)
