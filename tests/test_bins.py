"""Scores that are summed into a few bins."""

import math

import pytest
import torch
from backends import Chunks, gluon_simulator, running_on, tile_interpreter
from oracle import assert_agrees, assert_fuses, qkv, regions_of
from programs import positions

import softfuse
from softfuse.plan.target import GPU

BINS = 7


def zeros(p, dim=-1, bins=BINS):
    return p.new_zeros([bins if at == dim % p.ndim else size for at, size in enumerate(p.shape)])


def by_offset(p):
    i, j = positions(p)
    return (j - i).clamp(-3, 3) + 3


def kinds_of(p, kind):
    return kind[: p.shape[-2], None], kind[: p.shape[-1]]


SUMS = {
    "segments": lambda p, kind: zeros(p).scatter_add(-1, kind.expand_as(p), p),
    "by index_add": lambda p, kind: (zeros(p) + 1).index_add_(-1, kind.int(), p, alpha=-0.3),
    "of rows": lambda p, kind: zeros(p, 1).index_add(1, kind[: p.shape[1]], p),
    "offsets": lambda p, kind: zeros(p).scatter_add_(-1, by_offset(p).expand_as(p), p)[..., 1:].square(),
    "pairs of kinds": lambda p, kind: p.new_zeros(BINS, BINS).index_put(kinds_of(p, kind), p[0], accumulate=True),
    "counted from the end": lambda p, kind: zeros(p[0]).index_put((positions(p)[0], kind - BINS), p[1], True),
}


def program(name):
    return lambda q, k, kind: SUMS[name]((q @ k.mT / 3).softmax(-1), kind)


def given(rows=140, columns=150, dtype=torch.float32):
    """One bin stays empty."""
    return *(torch.randn(2, n, 16, dtype=dtype) for n in (rows, columns)), torch.randint(BINS - 1, (columns,))


@pytest.mark.parametrize("name", SUMS)
def test_sums_into_bins(name):
    with running_on(Chunks):
        assert_fuses(program(name), given())


@pytest.mark.parametrize("backend", [tile_interpreter(GPU, 128), gluon_simulator()], ids=["portable", "hopper"])
@pytest.mark.parametrize("name", SUMS)
@pytest.mark.thinned(3)
def test_on_a_gpu_plan(name, backend):
    with running_on(backend):
        assert_agrees(program(name), given(dtype=torch.bfloat16))


def test_relative_values_at_several_lengths():
    def function(q, k, v, table):
        p = (q @ k.mT / 3).softmax(-1)
        return p @ v + zeros(p).scatter_add(-1, by_offset(p).expand_as(p), p) @ table

    fused = softfuse.fuse(function, strict=True)
    for length in (140, 200, 150):
        assert_agrees(function, (*qkv(2, length, 16), torch.randn(BINS, 16)), fused)


def test_a_nan_stays_in_its_bin():
    def function(q, k, kind):
        return SUMS["segments"](q @ k.mT, kind)

    q, k, kind = given()
    k[0, 5, 0] = math.nan
    found = softfuse.fuse(function, strict=True)(q, k, kind)
    assert torch.equal(found.isnan(), function(q, k, kind).isnan()) and found.isnan().sum() == 140


@pytest.mark.parametrize("name", ["segments", "by index_add"])
@pytest.mark.parametrize("outside", [-1, BINS])
def test_a_bin_out_of_range(name, outside):
    q, k, kind = given()
    kind[77] = outside
    with running_on(Chunks), pytest.raises((IndexError, RuntimeError), match="out of"):
        softfuse.fuse(program(name), strict=True)(q, k, kind)


def test_a_source_is_not_broadcast():
    with pytest.raises((IndexError, RuntimeError), match=r"indices|index"):
        softfuse.fuse(lambda q, k, kind: zeros(s := q @ k.mT).index_add(-1, kind[:1], s))(*given())


def test_too_many_bins():
    with pytest.raises(softfuse.FusionError, match="more than 64 bins"):
        softfuse.fuse(lambda q, k, kind: zeros(s := q @ k.mT, bins=65).index_add(-1, kind, s), strict=True)(*given())


def test_a_statistic_is_sorted_into_bins_without_a_sweep():
    def function(q, k, kind):
        s = q @ k.mT
        return s.amax(-1).index_add(-1, kind, s.logsumexp(-2))

    with running_on(Chunks):
        assert_agrees(function, args := given())
        (variant,) = regions_of(function, *args)
    assert len(variant.forward.sweeps) <= 2 and len(variant.region.program.outputs) == 2
