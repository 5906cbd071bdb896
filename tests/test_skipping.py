"""Dead tiles: which are skipped, and that skipping never changes a result."""

import contextlib
import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from backends import running_on, tile_interpreter
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_agrees, calls_of, leaves, qkv, step, sweep_tiles
from programs import PROGRAMS, Shape, hide_future, positions, scores

import softfuse
from softfuse.plan.target import CPU, GPU
from softfuse.runtime import toolchain
from softfuse.tile import interpret

LOWEST = torch.finfo(torch.float32).min
HIDE = {
    "masked_fill": lambda s, keep: s.masked_fill(~keep, -math.inf).softmax(-1),
    "where": lambda s, keep: torch.where(keep, s, -math.inf).softmax(-1),
    "added -inf": lambda s, keep: (s + torch.where(keep, 0, -math.inf).to(s.dtype)).softmax(-1),
    "log": lambda s, keep: (s + keep.to(s.dtype).log()).softmax(-1),
    "finfo.min": lambda s, keep: (s + (1 - keep.to(s.dtype)) * LOWEST).softmax(-1),
    "-1e9": lambda s, keep: s.masked_fill(keep == 0, -1e9).softmax(-1),
    "-1e4": lambda s, keep: (s - 1e4 * (~keep)).softmax(-1),
    "product": lambda s, keep: s.tanh() * keep,
    "scaled later": lambda s, keep: (s.masked_fill(~keep, -math.inf) / 3).softmax(-1),
    "sigmoid": lambda s, keep: s.masked_fill(~keep, -math.inf).sigmoid(),
    "log_softmax": lambda s, keep: s.masked_fill(~keep, -math.inf).log_softmax(-1).exp(),
}


def live_shares(function, args):
    """Of the forward sweep and the backward one."""
    (call,) = calls_of(function, *leaves(args))
    return [float((kinds != 0).float().mean()) for kinds in sweep_tiles(*call, backward=True).values()]


def lowered(s, fill=-1e9):
    return s + hide_future(torch.zeros_like(s), fill)


BEYOND_SOFTMAX = {
    "the place of a maximum": lambda s, v: hide_future(s).max(-1),
    "that of a minimum": lambda s, v: hide_future(s, 1e9).min(-1),
    "that under an added mask": lambda s, v: lowered(s).max(-1),
    "the greatest weight": lambda s, v: hide_future(s).softmax(-1).max(-1),
    "that of each key": lambda s, v: hide_future(s).softmax(-1).amax(-2),
    "a count of ties": lambda s, v: lowered(s, -math.inf).amax(-1),
    "relu": lambda s, v: lowered(s).relu() @ v,
    "softplus": lambda s, v: F.softplus(lowered(s)) @ v,
    "gelu": lambda s, v: F.gelu(lowered(s)) @ v,
    "elu": lambda s, v: (F.elu(lowered(s)) + 1) @ v,
}


@pytest.mark.parametrize("finish", BEYOND_SOFTMAX.values(), ids=BEYOND_SOFTMAX)
@pytest.mark.thinned(2)
def test_every_sweep_skips(finish):
    def function(q, k, v):
        return finish(scores(q, k), v)

    args = qkv(1, 256, 16)
    with running_on(tile_interpreter(block=64)):
        (call,) = calls_of(function, *leaves(args))
        sweeps = [x for x in (*call[0].forward.sweeps, *call[0].backward().executable.sweeps) if x.has_tiles]
        assert live_shares(function, args) == [10 / 16] * len(sweeps)
        assert_agrees(function, args)


