"""Reading and writing scores by tensors of integers."""

import math

import pytest
import torch
from backends import Chunks, gluon_simulator, running_on
from oracle import assert_agrees, assert_fuses, leaves, qkv, regions_of

import softfuse

N = 140
FEW = torch.tensor([3, -1, 70, 3])


def every(x, dim=-1):
    return torch.arange(x.shape[dim])


def put(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def on_the_diagonal(x, offset, edit):
    x = x.clone()
    edit(x.diagonal(offset, -2, -1))
    return x


def given():
    return *qkv(2, N, 8)[:2], torch.randint(-N, N, (2, N))


READS = {
    "labels": lambda s, y: s[:, every(s), y[0]],
    "labels of columns": lambda s, y: s[:, y[0], every(s)],
    "labels of a batch": lambda s, y: s[every(s, 0)[:, None], every(s), y],
    "flattened": lambda s, y: s.flatten(0, 1)[torch.arange(2 * N), y.flatten()],
    "range": lambda s, y: s[0][range(N), y[0]],
    "first rows": lambda s, y: s[:, torch.arange(50), torch.arange(50) + 50],
    "own maximum": lambda s, y: s[0, every(s), s[1].argmax(-1)],
    "columns": lambda s, y: s[..., FEW],
    "rows": lambda s, y: s.index_select(1, FEW.abs()),
    "as in a quantile": lambda s, y: s[..., None, :].gather(-1, y[..., None, None] % N),
    "trace": lambda s, y: s[0, 5:].trace(),
}
WRITES = {
    "diagonal": lambda s, y: put(s, (..., every(s), every(s)), -math.inf),
    "margin": lambda s, y: put(s, at := (..., every(s), y[0]), s[at] * 0.5 - 1),
    "first rows set": lambda s, y: put(s, (..., torch.arange(50), y[0, :50]), s[..., :50, 0]),
    "apart": lambda s, y: put(s, (every(s, 0), slice(None), y[:, 0]), s.mean(-1)),
    "columns set": lambda s, y: put(s, (..., FEW), -9).index_fill(1, FEW, 0),
    "twice added": lambda s, y: s.mT.index_put((y[0, :4] * 0, FEW), s[0, 0], accumulate=True),
    "scattered": lambda s, y: s.scatter(-1, y[..., None] % N, s[..., :1]).scatter_add(1, y[:, None] % N, s[:, :1]),
    "view of a diagonal": lambda s, y: on_the_diagonal(on_the_diagonal(s, 0, torch.zero_), -3, torch.Tensor.sin_),
    "laplacian": lambda s, y: torch.diag_embed(s.sigmoid().mean(-1)) - s.sigmoid(),
    "buckets": lambda s, y: s + torch.bucketize(y[0, :, None] - y[1], FEW.sort().values),
    "members": lambda s, y: s * torch.isin(every(s)[:, None] - every(s), FEW, invert=True),
    "normalised in part": lambda s, y: put(s, at := (..., slice(70)), s[at].log_softmax(-1)),
    "into zeros": lambda s, y: put(s.new_zeros(2, N, N), (..., slice(5, None)), s[..., :-5]),
    "mask": lambda s, y: s + put(put(s.new_zeros(N, N), (every(s), y[0]), -9), FEW, 0),
}


def edited(x, index, edit):
    return put(x, index, edit(x[index]))


LATER = slice(1, None)
EDITS = {
    "past the first token": lambda s: edited(s, (..., LATER, LATER), lambda x: x + every(x).sin()),
    "of the last row": lambda s: edited(s, (..., -1, slice(5, 50)), lambda x: x.abs() * 0.5 + x),
    "of every third key": lambda s: edited(s, (..., slice(2, None, 3)), lambda x: x * x / 9),
    "that stops gradients": lambda s: edited(s, (..., slice(64)), lambda x: x.detach()),
    "that is NaN outside": lambda s: edited(s.square() - (every(s) == 0) * 99, (..., LATER), lambda x: (x + 1).sqrt()),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_of_a_slice_finds_no_scores_of_its_own(name):
    def function(q, k, v):
        return EDITS[name](q @ k.mT).softmax(-1) @ v

    with running_on(Chunks):
        assert_agrees(function, args := qkv(2, N, 8))
        (variant,) = regions_of(function, *leaves(args))
    assert [len(x.products) for x in (*variant.forward.sweeps, *variant.backward().executable.sweeps)] == [2, 5]


def program(name):
    if name in READS:
        return lambda q, k, y: READS[name]((q @ k.mT).log_softmax(-1), y)
    return lambda q, k, y: WRITES[name](q @ k.mT, y).softmax(-1) @ k


@pytest.mark.parametrize("name", [*READS, *WRITES])
def test_reads_and_writes(name):
    with running_on(Chunks):
        assert_fuses(program(name), given())


def contrastive(z):
    s, rows = z @ z.T / 4, torch.arange(len(z))
    s[rows, rows] = -math.inf
    return -s.log_softmax(-1)[rows, (rows + len(z) // 2) % len(z)].mean()


def test_a_contrastive_loss_at_several_lengths():
    fused = softfuse.fuse(contrastive, strict=True)
    for length in (N, 200, 150):
        assert_agrees(contrastive, [torch.randn(length, 8)], fused)


def test_global_tokens_in_a_pipeline():
    def function(q, k, v):
        seen = (every(q, -2)[:, None] - every(k, -2)).abs() < 9
        seen[:, FEW] = True
        return (q @ k.mT / 4).masked_fill(~seen, -math.inf).softmax(-1) @ v

    with running_on(gluon_simulator(launches := [])):
        assert_agrees(function, qkv(1, N, 32, dtype=torch.float16))
    assert [len(sweep.products) for sweep, _, _ in launches] == [2, 5]


@pytest.mark.parametrize(
    "end",
    [torch.bmm, lambda p, k: p.bmm(k.repeat(1, 1, 16)), lambda p, k: p.sum(-2)],
    ids=["product", "wide product", "sum"],
)
def test_a_result_that_is_looked_up_many_times_is_no_table(end):
    """As when merged tokens are copied back to their places."""
    with running_on(Chunks):
        assert_fuses(lambda q, k, y: end(torch.bmm(q, k.mT).softmax(-1), k)[:, y], given())


def test_a_table_may_be_cut_down_before_it_is_looked_up():
    def function(q, k, table):
        at = (every(k, -2) - every(q, -2)[:, None]).clamp(-8, 7) + 8
        return (q @ k.mT + (q @ table.mT)[..., :16].gather(-1, at.expand(2, -1, -1))).softmax(-1) @ k

    with running_on(Chunks):
        assert_fuses(function, (*given()[:2], torch.randn(2, 50, 8)))


def test_a_pick_equals_the_score_that_it_came_from():
    def function(q, k, y):
        s = q @ k.mT * 0.3
        return (s == s[:, every(s), y[0], None]).sum(-1)

    assert (softfuse.fuse(function, strict=True)(*given()) == 1).all()


@pytest.mark.parametrize("edit", [READS["labels"], WRITES["mask"]], ids=["read", "write"])
def test_an_index_out_of_range(edit):
    q, k, y = given()
    y[0, 77] = N
    with running_on(Chunks), pytest.raises(IndexError, match="out of bounds"):
        softfuse.fuse(lambda q, k, y: edit(q @ k.mT, y).logsumexp(-1), strict=True)(q, k, y)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda s, y: s[:, y[0], y[1]], "both long axes"),
        (lambda s, y: put(s, (..., y[0]), 0), "more than 128"),
        (lambda s, y: put(s, (..., FEW), s[..., FEW] * 2), "may coincide"),
    ],
    ids=["pairs", "many", "duplicates"],
)
def test_what_is_refused(edit, cause):
    with pytest.raises(softfuse.FusionError, match=cause):
        softfuse.fuse(lambda q, k, y: edit(q @ k.mT, y).logsumexp(-1), strict=True)(*given())


def test_a_list_that_grows_too_long_is_noticed():
    fused = softfuse.fuse(lambda q, k, banned: put(q @ k.mT, (..., banned), -9).logsumexp(-1), strict=True)
    q, k, y = given()
    with running_on(Chunks), pytest.raises(softfuse.FusionError, match="more than 128"):
        for count in (3, 5, N):
            fused(q, k, y[0, :count].clone())
    assert count == N


def test_an_argument_that_is_added_to_in_place_is_added_to_once():
    def function(q, k, bias):
        bias.index_put_((every(bias), every(bias)), torch.ones(()), accumulate=True)
        return (q @ k.mT + bias).logsumexp(-1)

    q, k, _ = given()
    mine, theirs = torch.zeros(N, N), torch.zeros(N, N)
    with torch.no_grad(), running_on(Chunks):
        found = softfuse.fuse(function, strict=True)(q, k, mine)
    torch.testing.assert_close((found, mine), (function(q, k, theirs), theirs))


def test_a_statistic_is_stored_before_its_rows_are_gathered():
    def function(q, k, order):
        return (q @ k.mT).logsumexp(-1).flatten(1).gather(1, order)

    args = torch.randn(2, 16, 64, 8), torch.randn(2, 16, 128, 8), torch.rand(2, 1024).argsort()
    assert_agrees(function, args)
    (variant,) = regions_of(function, *args)
    assert len(variant.region.inputs) == 2


def fill_a_triangle(s, pairs=torch.triu_indices, offset=1, fill=-math.inf):
    i, j = pairs(*s.shape[-2:], offset, device=s.device)
    s[..., i, j] = fill


def fill_by_keywords(s):
    pairs = torch.tril_indices(row=s.shape[1], col=s.shape[2]).unbind()
    s[:, pairs[0], pairs[1]] = 0


@pytest.mark.parametrize(
    "fill",
    [
        fill_a_triangle,
        lambda s: fill_a_triangle(s.mT, torch.tril_indices, -3, -1e4),
        lambda s: fill_a_triangle(s[1], offset=7, fill=2),
        fill_by_keywords,
    ],
    ids=["causal", "transposed", "of one head", "by keywords"],
)
@pytest.mark.thinned(2)
def test_a_triangle_that_is_assigned_by_its_indices(fill):
    def function(q, k, v):
        fill(s := q @ k.mT / 4)
        return s.softmax(-1) @ v

    fused = softfuse.fuse(function, strict=True)
    for rows, columns in (N, N), (90, 150):
        assert_agrees(function, (torch.randn(2, rows, 16), *qkv(2, columns, 16)[:2]), fused)


@pytest.mark.filterwarnings("ignore::softfuse.FallbackWarning")
@pytest.mark.parametrize("change", ["swapped", "smaller", "edited", "other dimensions"])
def test_indices_that_are_not_just_a_triangle(change):
    def function(q, k, v):
        s, side = q @ k.mT / 4, 20 if change == "smaller" else 24
        i, j = torch.triu_indices(side, side, 1)
        if change == "edited":
            j -= 1
        if change == "other dimensions":
            s[i, j] = -9.0
        else:
            s[(..., j, i) if change == "swapped" else (..., i, j)] = -9.0
        return s.softmax(-1) @ v

    assert_agrees(function, qkv(24, 24, 8), softfuse.fuse(function))


def test_a_triangle_of_a_number_that_overflows_float16():
    def function(q, k, v):
        fill_a_triangle(s := q @ k.mT / 4, fill=-1e9)
        return s.softmax(-1) @ v

    args = qkv(2, N, 16, dtype=torch.float16)
    torch.testing.assert_close(softfuse.fuse(function, strict=True)(*args), function(*args), rtol=1e-2, atol=1e-2)


def test_a_statistic_that_is_looked_up_for_each_score():
    def function(q, k, rows):
        s = q @ k.T / 8
        return (s - s.logsumexp(1)[rows]).softmax(-1) @ k

    assert_agrees(function, (torch.randn(203, 16), torch.randn(157, 16), torch.randint(203, (203, 157))))


def test_a_statistic_is_not_found_again_for_each_position_that_reads_it():
    def function(q, k, rows):
        s = q @ k.T / 8
        return (s - s.logsumexp(1)[rows]).softmax(-1) @ k

    args = torch.randn(203, 16), torch.randn(157, 16), torch.randint(203, (157,))
    assert_agrees(function, args)
    assert [len(x.forward.sweeps) for x in regions_of(function, *args)] == [1, 1]
