"""Integers of scores are regrouped and narrowed before they are printed, and must keep their values."""

import functools

import pytest
import torch
from backends import gluon_simulator, running_on
from oracle import assert_agrees
from torch.utils.checkpoint import checkpoint

import softfuse
from softfuse.runtime.cpu import CppBackend

LOWEST, HIGHEST = torch.iinfo(torch.int64).min, torch.iinfo(torch.int64).max


def integers(i, j, rows, columns, x, reach):
    """`rows` and `columns` have any 64 bits, and `x` is a float that may not fit 32."""
    return [
        (i // 12 - j // 12 + 13) * 23 + (i % 12 - j % 12 + 11),
        -(3 * (j - i) - (i - 2 * j) * reach) // 7,
        ((rows - columns) * 5 + (i - j)) >> 31,  # which wraps around
        ((i - j) * 2**40 + j) // 2**20,
        (rows - columns).clamp(-40, 40) * 2**26,
        (rows + j).clamp(-reach, reach) * 2**26 // -3,
        (rows + j).maximum(columns).clamp(max=5),
        x.long().clamp(-7, 90),
        x.long().clamp(20, 3) + (x / 2).long().clamp(-(2**24), 2**24) + x.long().clamp(1 - 2**31, 2**24 + 1),
        x.clamp(0, 2**31 - 1).long(),  # float32 rounds these ends up
        x.clamp(0, 255.9999999).long() * 2**23,
        rows.div(divisors := columns.where((columns < -1) | (columns > 0), 3), rounding_mode="trunc"),
        rows.fmod(divisors) + (rows + j).div(2**60, rounding_mode="trunc") + (i - j).div(-7, rounding_mode="trunc"),
    ]


def checksums(q, k, rows, columns, x, y, reach):
    s = (q @ k.mT).float()
    found = integers(torch.arange(len(q))[:, None], torch.arange(len(k)), rows, columns, x * y, reach)
    return [(s * (n % 251)).sum(-1) for n in found]


@pytest.mark.parametrize("backend", [CppBackend, gluon_simulator()], ids=["cpp", "gluon"])
def test_integers_keep_their_values(backend):
    ends = torch.tensor([LOWEST, LOWEST + 3, -(2**32) + 5, -1, 0, 17, 90, 2**31, 2**32 + 5, HIGHEST - 3, HIGHEST])
    floats = torch.tensor([-(2.0**20), -7.5, -1, -0.25, 0, 0.5, 1, 6.75, 90.5, 2.0**13, 2.0**20])
    q, k = torch.eye(2, 16).bfloat16()[0].repeat(140, 1), torch.randint(256, (150, 16)).bfloat16()
    lines = (x[torch.randint(len(x), size)] for x in (ends, floats) for size in ((140, 1), (150,)))
    args = q, k, *lines
    with running_on(backend):
        fused = softfuse.fuse(checksums, strict=True)
        for reach in (9, 70):
            torch.testing.assert_close(fused(*args, reach), checksums(*args, reach), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8], ids=str)
def test_a_power_of_two_to_a_varying_power(dtype):
    """Negative powers are 0, and high ones wrap around."""

    def function(q, k, n):
        s, n = q @ k.mT, n[:, None] - n
        return [s.where(base**n == value, 0).sum(-1) for base in (2, 8) for value in (0, 1, 64, torch.iinfo(dtype).min)]

    n = torch.arange(80).index_fill(0, torch.tensor(7), torch.iinfo(dtype).max // 3 * 2 + 2).to(dtype)
    assert_agrees(function, (torch.randn(80, 16), torch.randn(80, 16), n))
    assert "stored whole" not in str(softfuse.explain(function, torch.randn(80, 16), torch.randn(80, 16), n))


@pytest.mark.parametrize("base", [-1, -2.0])
@pytest.mark.parametrize(("has_scores", "is_checkpointed"), [(False, False), (True, False), (True, True)])
def test_a_negative_base_keeps_its_parentheses(base, has_scores, is_checkpointed):
    """The second length is symbolic, and so is its power."""

    def function(x):
        y = (x @ x.mT).softmax(-1) @ x if has_scores else x
        return y * base ** torch.arange(8) * (-1) ** len(x)

    fused = softfuse.fuse((lambda x: checkpoint(function, x, use_reentrant=False)) if is_checkpointed else function)
    for length in (201, 204):
        assert_agrees(function, (torch.randn(length, 8),), fused)


@pytest.mark.parametrize("compile_it", [softfuse.fuse, functools.partial(torch.compile, backend="softfuse")])
@pytest.mark.parametrize(
    "visible", [lambda n: round(n, -1) // 2, lambda n: -(n // 4 // -2), lambda n: int(n % 1.6 * 50) + 1]
)
@pytest.mark.thinned(2)
def test_arithmetic_on_a_length_is_pythons(compile_it, visible):
    def function(x):
        hidden = torch.arange(len(x)) >= visible(len(x))
        return (x @ x.mT).masked_fill(hidden, -torch.inf).softmax(-1) @ x + round(-len(x), -2) + round(len(x), 1)

    fused = compile_it(function)
    for length in (203, 217, 205, 215, 250, 350, 160, 170):
        assert_agrees(function, (torch.randn(length, 8),), fused)