@pytest.mark.parametrize("fill", [-math.inf, -1e9, 0])
@pytest.mark.parametrize("backend", ["C++", "shared out"])
def test_a_masked_score_may_be_the_first_maximum(fill, backend):
    """Rows are empty, below 0, or peak at exactly 0 behind a masked tile. The scores are exact, and tie."""

    def function(q, k):
        i, j = positions(s := q @ k.mT)
        return s.masked_fill((j < 128) | (j > i), fill).max(-1)

    q, k = torch.randint(-1, 2, (2, 330, 8)).float(), torch.randint(0, 2, (2, 330, 8)).float()
    q[:, 200:230], q[:, 230:260] = -1, 0
    with contextlib.nullcontext() if backend == "C++" else running_on(tile_interpreter(GPU, 64, shares=2)):
        fused, eager = (step(x, leaves((q, k))) for x in (softfuse.fuse(function, strict=True), function))
    torch.testing.assert_close(fused, eager)


def test_masked_scores_still_tie_after_a_function():
    """A kernel rounds each of these otherwise than PyTorch does, or may."""

    def function(q, k):
        s = (q @ k.mT - 50).masked_fill(torch.arange(200) >= 64, 0)
        weights = (s + 1).sigmoid(), (s - 1).exp(), (s - 1).tanh(), F.softplus(s - 1)
        return sum((x == x.amax(-1, keepdim=True)).sum(-1) for x in weights)

    assert softfuse.fuse(function, strict=True)(*qkv(200, 16)[:2]).unique().tolist() == [4 * 136]


