"""Tensors that are edited in place: within fused code, or between its two passes."""

import functools

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_agrees, assert_fuses, leaves, qkv, step
from programs import plain

import softfuse

with_inductor = functools.partial(torch.compile, backend="softfuse", options={"strict": True})


def test_a_result_may_be_edited_in_place():
    fused = softfuse.fuse(plain, strict=True)
    assert_agrees(lambda *args: plain(*args).mul_(3), qkv(2, 70, 16), lambda *args: fused(*args).mul_(3))


def test_a_region_reads_an_argument_before_its_edit_in_inference():
    def function(q, queue, bias):
        bias.add_(1)
        out = (q @ queue.as_strided((8, 200), (1, 8)) + bias).logsumexp(-1)
        queue[:70] = q
        return out

    args = torch.randn(70, 8), torch.randn(200, 8), torch.randn(70, 200)
    mine = [x.clone() for x in args]
    with torch.no_grad():
        torch.testing.assert_close((softfuse.fuse(function, strict=True)(*mine), *mine), (function(*args), *args))


class Halving(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, means):
        means.mul_(0.5)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2, None


def replace_data(x, means):
    means.data = means + 1
    return x


def normalise(x, means):
    return torch.nn.functional.batch_norm(x.T + 5, means, torch.ones(70), training=True).T


@pytest.mark.parametrize("edit", [Halving.apply, replace_data, normalise], ids=["function", "data", "statistics"])
def test_an_edit_that_tracing_does_not_see(edit):
    def function(q, k, means):
        bias = means.clone()
        return (edit(q, means) @ k.T + (bias[:, None] - bias).abs()).logsumexp(-1)

    args = *leaves(qkv(70, 8)[:2]), torch.randn(70)
    mine = *args[:2], args[2].clone()
    with pytest.warns(softfuse.FallbackWarning, match="replaces a tensor's data|edited within the call"):
        torch.testing.assert_close((step(softfuse.fuse(function), mine), mine[2]), (step(function, args), args[2]))


def test_an_argument_edited_in_place():
    def function(q, k, v, cache):
        cache[:, :5] = k[:, :5]
        return plain(q, cache, v)

    (q, k, v), caches = qkv(2, 70, 16), [torch.ones(2, 70, 16) for _ in range(2)]
    torch.testing.assert_close(softfuse.fuse(function, strict=True)(q, k, v, caches[0]), function(q, k, v, caches[1]))
    assert torch.equal(*caches)


def test_the_backward_pass_reads_a_queue_as_it_was():
    def function(q, k, queue):
        loss = (q @ queue.clone().T).logsumexp(-1)
        queue[:70] = k
        return loss

    q, k, queue = torch.randn(70, 8, requires_grad=True), torch.randn(70, 8), torch.randn(200, 8)
    compiled = torch.compile(function, backend="softfuse", options={"strict": True})
    torch.testing.assert_close(*(torch.autograd.grad(f(q, k, queue.clone()).sum(), q) for f in (compiled, function)))


@pytest.mark.parametrize(
    "compiler", [functools.partial(softfuse.fuse, strict=True), with_inductor], ids=["fuse", "backend"]
)
def test_an_argument_that_was_cloned_may_be_edited_before_the_backward_pass(compiler):
    def function(q, queue):
        return (q @ queue.clone().detach().T).logsumexp(-1)

    q, queue = torch.randn(70, 8, requires_grad=True), torch.randn(200, 8, requires_grad=True)
    losses = [f(q, queue).sum() for f in (compiler(function), function)]
    queue.detach().zero_()
    torch.testing.assert_close(*(torch.autograd.grad(x, q) for x in losses))


def move_centre(out, centre, last):
    loss = (out - centre).square()
    with torch.no_grad():
        centre.lerp_(out.mean(0), 0.5)
    return loss


def pass_on(out, centre, last):
    last.copy_(centre)
    centre.mul_(0.5)
    return out


@pytest.mark.parametrize("edit", [move_centre, pass_on])
def test_edits_beside_a_region_that_inductor_would_get_wrong(edit):
    def function(q, k, v, *buffers):
        return edit(plain(q, k, v), *buffers)

    matrices, buffers = leaves(qkv(70, 8)), qkv(8)[:2]
    mine = [x.clone() for x in buffers]
    got = step(with_inductor(function), (*matrices, *mine))
    torch.testing.assert_close((got, mine), (step(function, (*matrices, *buffers)), buffers))


EDITS = {
    "of a list": lambda x: torch._foreach_mul_([x], 0.5),
    "by an overload": lambda x: torch.ops.aten.mul_.Tensor(x, 0.5),
    "by a flag": lambda x: F.relu(x, True),
    "by keywords": lambda x: F.relu(inplace=True, input=x),
    "of two results": lambda x: torch.max(x.detach() + x.new_ones(2, 1, 1), 0, out=(x, torch.empty_like(x).long())),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_behind_autograds_back_in_any_spelling(edit):
    def function(q, k, v):
        k = k * 2
        with torch.no_grad():
            edit(k)
        return plain(q, k, v)

    with pytest.warns(softfuse.FallbackWarning, match="behind autograd's back"):
        assert_agrees(function, qkv(70, 8), softfuse.fuse(function))


def test_a_mask_in_place_on_permuted_scores():
    def function(q, k, v, hidden):
        s = torch.einsum("nlhd,nshd->nlsh", q, k)
        s.masked_fill_(hidden[:, None, :, None], -torch.inf)
        return torch.einsum("nlsh,nshd->nlhd", s.softmax(2), v)

    assert_fuses(function, (*qkv(2, 70, 3, 8), torch.rand(2, 70) > 0.8))
