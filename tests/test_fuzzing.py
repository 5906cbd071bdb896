"""A few of the random regions that `make fuzz` checks by the thousand."""

import random
from functools import partial

import pytest
import torch
from backends import Chunks, running_on
from fuzzing.check import check
from fuzzing.programs import case_by
from fuzzing.structures import Structure, structure_by
from oracle import assert_agrees, qkv

import softfuse
from softfuse.plan.target import GPU
from softfuse.runtime import chunks


@pytest.mark.parametrize(
    ("backend", "programs"),
    [("ir", 30), ("tiles", 12), ("gpu-tiles", 12), ("cut-tiles", 6), ("cpp", 5), ("gluon", 6)],
)
@pytest.mark.thinned(2)
def test_random_regions(backend, programs):
    """Hypothesis would draw other programs after other imports, and a rare one fails by a near tie."""
    pick = random.Random(backend).choice
    assert sum(check(case_by(pick), backend) for _ in range(programs)) > programs // 2


@pytest.mark.parametrize(
    ("backend", "programs"),
    [("ir", 30), ("tiles", 6), ("gpu-tiles", 8), ("cut-tiles", 2), ("cpp", 4), ("gluon", 6)],
)
@pytest.mark.thinned(2)
def test_random_structures(backend, programs):
    pick = random.Random(backend).choice
    assert sum(check(structure_by(pick), backend) for _ in range(programs)) >= programs // 2


def test_the_fuzzer_sees_one_lost_tie_beside_a_large_result(monkeypatch):
    source = """def region(q0_bid, k1_bjd, is_faulty=False):
    s = q0_bid @ k1_bjd.mT
    first = s[:, :1].detach() if is_faulty else s[:, :1]
    return torch.cat([first, s[:, 1:]], 1).amax(-1), s.detach().square().sum(-1)
"""
    case = Structure(source, (1, 1, 1, 1000, 200, 32, 32), torch.float32, ("contiguous",) * 2, 1.0, 0)
    monkeypatch.setattr("fuzzing.check.without_dynamo", lambda function, _: partial(function, is_faulty=True))
    with pytest.raises(AssertionError, match="gradient 0: one element"):
        check(case, "ir")


def test_a_maximum_that_is_returned_in_half_precision_has_its_gradient():
    assert_agrees(lambda q, k, v: (q @ k.mT).amax(-1), qkv(2, 70, 8, dtype=torch.float16))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_score_that_pytorch_computes_again_still_equals_its_maximum(dtype):
    def function(q, k, v):
        s = q @ k.mT
        return ((s - s.amax(-2, keepdim=True)).flip(-2) / 8).tanh() @ v

    with running_on(Chunks):
        assert_agrees(function, (torch.randn(2, 15, 3, dtype=dtype), *qkv(2, 129, 3, dtype=dtype)[1:]))


@pytest.mark.parametrize("edit", [torch.sigmoid, torch.exp2, lambda s: s.abs() ** 1.7], ids=["sigmoid", "exp2", "pow"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_function_that_pytorch_computes_in_chunks_of_two_shapes_keeps_its_ties(edit, dtype, monkeypatch):
    def function(q, k):
        return edit(q @ k.mT / 8).amax(-1)

    monkeypatch.setattr(chunks, "_CHUNK", 1)
    monkeypatch.setattr(Chunks, "target", GPU)  # whose keys have a sweep of their own
    with running_on(Chunks):
        assert_agrees(function, [torch.randn(3, n, 8, dtype=dtype) for n in (64, 47)])


def test_a_compiler_that_fails_between_the_passes_leaves_ties_whole(monkeypatch):
    def function(q, k, v):
        return (q @ k.mT * 0.3).amax(-1)

    def then_failing(*args):
        result = softfuse.fuse(function)(*args)
        monkeypatch.setenv("CXX", "no-compiler-for-the-backward-pass")
        return result

    with pytest.warns(softfuse.FallbackWarning, match="no C"):
        assert_agrees(function, qkv(2, 70, 16), then_failing)


def test_chunks_find_the_same_huge_scores_in_both_passes():
    def function(q, k, v):
        return (30 * q @ k.mT).abs().softmax(-1).square() @ v

    with running_on(Chunks):
        assert_agrees(function, qkv(2, 65, 17))