BY_BLOCKS = {
    "looked up": lambda table, i, j: table[:, i // 32, j // 32],
    "repeated": lambda table, i, j: table.repeat_interleave(32, 1).repeat_interleave(32, 2),
    "out of step": lambda table, i, j: table.float()[:, i // 40, (j + 9) // 50] > 0,
    "for each row": lambda table, i, j: table.repeat_interleave(32, 1).contiguous().flip(1).cumsum(0)[..., j // 32] > 0,
    "backwards, in a ring": lambda table, i, j: table[:, -1 - i // 32, (j // 32 + 3) % 10],
    "by floats": lambda table, i, j: (j / 96).long() == (i / 96).long(),
}


@pytest.mark.parametrize("mask", BY_BLOCKS.values(), ids=BY_BLOCKS)
@pytest.mark.thinned(3)
def test_a_mask_of_blocks_skips_tiles(mask):
    def function(q, k, v, table):
        i, j = positions(s := scores(q, k))
        return s.masked_fill(~mask(table, i, j) & (i != j), -math.inf).softmax(-1) @ v

    args = *qkv(2, 320, 16), torch.rand(2, 10, 10) > 0.9
    with running_on(tile_interpreter(block=64)):
        assert max(live_shares(function, args)) < 0.8
        assert_agrees(function, args)


@pytest.mark.parametrize("across", [lambda s: s.softmax(0), lambda s: s - s.mean(0), lambda s: s.cumsum(0) + s])
def test_a_tile_that_is_full_for_one_head_keeps_the_masks_of_the_others(across):
    def function(q, k, v, padding):
        return across(scores(q, k).masked_fill(padding, -9.0)) @ v

    with running_on(tile_interpreter(block=64)):
        assert_agrees(function, (*qkv(3, 130, 8), torch.arange(130) < torch.tensor([0, 70, 130]).view(3, 1, 1)))


@pytest.mark.parametrize("dim", [0, -1])
def test_a_stack_of_masks_skips_tiles(dim):
    def function(q, k, v):
        i, j = positions(s := scores(q, k))
        return s.masked_fill(~torch.stack([j <= i, i - j < 30], dim).all(dim), -math.inf).softmax(-1) @ v

    args = qkv(1, 320, 16)
    with running_on(tile_interpreter(block=64)):
        assert live_shares(function, args) == pytest.approx([9 / 25] * 2)
        assert_agrees(function, args)


def test_a_repeated_bias_may_hold_a_running_sum():
    def function(q, k, v):
        steps = (torch.arange(16)[:, None] < torch.arange(16)).to(q.dtype).cumsum(-1)
        return (scores(q, k) - steps.repeat_interleave(8, 0).repeat_interleave(8, 1)).softmax(-1) @ v

    with running_on(tile_interpreter(block=64)):
        assert_agrees(function, qkv(2, 128, 8))


def test_a_mask_on_a_grid_leaves_the_rows_whole():
    def function(q, k, v):
        y, x = (x.flatten() for x in torch.meshgrid(torch.arange(16), torch.arange(20), indexing="ij"))
        return scores(q, k).masked_fill(((y[:, None] - y).abs() > 1) | (x[:, None] < x), -math.inf).softmax(-1) @ v

    args = qkv(2, 320, 16)
    with running_on(tile_interpreter(block=64)):
        assert_agrees(function, args)
        (call,) = calls_of(function, *args)
        ((sweep, kinds),) = sweep_tiles(*call).items()
    assert (sweep.rows.size, sweep.columns.size, int(kinds[0].count_nonzero())) == (320, 320, 13)


def test_points_beyond_a_radius_are_skipped():
    """Along the second coordinate, every tile has differences of either sign."""

    def function(q, k, v, points):
        return scores(q, k).masked_fill((points[:, None] - points).norm(dim=-1) > 2.5, -math.inf).softmax(-1) @ v

    args = *leaves(qkv(1, 320, 16)), torch.cartesian_prod(torch.arange(20.0), torch.arange(16.0))
    with running_on(tile_interpreter(block=64)):
        assert live_shares(function, args) == pytest.approx([13 / 25] * 2)
        assert_agrees(function, args)


@pytest.mark.parametrize("hide", HIDE)
@pytest.mark.thinned(4)
def test_any_spelling_of_a_band_skips_the_same_tiles(hide):
    def function(q, k, v):
        s = scores(q, k)
        i, j = positions(s)
        return HIDE[hide](s, (j <= i) & (i - j < 64)) @ v

    args = qkv(1, 2, 512, 16)
    assert live_shares(function, args) == [15 / 64] * 2
    assert_agrees(function, args)


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("causal", 0.54),
        ("sliding_window", 0.18),
        ("documents", 0.2),
        ("neighbourhood", 0.29),
        ("additive_padding", 0.99),
    ],
)
def test_live_tiles(name, most):
    shares = live_shares(PROGRAMS[name].fn, PROGRAMS[name].inputs(Shape(2, 2, 1024, 16)))
    assert len(shares) == 2 and max(shares) <= most


DATA = {
    "dense boolean": (lambda s, mask: s.masked_fill(~mask, -math.inf), lambda keep: keep),
    "dense float": (lambda s, mask: s + mask, lambda keep: torch.where(keep, 0, LOWEST)),
    "buffer of ones": (lambda s, mask: s.masked_fill(mask == 0, -math.inf), lambda keep: keep.float()),
}


@pytest.mark.parametrize("name", DATA)
def test_a_mask_argument_is_summarised_at_every_call(name):
    apply, make = DATA[name]

    def function(q, k, v, mask):
        return apply(scores(q, k), mask).softmax(-1) @ v

    args, keep = [x.requires_grad_() for x in qkv(2, 2, 256, 16)], torch.ones(256, 256, dtype=torch.bool)
    mask, fused = make(keep.tril()), softfuse.fuse(function, strict=True)
    assert live_shares(function, (*args, mask)) == [10 / 16] * 2
    assert_agrees(function, (*args, mask), fused)
    with mock.patch.object(toolchain, "load", side_effect=AssertionError("built a kernel")):
        mask.data.copy_(make(keep.triu()))  # in place, and unseen by the version counter
        assert_agrees(function, (*args, mask), fused)


@pytest.mark.parametrize("order", [(1, 2, 0), (0, 2, 1), (2, 0, 1)])
def test_a_given_mask_is_summarised_in_any_layout(order):
    def function(q, k, v, keep):
        return scores(q, k).masked_fill(~keep, -math.inf).softmax(-1) @ v

    keep = torch.stack([torch.ones(150, 200).tril(reach) for reach in (0, 70, 200)]).bool()
    moved = keep.permute(order).contiguous().permute([order.index(dim) for dim in range(3)])
    args = torch.randn(3, 150, 16), *qkv(3, 200, 16)[1:]
    assert_agrees(function, (*args, moved))
    assert live_shares(function, (*args, moved)) == live_shares(function, (*args, keep))


def test_a_window_may_change_at_run_time():
    function = PROGRAMS["sliding_window"].fn
    args, fused = qkv(1, 2, 300, 16), softfuse.fuse(function, strict=True)
    for window in (10, 70):
        assert_agrees(function, (*args, window), fused)
    with mock.patch.object(toolchain, "load", side_effect=AssertionError("built a kernel")):
        for window in (2, 129, 2**19):
            assert_agrees(function, (*args, window), fused)
    assert_agrees(function, (*args, 2**40), fused)


def test_a_score_that_outweighs_a_finite_mask_is_not_skipped():
    def function(q, k, v):
        s = q @ k.mT
        i, j = positions(s)
        return (s - 1e3 * (j > i)).softmax(-1) @ v

    q, k, v = qkv(1, 300, 16)
    k[0, 290] = q[0, 3] * 200
    assert_agrees(function, (q, k, v))


def test_an_empty_row_poisons_every_column_as_in_eager():
    def function(q, k, keep):
        return scores(q, k).masked_fill(~keep, -math.inf).softmax(-1).sum(-2)

    keep = torch.ones(200, 200, dtype=torch.bool).tril()
    keep[3] = False
    assert_agrees(function, (*qkv(2, 200, 16)[:2], keep))


def test_a_nan_in_mask_arithmetic_proves_nothing():
    def function(q, k, v):
        s = scores(q, k)
        i, j = positions(s)
        return s.masked_fill(~((i - j).float().sqrt() < 12), -math.inf).softmax(-1) @ v

    assert_agrees(function, qkv(1, 256, 16))


def test_a_long_window_is_linear():
    def function(q, k, v):
        s = scores(q, k)
        i, j = positions(s)
        return s.masked_fill((j > i) | (i - j >= 50), -math.inf).softmax(-1) @ v

    q, k, v = leaves(qkv(1, 200_000, 8))
    (out,), (dq, _, _) = step(softfuse.fuse(function, strict=True), (q, k, v))
    torch.testing.assert_close(out[:, -100:], function(*(x[:, -149:] for x in (q, k, v)))[:, -100:])
    assert dq.isfinite().all()


small = st.integers(1, 40)
numbers = st.recursive(
    st.sampled_from(["i", "j", "i", "j", "ids[:, None]", "ids", "limit"]) | small.map("(i * 0 + {})".format),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from("+--*"), inner)
        | st.builds("({} {} {})".format, inner, st.sampled_from(["//", "%", "*"]), small | small.map(lambda n: -n))
        | inner.map("abs({})".format)
        | st.builds("{}.clamp(max={})".format, inner, small)
    ),
    max_leaves=4,
)
masks = st.recursive(
    st.builds("(j + {} {} {})".format, numbers, st.sampled_from(["<", "<=", ">", ">=", "==", "!="]), numbers),
    lambda inner: st.builds("({} {} {})".format, inner, st.sampled_from("&|^"), inner) | inner.map("(~{})".format),
    max_leaves=3,
)


