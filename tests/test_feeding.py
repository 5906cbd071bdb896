"""A sweep in PyTorch has its scores from a kernel, so they are those of the region's other sweeps."""

import math
import warnings
from unittest import mock

import pytest
import torch
from backends import Chunks, running_on
from coupled_cases import CASES as COUPLED
from coupled_cases import transformer_xl
from oracle import assert_agrees, leaves, qkv
from programs import PROGRAMS, Shape

import softfuse
from softfuse.errors import Unavailable
from softfuse.frontend.call import RegionCall
from softfuse.runtime import chunks, sweeps
from softfuse.runtime.cpu import CppBackend

pytestmark = pytest.mark.filterwarnings("ignore::softfuse.FallbackWarning")


@pytest.fixture(autouse=True)
def in_many_chunks_and_never_wholly_in_pytorch(monkeypatch):
    monkeypatch.setattr(chunks, "_CHUNK", 150 * 64)
    with mock.patch.object(sweeps, "in_chunks", wraps=chunks.in_chunks) as spy:
        yield
    assert not any(call.args[1].in_pytorch.is_set() for call in spy.call_args_list)


def huge_weights(q, k):
    """A kernel's `tanh` is not PyTorch's, and here its last bit is worth a factor of e ** 16."""
    future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(k.shape[-2] - q.shape[-2] + 1)
    return (2**28 * torch.tanh(q @ k.mT / 16)).masked_fill(future, -math.inf).softmax(-1)


HUGE = {
    "top-k": lambda q, k, v: huge_weights(q, k).topk(2).values,
    "sorted": lambda q, k, v: huge_weights(q, k).sort(-1).values @ v,
    "an op of PyTorch": lambda q, k, v: torch.special.i1(huge_weights(q, k)) @ v,
    "of a slice": lambda q, k, v: torch.special.i1(huge_weights(q, k)[..., 30:, 1:]) @ v[..., 1:, :],
    "few rows": lambda q, k, v: huge_weights(q[..., :3, :], k).topk(2).values,
    "grouped keys": lambda q, k, v: huge_weights(q, k[:1]).topk(2).values,
}


@pytest.mark.parametrize("name", HUGE)
def test_huge_scores_meet_their_maximum(name):
    args = qkv(2, 150, 16)
    torch.testing.assert_close(softfuse.fuse(HUGE[name])(*args), HUGE[name](*args), rtol=1e-4, atol=1e-4)


def test_a_large_result_with_no_product_ties_with_its_maximum():
    def function(a, b, v):
        s = torch.tanh(a[:, None] - b)
        return s >= s.amax(-1, keepdim=True), s @ v

    args = torch.randn(150), torch.randn(150), torch.randn(150, 16)
    assert torch.equal(softfuse.fuse(function, strict=True)(*args)[0], function(*args)[0])


RANKED = {
    "values": (lambda s: s.topk(5).values, 1),
    "down the columns": (lambda s: s.topk(3, -2, largest=False).values[:, 1:], 1),
    "median": (lambda s: s.median(-1).values, 1),
    "other scores": (lambda s: s.sin().gather(-1, s.topk(4).indices), 1),
    "weights": (lambda s: s.softmax(-1).topk(5).values, 2),
}


@pytest.mark.parametrize("name", RANKED)
@pytest.mark.thinned(2)
def test_ranked_values_take_no_sweep_of_their_own(name):
    ranked, count = RANKED[name]

    def function(q, k):
        return ranked(q @ k.mT)

    args = qkv(2, 150, 16)[:2]
    assert_agrees(function, args, softfuse.fuse(function))
    assert f"Forward sweep {count} of {count}" in str(softfuse.explain(function, *args))


def test_nor_do_they_once_lengths_vary():
    def function(q, k):
        return (q @ k.mT).topk(5).values

    fused = softfuse.fuse(function)
    with refusing(lambda sweep: sweep.owned), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*is refused")
        for length in (150, 170, 200):
            args = qkv(2, length, 16)[:2]
            torch.testing.assert_close(fused(*args), function(*args))


