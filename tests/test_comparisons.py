"""Comparisons of positions are rewritten before they are printed, and must hold for the same scores."""

import pytest
import torch
from backends import gluon_simulator, running_on

import softfuse
from softfuse.runtime.cpu import CppBackend

LOWEST, HIGHEST = torch.iinfo(torch.int64).min, torch.iinfo(torch.int64).max


def masks(i, j, rows, columns):
    """`rows` and `columns` have any 64 bits."""
    return [
        (i - j < 7) | (-j - i >= -20),
        (5 - (j - i) != 9) & (i + j <= 150),
        ((i - j).abs() <= 9) ^ ((j + 3 - i).abs() > 30) ^ ((i - j).abs() < -1),
        ((i - j) % 3 == 0) ^ ((j + i - 50) % -7 != 0) ^ ((i - j) % 5 % 3 == 0),
        ((j - 70) // 16 == (i - 70) % 8 - 4) ^ (j // 24 == i // 24),
        (j < rows) ^ (columns <= i) ^ (j == rows),
        (i - j < rows) ^ ((i - j).abs() >= columns),
        (rows - j < 0) ^ ((rows - columns).abs() < 5) ^ ((rows + j) % 3 == 0),  # which wrap around
    ]


def counts(q, k, rows, columns):
    s = (q @ k.mT).float()
    found = masks(torch.arange(len(q))[:, None], torch.arange(len(k)), rows, columns)
    return [torch.where(mask, s, 0).sum(-1) for mask in found]


WRAPPING = [
    lambda i, j, query, key, far: (query - key < 0) | (query - key > 100),
    lambda i, j, query, key, far: (key + query).abs() >= 30,
    lambda i, j, query, key, far: -key * 3 + query < 0,
    lambda i, j, query, key, far: (j - i) * 2**58 < 0,
    lambda i, j, query, key, far: j + far < i,
]


@pytest.mark.parametrize("hidden", WRAPPING)
def test_no_tile_is_skipped_because_its_bounds_wrap_around(hidden):
    def count(q, k, query, key, far):
        s, i, j = q @ k.mT, torch.arange(len(q))[:, None], torch.arange(len(k))
        return torch.where(hidden(i, j, query[:, None], key, far), 0, s).sum(-1)

    fused = softfuse.fuse(count, strict=True)
    for padding, far in ((LOWEST, 3), (HIGHEST, HIGHEST - 20)):
        key = torch.arange(150).index_fill(0, torch.tensor([20, 70]), padding)
        args = torch.ones(140, 16), torch.ones(150, 16), torch.arange(140) - 5, key, far
        torch.testing.assert_close(fused(*args), count(*args), rtol=0, atol=0)


@pytest.mark.parametrize("backend", [CppBackend, gluon_simulator()], ids=["cpp", "gluon"])
def test_the_same_scores_pass(backend):
    bounds = torch.tensor([LOWEST, LOWEST + 3, -(2**32) + 5, -1, 0, 17, 90, 2**31, 2**32 + 5, HIGHEST - 3, HIGHEST])
    q, k = torch.eye(2, 16).bfloat16()[0].repeat(140, 1), torch.randint(256, (150, 16)).bfloat16()
    args = q, k, *(bounds[torch.randint(len(bounds), size)] for size in ((140, 1), (150,)))
    with running_on(backend):
        torch.testing.assert_close(softfuse.fuse(counts, strict=True)(*args), counts(*args), rtol=0, atol=0)
