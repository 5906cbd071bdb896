"""A tensor whose gradient was stopped, and to which an edit in place gives a new one."""

import pytest
import torch
from backends import Chunks, running_on
from oracle import assert_agrees, leaves, qkv

import softfuse


def without_grad(function):
    def run(x):
        with torch.no_grad():
            return function(x)

    return run


def plain(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


STOPS = {
    "detach": lambda x: (x * 2).detach(),
    "an overload": lambda x: torch.ops.aten.detach.default(x * 2),
    "data": lambda x: (x * 2).data,
    "no_grad": without_grad(lambda x: x * 2),
    "a constant": lambda x: torch.ones_like(x).detach(),
    "a view under no_grad": without_grad(lambda x: x.flatten(1).sin().view_as(x).detach()),
    "torch.tensor": lambda x: x.new_tensor(x),
}
EDITS = {
    "whole": lambda x, y: x.add_(y),
    "through a view": lambda x, y: x.mT[:, 3:9].copy_(y.mT[:, :6]),
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("stop", STOPS)
def test_the_new_gradient_flows_and_the_old_one_does_not(stop, edit):
    def function(q, k, v):
        x = STOPS[stop](q)
        EDITS[edit](x, k)
        return plain(x, k, v)

    with running_on(Chunks):
        assert_agrees(function, qkv(2, 70, 16))


def test_detached_scores_that_are_scaled():
    with running_on(Chunks):
        assert_agrees(lambda q, k, v: (q @ k.mT).detach().mul_(v[..., :1] / 4).softmax(-1) @ v, qkv(2, 70, 16))


AVERAGES = {
    "lerp": lambda average, new: average.data.lerp_(new, 0.2),
    "a chain": lambda average, new: average.data.mul_(0.8).add_(new, alpha=0.2),
    "a part": lambda average, new: average.detach()[3:9].copy_(new[:6]),
    "by subscript": lambda average, new: average.data.__setitem__(slice(6), new[:6]),
}


@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.parametrize("backend", ["fuse", "compile"])
@pytest.mark.thinned(3)
def test_a_running_average_whose_gradient_nothing_reads(average, backend):
    def function(q, k, v, state):
        result = plain(q, k, v)
        AVERAGES[average](state, result[0])
        return (result + state).square().sum()

    def run(f):
        args, state = leaves(given), torch.ones(70, 16)
        loss = f(*args, state)
        assert not state.requires_grad
        return loss, state, torch.autograd.grad(loss, args)

    given, by_backend = qkv(2, 70, 16), torch.compile(function, backend="softfuse", options={"strict": True})
    fused = softfuse.fuse(function, strict=True) if backend == "fuse" else by_backend
    torch.testing.assert_close(run(fused), run(function), rtol=1e-4, atol=1e-4)


def test_under_a_transform():
    def function(q, k, v):
        return plain((q * 2).detach().add_(k), k, v)

    with running_on(Chunks):
        assert_agrees(torch.vmap(function), qkv(2, 70, 16), torch.vmap(softfuse.fuse(function, strict=True)))


@pytest.mark.parametrize(
    "unrecorded",
    [lambda x: torch.fft.fft(x).abs(), torch.vmap(lambda x: x.to(x.dtype)), torch.vmap(lambda x: x * 2)],
    ids=["through complex numbers", "a vmap that returns its argument", "a vmap"],
)
def test_what_no_grad_stops(unrecorded):
    with running_on(Chunks):
        assert_agrees(lambda q, k, v: plain(without_grad(unrecorded)(q), k, v), qkv(2, 70, 16))


@pytest.mark.parametrize("stop", [lambda x: x.detach_(), lambda x: torch.asarray(x, requires_grad=False)])
def test_stops_that_a_transform_hides(stop):
    def gradient(f):
        return torch.func.grad(lambda *args: f(*args).square().sum())

    def function(q, k, v):
        return plain(stop(q * 2) + q, k, v)

    args = qkv(2, 70, 16)
    with pytest.warns(softfuse.FallbackWarning, match=r"stops gradients at test_stops\.py"):
        torch.testing.assert_close(gradient(softfuse.fuse(function))(*args), gradient(function)(*args))


def edits_an_array(q, k, v):
    return plain(torch.asarray(q * 2, requires_grad=False).add_(v), k, v)


def reads_the_original(q, k, v):
    ones = torch.ones_like(q)
    return plain(ones.detach().add_(q), k, v) * ones


def hands_it_to_the_original(q, k, v):
    ones = torch.ones_like(q)
    ones.add_(ones.data.add_(q))
    return plain(ones, k, v)


def detaches_in_place_after_a_use(q, k, v):
    x = q * 2
    gate = x.tanh()
    return plain(x.detach_(), k, v) * gate


def detaches_in_place_before_an_edit(q, k, v):
    return plain((q * 2).detach_().add_(k), k, v)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (reads_the_original, "shares its memory"),
        (hands_it_to_the_original, "shares its memory"),
        (edits_an_array, "`asarray`"),
        (detaches_in_place_after_a_use, "`detach_`"),
        (detaches_in_place_before_an_edit, "`detach_`"),
    ],
)
def test_what_tracing_would_get_wrong(function, cause):
    with pytest.warns(softfuse.FallbackWarning, match=cause):
        assert_agrees(function, qkv(2, 70, 16), softfuse.fuse(function))
