"""The calls that exercise the Gluon pipelines: in the simulator, under the compiler, and on a card."""

import torch
from programs import PROGRAMS, Shape, hide_future, scores


def program(name, dim=64, dtype=torch.bfloat16, length=300, heads=2):
    return lambda: (PROGRAMS[name].fn, PROGRAMS[name].inputs(Shape(1, heads, length, dim, dtype)))


def strided():
    """Packed projections, with the heads inside the positions."""
    return PROGRAMS["causal"].fn, [x.transpose(1, 2) for x in torch.randn(2, 200, 3, 2, 64).bfloat16().unbind(2)]


def turned_keys():
    q, k, v = Shape(1, 2, 140, 64, torch.bfloat16).qkv()
    return lambda q, k, v: (q[..., 1:33] @ k).softmax(-1) @ v, (q, k[..., :32].mT.contiguous(), v)


def cross(rows, columns):
    return lambda: (PROGRAMS["plain"].fn, [torch.randn(1, 2, n, 64).bfloat16() for n in (rows, columns, columns)])


def gated():
    """Sums along both axes of the scores, beside products in two pieces."""

    def function(q, k, v, gain):
        p = (scores(q, k) * gain[:, None]).softmax(-1)
        return (p @ v) * q.amax(-1, keepdim=True), p.sum(-2)

    return function, (*Shape(1, 2, 200, 88, torch.float16).qkv(), torch.rand(200).half())


def empty_rows():
    """Under a finite mask they are a mean over all keys, which only the second pass finds."""

    def function(q, k, v, keep):
        lowest = torch.finfo(torch.float32).min
        return hide_future(scores(q, k).float(), lowest).masked_fill(~keep, lowest).softmax(-1).to(v.dtype) @ v

    return function, (*Shape(1, 2, 400, 64, torch.bfloat16).qkv(), torch.arange(400) >= 150)


CASES = {
    **{name: program(name) for name, x in PROGRAMS.items() if x.group == "score" and name != "grouped_query"},
    **{name: program(name) for name in ("sinks", "sigmoid", "differential", "with_statistics", "key_importance")},
    **{f"causal_{dim}": program("causal", dim) for dim in (24, 72, 96, 128, 160, 192, 256)},
    "alibi_96": program("alibi", 96),
    "gated": gated,
    "plain_128": program("plain", 128),
    "grouped_query": program("grouped_query", 128, heads=8),
    "float16": program("sliding_window", 128, torch.float16),
    "strided": strided,
    "turned_keys": turned_keys,
    "few_columns": cross(130, 17),
    "few_rows": cross(20, 257),
    "split_columns": cross(100, 2100),
    "empty_rows": empty_rows,
}
