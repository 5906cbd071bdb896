"""Shifts, banded products, scans and mixing, each with its inputs."""

import math

import torch
import torch.nn.functional as F


def causal(s):
    rows, columns = s.shape[-2:]
    return s.masked_fill(torch.ones(rows, columns, dtype=torch.bool).triu(1 + columns - rows), -math.inf)


def xl_shift(x):
    padded = torch.cat([x.new_zeros(*x.shape[:-1], 1), x], -1)
    return padded.view(*x.shape[:-2], x.shape[-1] + 1, x.shape[-2])[:, :, 1:].view_as(x)


def transformer_xl(q, k, v, r):
    return causal((q @ k.mT + xl_shift(q @ r.mT)) / 4).softmax(-1) @ v


def wrapped_around(q, k, v, r):
    return ((q @ k.mT + xl_shift(q @ r.mT)) / 4).softmax(-1) @ v


def conformer(q, k, v, r):
    return ((q @ k.mT + xl_shift(q @ r.mT)[..., : k.shape[-2]]) / 4).softmax(-1) @ v


def xlnet(q, k, v, r):
    x = q @ r.mT
    b, h, n, m = x.shape
    x = x.reshape(b, h, m, n)[:, :, 1:].reshape(b, h, n, m - 1).index_select(3, torch.arange(n))
    return ((q @ k.mT + x) / 4).softmax(-1) @ v


def shifted_flat(q, k, v, r):
    n = q.shape[-2]
    x = F.pad(F.pad(q @ r.mT, (0, 1)).flatten(-2), (0, n - 1))
    return ((q @ k.mT + x.unflatten(-1, (n + 1, 2 * n - 1))[..., :n, n - 1 :]) / 4).softmax(-1) @ v


def shaw(q, k, v, table):
    i = torch.arange(q.shape[-2])
    rows = table[(i - i[:, None]).clamp(-8, 8) + 8]
    s = q @ k.mT + torch.einsum("bhid,ijd->bhij", q, rows) + torch.einsum("bhjd,ijd->bhij", k, rows)
    p = causal(s / 4).softmax(-1)
    return p @ v + torch.einsum("bhij,ijd->bhid", p, rows)


def sequence_first(q, k, v, r):
    x = torch.einsum("bhid,hjd->ijbh", q, r) * torch.arange(1, r.shape[1] + 1).log()[:, None, None]
    x = torch.cat([torch.zeros_like(x[:, :1]), x], 1).view(x.shape[1] + 1, x.shape[0], *x.shape[2:])[1:].view_as(x)
    return causal((q @ k.mT + x.permute(2, 3, 0, 1)) / 8).softmax(-1) @ v


def gathered_by_distance(q, k, v, r):
    i = torch.arange(q.shape[-2])
    s, distance = q @ k.mT, i - i[:, None] + len(i) - 1
    s = s + (q @ r.mT).gather(-1, distance.expand_as(s)) + (k[:, :, None] * (r[0][distance] / 2)).sum(-1)
    return (s / 8).softmax(-1) @ v


def gathered_with_a_memory(q, k, v, r):
    s, distance = q @ k.mT, torch.arange(k.shape[-2]) - torch.arange(q.shape[-2])[:, None] + q.shape[-2] - 1
    return ((s + (q @ r.mT).gather(-1, distance.expand_as(s))) / 8).softmax(-1) @ v


def overflow_behind_a_zero(q, k, v):
    return ((q @ k.mT).abs() * 3 + 1).triu(1).cumprod(-1) @ v + v


def exclusive_in_logs(q, k, v):
    s = (q @ k.mT / 4).logcumsumexp(-1)
    return (F.pad(s[..., :-1], (1, 0), value=-math.inf) - s[..., -1:]).exp() @ v


def empty_rows_zeroed(q, k, v):
    i = torch.arange(q.shape[-2])
    visible = (i[:, None] - i > 3) & (v[..., None, :, 0] > -1)
    out = (q @ k.mT).masked_fill(~visible, -1e9).softmax(-1) @ v
    return out * visible.any(-1)[..., None]


def stick_breaking(q, k, v):
    share = torch.sigmoid(q @ k.mT / 4 - 2).tril()
    return share * F.pad((1 - share).flip(-1).cumprod(-1).flip(-1), (-1, 1), value=1) @ v


def product_with_zeros_and_signs(q, k, v, gate):
    s = q @ k.mT
    return (s.cos() * 0.05 + s.sign()).mul(gate).cumprod(-2) @ v


def running_softmax(q, k, v):
    s = causal(q @ k.mT * 10)
    return (s - s.logcumsumexp(-1)).exp() @ v


def from_the_last_query(q, k, v):
    s = q @ k.mT
    return (s - s.flip(-2).logcumsumexp(-2).flip(-2)).softmax(-1) @ v


def summed_over_heads(q, k, v):
    return causal((q @ k.mT / 4).cumsum(1)).softmax(-1) @ v


def mixed_by_convolution(q, k, v, weight, bias):
    return causal(F.conv2d(q @ k.mT / 4, weight, bias, padding=(0, 1))).softmax(-1) @ v


def layer_normed(q, k, v, weight):
    return F.layer_norm(q @ k.mT, weight.shape, weight).softmax(-1) @ v


def inputs(*others, rows=100, columns=100):
    def make():
        tensors = (torch.randn(2, 2, n, 16) for n in (rows, columns, columns))
        return (*tensors, *(x() if callable(x) else torch.randn(x) for x in others))

    return make


CASES = {
    transformer_xl: inputs((2, 200, 16), rows=130, columns=200),
    wrapped_around: inputs((2, 100, 16)),
    conformer: inputs((2, 199, 16)),
    xlnet: inputs((2, 200, 16)),
    shifted_flat: inputs((2, 199, 16)),
    shaw: inputs((17, 16)),
    sequence_first: inputs((2, 100, 16)),
    gathered_by_distance: inputs((2, 199, 16)),
    gathered_with_a_memory: inputs((2, 259, 16), rows=60, columns=200),
    overflow_behind_a_zero: inputs(),
    exclusive_in_logs: inputs(),
    empty_rows_zeroed: inputs(),
    stick_breaking: inputs(),
    product_with_zeros_and_signs: inputs(lambda: (torch.rand(100, 100) > 0.02).float()),
    running_softmax: inputs(),
    from_the_last_query: inputs(),
    summed_over_heads: inputs(),
    mixed_by_convolution: inputs((2, 2, 1, 3), (2,)),
    layer_normed: inputs((100,)),
}
