"""Scores that are summed into a few bins."""

import math
import re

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


def by_distance(p):
    i, j = positions(p)
    return torch.where(i < j, 0, (j - i).abs().clamp(max=31))


def kinds_of(p, kind):
    return kind[: p.shape[-2], None] % 2, kind // 2


SUMS = {
    "segments": lambda p, kind: zeros(p).scatter_add(-1, kind.expand_as(p), p),
    "by index_add": lambda p, kind: (zeros(p) + 1).index_add_(-1, kind.int(), p, alpha=-0.3),
    "of rows": lambda p, kind: zeros(p, 1).index_add(1, kind[: p.shape[1]], p),
    "offsets": lambda p, kind: zeros(p).scatter_add_(-1, by_offset(p).expand_as(p), p)[..., 1:].square(),
    "distances": lambda p, kind: zeros(p, bins=32).scatter_add(-1, by_distance(p).expand_as(p), p),
    "pairs of kinds": lambda p, kind: p.new_zeros(2, 4).index_put(kinds_of(p, kind), p[0], accumulate=True),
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
        assert_agrees(function, (*qkv(2, length, 16), torch.randn(2, BINS, 16)), fused)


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


MISFITS = {
    "one index": lambda s, kind: zeros(s).index_add(-1, kind[:1], s),
    "short integers": lambda s, kind: zeros(s).index_add(-1, kind.short(), s),
    "put by short integers": lambda s, kind: zeros(s).index_put((positions(s)[0], kind.short()), s, True),
    "huge alpha": lambda s, kind: zeros(s).index_add(-1, kind, s, alpha=1e300),
    "no such dimension": lambda s, kind: torch.select_scatter(s, s[0], 2, 0).sum(-1),
    "softmax along it": lambda s, kind: s.softmax(2).sum(-1),
    "too wide": lambda s, kind: s.new_zeros(BINS, 100).index_put((kind[:140],), s, True),
    "too few indices": lambda s, kind: zeros(s).index_put((positions(s)[0], kind[:-1]), s, True),
    "transposed": lambda s, kind: zeros(s).index_put((positions(s)[0], kind), s.T, True),
    "too few values": lambda s, kind: s.index_put((torch.arange(140), kind[:140]), kind[:100].float()).sum(-1),
    "a column too many": lambda s, kind: s.index_put((positions(s)[0], kind[:3]), s[:, :4], True).sum(-1),
}


@pytest.mark.parametrize("name", MISFITS)
def test_what_eager_refuses_is_refused(name):
    def function(q, k, kind):
        return MISFITS[name](q[0] @ k[0].T, kind)

    with pytest.raises((IndexError, RuntimeError)) as eager:
        function(*given())
    with running_on(Chunks), pytest.raises(eager.type, match=re.escape(str(eager.value)[:30])):
        softfuse.fuse(function)(*given())


@pytest.mark.parametrize(
    ("index", "most"),
    [(lambda j, kind: kind, 8), (lambda j, kind: j % 8, 8), (lambda j, kind: (j // 3).clamp(max=40), 64)],
    ids=["given", "in turn", "runs"],
)
def test_only_runs_may_have_many_bins(index, most):
    def function(q, k, kind, bins):
        return zeros(s := q @ k.mT, bins=bins).index_add(-1, index(positions(s)[1], kind), s)

    with running_on(Chunks):
        assert_fuses(function, (*given(), most))
        with pytest.raises(softfuse.FusionError, match=f"more than {most} bins"):
            softfuse.fuse(function, strict=True)(*given(), most + 1)


def test_a_given_bin_for_each_score_is_left_to_eager():
    fused = softfuse.fuse(lambda q, k, kind: SUMS["segments"](q @ k.mT, kind), strict=True)
    with pytest.raises(softfuse.FusionError, match="a given bin for each score"):
        fused(*given()[:2], torch.randint(BINS, (140, 150)))


def test_a_statistic_is_sorted_into_bins_without_a_sweep():
    def function(q, k, kind):
        s = q @ k.mT
        return s.amax(-1).index_add(-1, kind, s.logsumexp(-2))

    with running_on(Chunks):
        assert_agrees(function, args := given())
        (variant,) = regions_of(function, *args)
    assert len(variant.forward.sweeps) <= 2 and len(variant.region.program.outputs) == 2
