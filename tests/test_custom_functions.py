"""A custom `autograd.Function` within the fused code keeps its own rules, or says that it cannot."""

import warnings

import pytest
import torch
from oracle import assert_agrees, leaves, qkv
from torch import func

import softfuse


class Sine(torch.autograd.Function):
    """Its derivative is not that of its `forward`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.sin()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return -grad * ctx.saved_tensors[0]


class SineWithTangent(Sine):
    @staticmethod
    def jvp(ctx, tangent):
        return -tangent


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad


def attention_after(apply):
    return lambda q, k, v: ((q + apply(q)) @ k.mT / 4).softmax(-1) @ v


def gradient(f, at=0):
    return func.grad(lambda *args: f(*args).square().sum(), at)


def gradient_by_autograd(f):
    return lambda q, k, v: torch.autograd.grad(f(q, k, v).square().sum(), q, create_graph=True)[0]


TRANSFORMS = {
    "vmap": (Sine, func.vmap),
    "a gradient": (Sine, gradient),
    "the gradient of another input": (Sine, lambda f: gradient(f, 1)),
    "gradients of each sample": (Sine, lambda f: func.vmap(gradient(f))),
    "jvp": (SineWithTangent, lambda f: lambda *args: func.jvp(f, args, args)[1]),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.thinned(2)
def test_under_a_transform(name):
    custom, transform = TRANSFORMS[name]
    function = attention_after(lambda x: custom.apply(x))
    assert_agrees(transform(function), qkv(2, 70, 16), transform(softfuse.fuse(function, strict=True)))


@pytest.mark.parametrize("compiled", [softfuse.fuse, torch.compile(backend="softfuse")], ids=["fuse", "backend"])
def test_under_a_vmap_in_the_fused_code(compiled):
    function = func.vmap(attention_after(lambda x: Sine.apply(x)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", softfuse.FallbackWarning)
        assert_agrees(function, qkv(2, 70, 16), compiled(lambda *args: function(*args)))


def test_under_vmap_without_gradients_it_is_no_graph_break():
    layer = attention_after(lambda x: Sine.apply(x))

    def function(q, k, v):
        for _ in range(2):
            q = layer(q, k, v)
        return q

    with torch.no_grad():
        args = qkv(2, 70, 16)
        torch.testing.assert_close(func.vmap(softfuse.fuse(function, strict=True))(*args), func.vmap(function)(*args))


def test_a_second_derivative_is_refused_only_when_it_is_taken():
    function, args = attention_after(lambda x: Sine.apply(x)), leaves(qkv(2, 70, 16))
    first = gradient_by_autograd(softfuse.fuse(function, strict=True))(*args)
    torch.testing.assert_close(first, gradient_by_autograd(function)(*args))
    with pytest.raises(RuntimeError, match=r"Function at test_custom_functions\.py:\d+ has no second derivative"):
        first.square().sum().backward()


@pytest.mark.parametrize("apply", [lambda x: StraightThrough.apply(x), torch.compiler.disable(lambda x: Sine.apply(x))])
def test_second_derivatives_that_are_kept(apply):
    function = attention_after(apply)
    fused = softfuse.fuse(function, strict=True)
    assert_agrees(gradient_by_autograd(function), qkv(2, 70, 16), gradient_by_autograd(fused))
