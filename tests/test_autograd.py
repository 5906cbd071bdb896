"""Regions under the rest of autograd. Each derivative is fused too, which `strict` and the memory show."""

import pytest
import torch
import torch.nn.functional as F
from blocks import Block
from oracle import leaves, qkv, step
from programs import PROGRAMS, Shape, causal
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close

import softfuse
from softfuse.observe.measure import peak_bytes

CLOSE = {"atol": 2e-4, "rtol": 2e-4}


def loss(f):
    return lambda *args: f(*args).square().sum()


def tangents(args):
    return tuple(x.detach().flip(-1) for x in args)


def through_jvp(f, *args):
    args = leaves(args)
    out, slope = func.jvp(f, tuple(args), tangents(args))
    return torch.autograd.grad((out - slope).square().sum(), args)


def dual(f, q, k, v):
    with forward_ad.dual_level(), torch.no_grad():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(q, v), k, v)))


def twice(f, *args):
    args = leaves(args)
    (slope,) = torch.autograd.grad(loss(f)(*args), args[0], create_graph=True)
    return torch.autograd.grad(slope.square().sum(), args)


def through_vmap(f, *args):
    return step(func.vmap(f, (1, 0, None), 1), leaves((args[0], args[1], args[2][0])))


USES = {
    "grad": lambda f, *args: func.grad(loss(f), (0, 2))(*args),
    "grad behind a projection": lambda f, q, k, v: func.grad(lambda w: loss(f)(q @ w, k.mT.mT, v))(torch.eye(8)),
    "jvp": lambda f, *args: func.jvp(f, args, tangents(args)),
    "training through jvp": through_jvp,
    "dual tensors": dual,
    "double backward": twice,
    "training through vmap": through_vmap,
    "gradients of each sample": lambda f, *args: func.vmap(func.grad(loss(f)))(*args),
    "Hessian times a vector": lambda f, q, k, v: func.jvp(lambda q: func.grad(loss(f))(q, k, v), (q,), (v,)),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.thinned(3)
def test_it_agrees_in_linear_memory(use):
    args, fused = tuple(x / 2 for x in qkv(2, 2, 600, 8)), softfuse.fuse(causal, strict=True)
    assert_close(USES[use](fused, *args), USES[use](causal, *args), **CLOSE)
    assert peak_bytes(lambda: USES[use](fused, *args), "cpu") < 2 * 2 * 600 * 600 * 4 / 2


def scanned(q, k, v, table):
    at = torch.arange(q.shape[-2])
    s = (q @ k.mT / 4).logcumsumexp(-1) + table[(at[:, None] - at).clamp(-3, 3)]
    return s.softmax(-1) @ v, s.argmax(-1).float()


def test_forward_mode_of_scans_and_tables():
    args = (*qkv(2, 70, 8), torch.randn(7))
    found, expected = (func.jvp(f, args, tangents(args)) for f in (softfuse.fuse(scanned, strict=True), scanned))
    assert_close(found, expected, **CLOSE)


def test_gradients_of_each_sample_for_a_module():
    model, x = Block(), torch.randn(3, 1, 50, 32)
    weights = {name: weight.detach() for name, weight in model.named_parameters()}

    def gradients(module):
        return func.vmap(func.grad(lambda w, x: func.functional_call(module, w, x).square().mean()), (None, 0))(
            weights, x
        )

    assert_close(gradients(softfuse.fuse(model, strict=True)), gradients(model), **CLOSE)


def test_a_jacobian_and_a_target_out_of_range_under_vmap():
    def function(x, w, target):
        return F.cross_entropy(x @ w.mT, target, reduction="none")

    (x, w, _), target, fused = qkv(2, 20, 4), torch.randint(20, (2, 20)), softfuse.fuse(function, strict=True)
    assert_close(*(func.jacrev(f)(x[0], w[0], target[0]) for f in (fused, function)))
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        func.vmap(fused)(x, w, target + 19)


def test_no_grad_under_a_transform_is_left_to_pytorch():
    def function(q, k, v):
        with torch.no_grad():
            k = 2 * k
        return causal(q, k, v)

    args = qkv(2, 2, 40, 8)
    with pytest.warns(softfuse.FallbackWarning, match="stops gradients"):
        assert_close(through_vmap(softfuse.fuse(function), *args), through_vmap(function, *args))


def test_a_graph_may_be_kept_and_an_edit_is_noticed():
    args = [x * 1 for x in leaves(qkv(2, 70, 8))]
    out = softfuse.fuse(causal, strict=True)(*args).square().sum()
    first, second = (torch.autograd.grad(out, args, retain_graph=True) for _ in range(2))
    assert_close(first, second, atol=0, rtol=0)
    args[1].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward()


@pytest.mark.parametrize("name", [pytest.param("relative_bias", marks=pytest.mark.thorough), "contrastive"])
def test_the_same_bits_on_every_run(name):
    fused, args = (
        softfuse.fuse(PROGRAMS[name].fn, deterministic=True),
        leaves(PROGRAMS[name].inputs(Shape(1, 8, 2100, 8))),
    )
    first = step(fused, args)
    for _ in range(3):
        assert_close(step(fused, args), first, atol=0, rtol=0)


def test_cotangents_that_have_no_memory_of_their_own():
    args, fused = leaves(qkv(2, 70, 8)), softfuse.fuse(causal, strict=True)
    assert not torch.autograd.grad(fused(*args).sgn().sum(), args[0])[0].any()
    negated = torch.complex(*args[:2]).detach().conj().imag
    assert_close(*(torch.autograd.grad(f(*args), args, negated) for f in (fused, causal)), **CLOSE)
    with pytest.raises(RuntimeError, match="jacrev"):
        torch.autograd.grad(fused(*args), args, torch.ones(3, 2, 70, 8), is_grads_batched=True)


@pytest.mark.parametrize(
    "edit",
    [lambda s, x: s + x.detach(), lambda s, x: s.masked_fill(x > 2, -1e9), lambda s, x: s + (s * x).detach()],
    ids=["detached", "compared", "detached later"],
)
@pytest.mark.thinned(2)
def test_the_graph_behind_an_input_without_a_gradient_is_left_alone(edit):
    (q, k, v), weights = leaves(qkv(2, 100, 16)), torch.randn(100, 100, requires_grad=True)
    x, fused = weights.exp(), softfuse.fuse(lambda q, k, v, x: edit(q @ k.mT, x).softmax(-1) @ v, strict=True)
    fused(q, k, v, x).sum().backward()
    torch.func.vjp(lambda q: fused(q, k, v, x), q)[0].sum().backward()
    assert weights.grad is None
    x.sum().backward()
    assert_close(weights.grad, x)


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_backward_pass_within_the_fused_function(create_graph):
    """Dynamo is then at work while autograd runs, and must not trace the compiler."""

    def guided(q, k, v):
        return q - torch.autograd.grad(loss(causal)(q, k, v), q, create_graph=create_graph)[0]

    args = leaves(qkv(1, 2, 70, 8))
    assert_close(step(softfuse.fuse(guided, strict=True), args), step(guided, args), **CLOSE)
