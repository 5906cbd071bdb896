"""Subscripts of tables: when they need no check, and that eager's errors and wrapping stay as lengths change."""

import random

import pytest
import torch
from backends import Chunks, running_on
from oracle import assert_agrees, calls_of, qkv

import softfuse
from softfuse.plan.sweep import Sweep


def biased(subscript):
    def function(q, k, v, table):
        i, j = torch.arange(q.shape[-2])[:, None], torch.arange(k.shape[-2])
        return (q @ k.mT + table[subscript(i, j, k.shape[-2])]).sigmoid() @ v

    return function


def arguments(length, entries=101, rows=None):
    return torch.randn(2, rows or length, 8), *qkv(2, length, 8)[1:], torch.randn(entries)


def assert_like_eager(function, fused, args):
    try:
        function(*args)
    except IndexError as error:
        with pytest.raises(IndexError) as raised:
            fused(*args)
        assert str(raised.value) == str(error)
    else:
        assert_agrees(function, args, fused)


def buckets(i, j, n):
    distance = (j - i).abs()
    return torch.where(distance < 8, distance, 8 + (torch.log(distance / 8) * 50).long())


PROVED = {
    "clamped": lambda i, j, n: (j - i).clamp(-8, 8) + 8,
    "shifted": lambda i, j, n: j - i + 50,
    "by the length": lambda i, j, n: j - i + n - 1,
    "wrapped": lambda i, j, n: j - i,
    "distance": lambda i, j, n: (j - i).abs(),
    "grid": lambda i, j, n: (i // 8 - j // 8 + 6) * 7 + i % 4 - j % 4 + 3,
}


@pytest.mark.parametrize("name", PROVED)
@pytest.mark.thinned(3)
def test_dynamic_lengths_need_no_check_until_they_outgrow_the_table(name):
    function = biased(PROVED[name])
    with running_on(Chunks):
        for length in (40, 43):
            ((variant, _, symbols),) = calls_of(function, *arguments(length))
        assert symbols and not variant.region.check
        fused = softfuse.fuse(function, strict=True)
        for length in (45, 51, 52, 60, 101, 102, 45):
            assert_like_eager(function, fused, arguments(length))


def random_subscript(draw, depth):
    if not depth:
        return draw.choice(["i", "j", "(j - i)", "(i + n)", "(n - j)"])
    x, y, number = random_subscript(draw, depth - 1), random_subscript(draw, 0), draw.randint(-30, 30)
    forms = [f"({x} + {y})", f"({x} - {y})", f"({x} * {number})", f"({x} + {number})", f"{x}.abs()"]
    forms += [f"({x} // {number or 1})", f"({x} % {number or 1})", f"{x}.clamp(min={number})", f"{x}.clamp(max=n)"]
    return draw.choice([*forms, f"torch.where({y} < {number}, {x}, {y})"])


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.thinned(3)
def test_random_subscripts_at_changing_lengths(seed):
    draw = random.Random(seed)
    function = biased(eval(f"lambda i, j, n: {random_subscript(draw, draw.randint(1, 3))}"))
    with running_on(Chunks):
        fused = softfuse.fuse(function, strict=True)
        for rows, length in [(12, 14), (13, 16), (30, 31), (90, 20), (20, 150), (13, 16)]:
            assert_like_eager(function, fused, arguments(length, rows=rows))


def test_an_argument_so_large_that_a_subscript_wraps_around():
    def function(q, k, v, table, step):
        distance = (torch.arange(40)[:, None] - torch.arange(40)).abs()
        return (q @ k.mT + table[(distance * step).clamp(max=100)]).softmax(-1) @ v

    with running_on(Chunks):
        fused = softfuse.fuse(function, strict=True)
        for step in (2, 3, 2**61, 4):
            assert_like_eager(function, fused, (*arguments(40), step))


STEPPED = {
    "rows": lambda i, j, step: i * step + j,
    "columns": lambda i, j, step: i + j * step,
    "both": lambda i, j, step: (i - j) * step,
}


@pytest.mark.parametrize("name", STEPPED)
def test_a_step_that_becomes_zero_or_negative(name):
    def function(q, k, v, table, step):
        i, j = torch.arange(q.shape[-2])[:, None], torch.arange(k.shape[-2])
        return (q @ k.mT + table[STEPPED[name](i, j, step) + 300]).sigmoid() @ v

    fused = softfuse.fuse(function, strict=True)
    for step in (2, 3, 0, -1):
        assert_agrees(function, (*arguments(74, 700, rows=33), step), fused)


def test_a_subscript_by_offset_is_checked_once_for_each_diagonal():
    function = biased(buckets)
    with running_on(Chunks):
        ((variant, _, _),) = calls_of(function, *arguments(40))
        assert variant.region.check and sum(isinstance(x, Sweep) for x in variant.forward.steps) == 1
        fused = softfuse.fuse(function, strict=True)
        # Only the farthest diagonal, on either side, is out of range at 53.
        for rows, length in [(52, 40), (53, 40), (40, 52), (40, 53)]:
            assert_like_eager(function, fused, arguments(length, rows=rows))


def test_an_index_out_of_range_raises_and_prints_nothing(capsys):
    with pytest.raises(IndexError):
        softfuse.fuse(biased(lambda i, j, n: j - i + 1000))(*arguments(48))
    assert not capsys.readouterr().err


SPELLED_TABLES = {
    "unfold": lambda table, i, j: table.unfold(0, len(j), 1)[: len(i)].flip(0),
    "take": lambda table, i, j: table.view(2, -1).take((i - j).clamp(-9, 9)),
    "searchsorted": lambda table, i, j: table[torch.searchsorted(2 ** torch.arange(6), (i - j).abs(), side="right")],
    "rot90": lambda table, i, j: (table[i] * (i <= j)).rot90(2),
}


@pytest.mark.parametrize("spelling", SPELLED_TABLES)
@pytest.mark.thinned(2)
def test_other_spellings_of_a_table(spelling):
    def function(q, k, v, table):
        i, j = torch.arange(q.shape[1])[:, None], torch.arange(k.shape[1])
        return (q @ k.mT / 4 + SPELLED_TABLES[spelling](table, i, j)).softmax(-1) @ v

    fused = softfuse.fuse(function, strict=True)
    for rows, columns in (150, 150), (131, 170):
        assert_agrees(function, (torch.randn(2, rows, 16), *qkv(2, columns, 16)[:2], torch.randn(400)), fused)


def test_a_position_that_take_refuses():
    fused = softfuse.fuse(lambda q, k, v, table, at: (q @ k.mT + table.take(at[:, None] - at)).softmax(-1) @ v)
    with pytest.raises(IndexError, match="out of range"):
        fused(*qkv(2, 100, 16), torch.randn(5, 19), torch.arange(100))