@settings(max_examples=20)
@given(mask=masks, hide=st.sampled_from(sorted(HIDE)), target=st.sampled_from([replace(CPU, strip=4), GPU]))
def test_skipping_never_changes_a_result(mask, hide, target):
    source = f"lambda q, k, v, ids, limit, i, j: HIDE[{hide!r}](scores(q, k), {mask}) @ v"
    inner = eval(source, {"HIDE": HIDE, "scores": scores})

    def function(q, k, v, ids, limit):
        return inner(q, k, v, ids, limit, torch.arange(45)[:, None], torch.arange(45))

    torch.manual_seed(0)
    with running_on(tile_interpreter(target, block=8)):
        assert_agrees(function, (*qkv(1, 45, 4), torch.randint(0, 30, (45,)).sort().values, torch.tensor(20)))


BIASES = {
    "slope": (lambda w, i, j: w * (j - i).abs(), (2, 1, 1)),
    "gate": (lambda w, i, j: w - w.mT, (3, 2, 150, 1)),
    "whole table": (lambda w, i, j: w[:, i - j + 149], (2, 299)),
    "negative subscripts": (lambda w, i, j: w[(j - i) // 2], (150,)),
    "buckets": (
        lambda w, i, j: torch.embedding(w, ((j - i).abs() + 1).double().log2().long()).permute(2, 0, 1),
        (9, 2),
    ),
    "grid": (lambda w, i, j: w[i // 15 - j // 15 + 9, i % 15 - j % 15 + 14], (19, 29)),
    "pair": (lambda w, i, j: w, (2, 150, 150)),
    "slice of a pair": (lambda w, i, j: w[:150, 10:160], (170, 170)),
}


@pytest.mark.parametrize("name", BIASES)
@pytest.mark.thinned(2)
def test_gradients_of_what_a_bias_is_made_from(name):
    bias, shape = BIASES[name]

    def function(q, k, v, w):
        s = scores(q, k)
        i, j = positions(s)
        return (s + bias(w, i, j)).masked_fill(j > i + 9, -math.inf).softmax(-1) @ v

    assert_agrees(function, (*qkv(3, 2, 150, 16), torch.randn(shape) / 4))


def test_explain_draws_the_tiles():
    text = str(softfuse.explain(PROGRAMS["causal"].fn, *qkv(1, 1, 256, 16)))
    assert "62% of 64 x 64 tiles are live" in text
    assert [line.strip() for line in text.splitlines() if set(line.strip()) <= set("#+.") and line.strip()] == [
        "+...",
        "#+..",
        "##+.",
        "###+",
    ]


@pytest.mark.parametrize("hide", ["masked_fill", "-1e9", "product"])
def test_partial_tiles_are_cut_to_their_live_columns(hide):
    def function(q, k, v, ids):
        s = scores(q, k)
        i, j = positions(s)
        return HIDE[hide](s, (j <= i) & (ids[:, None] == ids)) @ v

    def counting(a, b, axes):
        products.append(result := multiply(a, b, axes))
        return result

    args, products, multiply = (*qkv(1, 1, 128, 16), torch.arange(128) // 48), [], interpret.contract_repeatably
    with running_on(tile_interpreter(CPU, 64)), mock.patch.object(interpret, "contract_repeatably", counting):
        torch.testing.assert_close(softfuse.fuse(function, strict=True)(*args), function(*args))
    if hide != "-1e9":  # which may skip only beside a real score
        assert sum(x.tensor.numel() for x in products) == 16 * 16 * (2 * (1 + 2 + 3) + 1 + 2)
    assert_agrees(function, args)


def per_head(s):
    i, j = positions(s)
    return j <= i + torch.arange(3)[:, None, None]


# In a full tile, some sum of each would lose an axis with its mask.
SHAPED_BY_MASKS = {
    "values of width 1": lambda s, v, g: s * torch.ones_like(s).tril() @ v[0, :, :1],
    "heads from the mask": lambda s, v, g: torch.where(per_head(s), s, 0) @ (v[0, :, :1] * g),
    "a gain where it is visible": lambda s, v, g: s.tanh() * torch.where(per_head(s)[0], g, 1) @ v[..., :1],
    "a sum over heads": lambda s, v, g: (torch.where(per_head(s), s, g).softmax(-1) @ v).sum(0),
    "a row's term": lambda s, v, g: torch.where(positions(s)[1] >= 64, v[..., :1], s.tanh()) @ v[0],
}


@pytest.mark.parametrize("name", SHAPED_BY_MASKS)
def test_sums_whose_mask_gives_them_an_axis(name):
    args = torch.randn(200, 16), torch.randn(200, 16), torch.randn(3, 200, 16), torch.randn(3, 1, 1)
    assert_agrees(lambda q, k, v, g: SHAPED_BY_MASKS[name](scores(q, k), v, g), args)
