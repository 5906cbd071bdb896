"""`torch.vmap` within the fused code, as for masks that are written for one pair of positions."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_agrees, calls_of, qkv, sweep_tiles
from torch.nn.attention.flex_attention import create_mask

import softfuse
from softfuse import compat
from softfuse.plan.skipping import DEAD

LENGTH = 150


def one_head(q, k, v):
    return (q @ k.T / 4).softmax(-1) @ v


def one_query(q, k, v):
    return (k @ q / 4).softmax(0) @ v


def on_heads(function, **options):
    return lambda q, k, v: torch.vmap(function, **options)(q, k, v)


def mask_of_a_pair(q, k, v):
    i, ids = torch.arange(LENGTH), torch.arange(LENGTH) // 40
    keep = torch.vmap(torch.vmap(lambda i, a, j, b: (j <= i) & (a == b), (None, None, 0, 0)), (0, 0, None, None))
    return (q @ k.mT / 4).masked_fill(~keep(i, ids, i, ids), -torch.inf).softmax(-1) @ v


def mask_for_flex(q, k, v):
    ids = (k[0, :, 0] > 0).cumsum(0) // 20
    keep = create_mask(lambda b, h, i, j: (j <= i) & (ids[i] == ids[j]), 1, 1, LENGTH, LENGTH, device="cpu")
    return (q @ k.mT / 4).masked_fill(~keep[0], -torch.inf).softmax(-1) @ v


def edited(q, k, v):
    s = q @ k.T
    s /= 4
    s[:, :3] = -torch.inf
    out = s.softmax(-1) @ v
    out.T.reshape(-1)[:5] = 0  # of a copy
    out.reshape(-1)[5:9] = 0
    return out


def stopped(q, k, v):
    with torch.no_grad():
        gate = q.sigmoid()
    return one_head(q * gate, k.detach() + k, v)


def pairs_of_points(q, k, v):
    kernel = torch.vmap(torch.vmap(lambda x, y: (-(x - y).square().sum() / 16).exp(), (None, 0)), (0, None))
    return kernel(q, k) @ v


PROGRAMS = {
    "heads": on_heads(one_head),
    "queries": on_heads(torch.vmap(one_query, (0, None, None))),
    "heads last": lambda q, k, v: torch.vmap(one_head, (1, 0, None), 2)(q.transpose(0, 1), k, v[0]),
    "chunks": on_heads(one_head, chunk_size=2),
    "edited": on_heads(edited),
    "stopped": on_heads(stopped),
    "normed": on_heads(lambda q, k, v: F.gelu(one_head(F.layer_norm(q, (16,)), F.rms_norm(k, (16,)), v))),
    "pairs of points": on_heads(pairs_of_points),
    "mask of a pair": mask_of_a_pair,
    "mask for flex": mask_for_flex,
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.thinned(2)
def test_programs(name):
    assert_agrees(PROGRAMS[name], qkv(3, LENGTH, 16))


def test_a_mask_of_a_pair_skips_tiles():
    ((variant, tensors, symbols),) = calls_of(mask_of_a_pair, *qkv(3, LENGTH, 16))
    (kinds,) = sweep_tiles(variant, tensors, symbols).values()
    assert (kinds == DEAD).any()


def test_sizes_that_change():
    function = on_heads(one_head)
    fused = softfuse.fuse(function, strict=True)
    for heads, length in ((3, 70), (3, 90), (2, 110), (4, 130)):
        assert_agrees(function, qkv(heads, length, 16), fused)


@pytest.mark.thorough
def test_the_backend():
    function = on_heads(stopped)
    assert_agrees(function, qkv(3, LENGTH, 16), torch.compile(function, backend="softfuse", options={"strict": True}))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_keeps_its_randomness(randomness):
    function = on_heads(lambda q, k, v: F.dropout((q @ k.T).softmax(-1), 0.5) @ v, randomness=randomness)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", softfuse.FallbackWarning)  # PyTorch's rule may store the bits
        first, second = softfuse.fuse(function)(*(x.expand(2, -1, -1) for x in qkv(1, LENGTH, 16)))
    assert torch.equal(first, second) == (randomness == "same")


def test_a_call_that_must_run_as_written():
    function = on_heads(lambda q, k, v: one_head(q * torch.linalg.svdvals(k)[0] / 16, k, v))
    with pytest.warns(softfuse.FallbackWarning, match="svdvals` under `vmap`"):
        assert_agrees(function, qkv(3, LENGTH, 16), softfuse.fuse(function))
    assert not compat.is_transformed()