def test_a_count_may_be_limited_by_the_length():
    def function(q, k):
        return (q @ k.mT).topk(min(50, k.shape[-2])).values

    fused = softfuse.fuse(function)
    with running_on(Chunks), pytest.warns(softfuse.FallbackWarning):
        for length in (60, 40, 70):
            before = RegionCall.calls
            assert_agrees(function, qkv(2, length, 4)[:2], fused)
    assert RegionCall.calls == before + 1


def test_a_top_k_that_keeps_too_many_advises_what_works():
    def attention(threshold):
        def function(q, k, v):
            s = q @ k.mT
            return s.masked_fill(s < threshold(s), -math.inf).softmax(-1) @ v

        return function

    args = qkv(2, 150, 16)
    refused = attention(lambda s: s.topk(140).values[..., -1:])
    with pytest.warns(softfuse.FallbackWarning, match="more than 128 of each row"):
        softfuse.fuse(refused)(*args)
    assert "use `kthvalue`" in str(softfuse.explain(refused, *args))
    advised = attention(lambda s: s.kthvalue(11, keepdim=True).values)
    assert_agrees(advised, args, softfuse.fuse(advised))
    assert "Forward sweep 2 of 2" in str(softfuse.explain(advised, *args))


ACROSS_CHUNKS = {
    "sorted columns": lambda s: s.sort(-2).values.gather(-1, s.topk(3).indices),
    "sorted rows": lambda s: s.sort(-1).values.gather(-2, s.topk(2, -2).indices),
    "running maximum": lambda s: s.cummax(-2).values.gather(-1, s.median(-1, True).indices),
    "running sum": lambda s: s.cumsum(-2).gather(-1, s.topk(3).indices),
    "column weights": lambda s: s.softmax(-2).gather(-1, s.topk(3).indices),
    "pooled": lambda s: s.topk(3).values + s.unflatten(-1, (3, 50)).amax(-1),
}


@pytest.mark.parametrize("name", ACROSS_CHUNKS)
@pytest.mark.thinned(2)
def test_ranked_positions_in_a_value_that_one_chunk_cannot_give(name):
    def function(q, k):
        return ACROSS_CHUNKS[name](q @ k.mT)

    assert_agrees(function, qkv(2, 150, 16)[:2], softfuse.fuse(function))


def refusing(is_refused):
    prepare = CppBackend.prepare

    def or_refuse(self, *given):
        if is_refused(self.sweep):
            raise Unavailable("is refused")
        return prepare(self, *given)

    return mock.patch.object(CppBackend, "prepare", or_refuse)


def test_a_sweep_without_a_kernel_leaves_the_others_theirs():
    def function(q, k, v):
        return huge_weights(q, k) @ v

    args = leaves(qkv(2, 150, 16))
    with refusing(lambda sweep: sweep.shared), pytest.warns(softfuse.FallbackWarning, match="is refused"):
        got, wanted = (torch.autograd.grad(run(*args).sum(), args[2]) for run in (softfuse.fuse(function), function))
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("name", ["stick_breaking", "talking_heads", "relative_bias", "grouped_query", "bands"])
@pytest.mark.thinned(2)
def test_every_kind_of_sweep_can_be_fed(name):
    if name == "bands":
        function, args = transformer_xl, COUPLED[transformer_xl]()
    else:
        function, args = PROGRAMS[name].fn, PROGRAMS[name].inputs(Shape(1, 4, 150, 16))
    with refusing(lambda sweep: sweep.owned or sweep.shared):
        assert_agrees(function, args, softfuse.fuse(function))


def test_in_half_precision():
    def function(q, k, v):
        return torch.special.i1((q @ k.mT / 4).float().softmax(-1)).to(v.dtype) @ v

    assert_agrees(function, qkv(2, 150, 16, dtype=torch.bfloat16), softfuse.fuse(function))
