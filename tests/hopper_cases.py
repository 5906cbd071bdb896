"""The calls that exercise the Gluon pipelines: in the simulator, under the compiler, and on a card."""

import functools

import torch
import torch.nn.functional as F
from programs import PROGRAMS, Shape, hide_future, positions, scores, widen
from table_cases import looked_up


def program(name, dim=64, dtype=torch.bfloat16, length=300, heads=2):
    return lambda: (PROGRAMS[name].fn, PROGRAMS[name].inputs(Shape(1, heads, length, dim, dtype)))


def strided():
    """Packed projections, with the heads inside the positions."""
    return PROGRAMS["causal"].fn, [x.transpose(1, 2) for x in torch.randn(2, 200, 3, 2, 64).bfloat16().unbind(2)]


def expanded(dim=64):
    """Queries that the batch shares, keys that the heads share, and values that both do. Only their strides say so."""

    def function(*tensors):
        q, k, v = (x.as_strided((2, 3, *x.shape[2:]), x.expand(2, 3, -1, -1).stride()) for x in tensors)
        return PROGRAMS["causal"].fn(q, k, v)

    return function, [torch.randn(*batch, 140, dim).bfloat16() for batch in ((1, 3), (2, 1), (1, 1))]


def turned_keys():
    q, k, v = Shape(1, 2, 140, 64, torch.bfloat16).qkv()
    return lambda q, k, v: (q[..., 1:33] @ k).softmax(-1) @ v, (q, k[..., :32].mT.contiguous(), v)


def cross(rows, columns):
    return lambda: (PROGRAMS["plain"].fn, [torch.randn(1, 2, n, 64).bfloat16() for n in (rows, columns, columns)])


def one_key_head(dim=32):
    sizes = ((1, heads, 200, dim) for heads in (12, 1, 1))
    return PROGRAMS["grouped_query"].fn, [torch.randn(size).bfloat16() for size in sizes]


def gated():
    """Sums along both axes of the scores, beside products in two pieces."""

    def function(q, k, v, gain):
        p = (scores(q, k) * gain[:, None]).softmax(-1)
        return (p @ v) * q.amax(-1, keepdim=True), p.sum(-2)

    return function, (*Shape(1, 2, 200, 88, torch.float16).qkv(), torch.rand(200).half())


def late_peaks(peak=20.0, dtype=torch.bfloat16):
    """One row of each head has a far higher score in the second tile: a thread's first line, then its second."""
    q, k, v = (torch.randn(1, 2, length, 64) for length in (128, 384, 384))
    q[..., 0], k[..., 0] = 0, 0
    q[0, 0, 18, 0], q[0, 1, 75, 0], k[..., 200, 0] = 8, 8, peak
    return PROGRAMS["plain"].fn, [x.to(dtype) for x in (q, k, v)]


def mean_score():
    """In either order of the tiles, some rows first meet only masked scores, whose sum is infinite."""

    def function(q, k, v):
        i, j = positions(s := widen(scores(q, k)))
        s = s.masked_fill((j - i - 44).abs() > 50, torch.finfo(torch.float32).min)
        return ((p := s.softmax(-1)) * s).to(v.dtype) @ v, s.logsumexp(-1) - (p * s).sum(-1)

    return function, [torch.randn(1, length, 64).bfloat16() for length in (256, 300, 300)]


def empty_rows():
    """Under a finite mask they are a mean over all keys, which only the second pass finds."""

    def function(q, k, v, keep):
        lowest = torch.finfo(torch.float32).min
        return hide_future(scores(q, k).float(), lowest).masked_fill(~keep, lowest).softmax(-1).to(v.dtype) @ v

    return function, (*Shape(1, 2, 400, 64, torch.bfloat16).qkv(), torch.arange(400) >= 150)


def given_mask(length=400, dim=64):
    """Its tiles are dead, full and partial."""

    def function(q, k, v, visible):
        return scores(q, k).masked_fill(~visible, -torch.inf).softmax(-1) @ v

    visible = torch.ones(2, 1, length, length, dtype=torch.bool).tril()
    visible[1, :, 200:, 150] = False
    return function, (*Shape(2, 2, length, dim, torch.bfloat16).qkv(), visible)


def added_mask(length=400, dim=64):
    """As a language model's library makes it, with rows of left padding that see nothing."""

    def function(q, k, v, mask):
        return (q @ k.mT * dim**-0.5 + mask.detach()).softmax(-1, dtype=torch.float32).to(v.dtype) @ v

    hidden = torch.ones(2, 1, length, length, dtype=torch.bool).triu(1)
    hidden[1, ..., :9] = True
    mask = torch.zeros(hidden.shape).masked_fill(hidden, torch.finfo(torch.bfloat16).min).bfloat16()
    return function, (*Shape(2, 2, length, dim, torch.bfloat16).qkv(), mask)


def given_biases():
    """Of three widths, of which one is turned and one is cut from a larger tensor, for grouped heads."""

    def function(q, k, v, turned, wide, levels):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        s = scores(q, k).float() * turned.mT + wide[..., 3:, 4:].detach() + levels
        return s.softmax(-1).to(v.dtype) @ v

    q, k, v = (torch.randn(1, heads, length, 32).half() for heads, length in ((4, 136), (2, 208), (2, 208)))
    levels = torch.randint(-3, 3, (136, 208), dtype=torch.int8)
    return function, (q, k, v, torch.rand(4, 208, 136).half(), torch.randn(139, 212), levels)


def fixed_offsets(rows=140, columns=270, dim=64):
    """Two tables that are not learned. One is the user's own, and has no element to spare."""

    def function(q, k, v, table, each):
        i, j = positions(s := scores(q, k))
        s = s + table.detach()[:, (j - i).clamp(-32, 32) + 32] * each.detach()[j - i + rows - 1]
        return s.softmax(-1) @ v

    sizes = *((1, 2, n, dim) for n in (rows, columns, columns)), (2, 65), (rows + columns - 1,)
    return function, [torch.randn(size).bfloat16() for size in sizes]


def learned_offsets(rows=150, columns=270, step=1):
    """The table has no element to spare. All numbers are small integers, so their sums are exact in any order."""

    def function(q, k, v, table):
        i, j = positions(s := (q @ k.mT).float())
        return (s * table[step * (j - i) + (step * (rows - 1) if step > 0 else -step * (columns - 1))]).to(v.dtype) @ v

    matrices = (torch.randint(-1, 2, (1, 2, n, 32)).bfloat16() for n in (rows, columns, columns))
    return function, (*matrices, torch.randint(-1, 2, (abs(step) * (rows + columns - 2) + 1,)).float())


def chosen_blocks():
    """One table has an entry for each pair of blocks, and one for each query and block of keys."""

    def function(q, k, v, pairs, own):
        i, j = positions(s := scores(q, k))
        return s.masked_fill(~(pairs[:, i // 64, j // 64] | own[:, j // 128] | (i == j)), -torch.inf).softmax(-1) @ v

    pairs, own = torch.rand(2, 5, 5) > 0.8, torch.zeros(300, 3, dtype=torch.bool)
    pairs[0, 2:4, :2], own[290, 1] = True, True
    return function, (*Shape(1, 2, 300, 32, torch.bfloat16).qkv(), pairs, own)


def routines(dim=64):
    """A quotient and a function that no instruction gives, with values that several ops read."""

    def function(q, k, v):
        s = scores(q, k)
        return (F.softplus(s) / (1 + s.abs())) @ v

    return function, Shape(2, 2, 256 if dim > 64 else 150, dim, torch.bfloat16).qkv()


def decaying(dim=128):
    """Mamba-2's form, with a learned gain for each position. Its gradient sums the scores along both axes."""

    def function(q, k, v, rate, gain):
        decay = -F.softplus(rate).cumsum(-1)
        s = scores(q, k) * (gain * torch.log(positions(q)[0] + 2.0))
        return (s * hide_future(decay[..., :, None] - decay[..., None, :]).exp()).to(v.dtype) @ v

    return function, (*Shape(1, 2, 150, dim, torch.bfloat16).qkv(), torch.randn(1, 2, 150) - 3, torch.rand(2, 1, 1))


def learned_temperature(dim=128):
    def function(q, k, v, temperature):
        return hide_future(scores(q, k).float() * temperature.exp()).softmax(-1).to(v.dtype) @ v

    return function, (*Shape(1, 2, 150, dim, torch.bfloat16).qkv(), torch.rand(2, 1, 1))


def gaussian():
    """The squared distance is written out, less the queries' own norms."""

    def function(q, k, v):
        return ((q @ k.mT - k.float().square().sum(-1)[..., None, :] / 2) / 8).softmax(-1).to(v.dtype) @ v

    return function, Shape(1, 2, 150, 64, torch.bfloat16).qkv()


def two_products(q, k, v, q_part, k_part):
    return hide_future((q @ k.mT + q_part @ k_part.mT) / 12).softmax(-1) @ v


def latent_and_rotary(dim=128):
    """All heads share the keys' second part."""
    shape = Shape(2, 2, 150, dim, torch.bfloat16)
    return two_products, (*shape.qkv(), shape.randn(2, 2, 150, 64), shape.randn(2, 1, 150, 64))


def untied_positions():
    """The batch shares the second product."""
    shape = Shape(2, 2, 150, 64, torch.bfloat16)
    return two_products, (*shape.qkv(), shape.randn(2, 150, 32), shape.randn(2, 150, 32))


def two_values(dim=128):
    def function(q, k, v, w):
        p = hide_future(scores(q, k)).softmax(-1)
        return p @ v, p @ w

    shape = Shape(1, 2, 150, dim, torch.bfloat16)
    return function, (*shape.qkv(), shape.randn(1, 2, 150, dim))


def sinks_by_hand(dim=64):
    """The true maximum stays beside the pivot."""

    def function(q, k, v, sinks):
        s = hide_future(scores(q, k).float())
        top = s.max(-1, keepdim=True).values.maximum(sinks)
        e = (s - top).exp()
        return (e / (e.sum(-1, keepdim=True) + (sinks - top).exp())).to(v.dtype) @ v

    return function, (*Shape(1, 2, 300, dim, torch.bfloat16).qkv(), torch.randn(2, 1, 1) + 2)


def viewed_as_grid(height=5, width=40):
    """A bias for each line and each column of an image."""

    def function(q, k, v, by_line, by_column):
        s = scores(q, k).unflatten(-1, (height, width)) + by_line[..., None] + by_column[..., None, :]
        return s.flatten(-2).softmax(-1) @ v

    shape = Shape(1, 2, height * width, 64, torch.bfloat16)
    return function, (*shape.qkv(), *(shape.randn(1, 2, height * width, size) for size in (height, width)))


def upcast_scores(dim=128):
    """As in GPT-J. The scores' gradient is float32, and is multiplied in two parts."""

    def function(q, k, v):
        return hide_future(scores(widen(q), widen(k))).softmax(-1).to(v.dtype) @ v

    return function, Shape(1, 2, 200, dim, torch.bfloat16).qkv()


def all_upcast(dim=96):
    def function(q, k, v):
        return (hide_future(scores(widen(q), widen(k))).softmax(-1) @ widen(v)).to(v.dtype)

    return function, Shape(1, 2, 200, dim, torch.bfloat16).qkv()


def packed_odd_heads():
    """No head but the first starts at an aligned address."""

    def function(packed):
        return PROGRAMS["causal"].fn(*packed.unflatten(-1, (3, 3, 36)).permute(2, 0, 3, 1, 4)).transpose(1, 2)

    return function, [torch.randn(2, 150, 3 * 3 * 36).bfloat16()]


def with_points(dim=64):
    """A product of three coordinates is a bias, and the weights also average the points."""

    def function(q, k, v, points):
        p = (scores(q, k) + points @ points.mT).softmax(-1)
        return p @ v, p @ points

    shape = Shape(1, 2, 150, dim, torch.bfloat16)
    return function, (*shape.qkv(), shape.randn(1, 1, 150, 3) / 2)


CASES = {
    **{name: program(name) for name, x in PROGRAMS.items() if x.group == "score" and name != "grouped_query"},
    **{name: program(name) for name in ("sinks", "sigmoid", "differential", "with_statistics", "key_importance")},
    "gaussian": gaussian,
    **{f"causal_{dim}": program("causal", dim) for dim in (20, 24, 72, 75, 96, 100, 128, 160, 192, 256)},
    "alibi_96": program("alibi", 96),
    "gated": gated,
    "latent_and_rotary": latent_and_rotary,
    "untied_positions": untied_positions,
    "two_values": two_values,
    "sinks_by_hand": sinks_by_hand,
    "upcast_scores": upcast_scores,
    "all_upcast": all_upcast,
    "plain_128": program("plain", 128),
    "grouped_query": program("grouped_query", 128, heads=8),
    "float16": program("sliding_window", 128, torch.float16),
    "packed_odd_heads": packed_odd_heads,
    "with_points": with_points,
    "strided": strided,
    "expanded": expanded,
    "turned_keys": turned_keys,
    "few_columns": cross(130, 17),
    "few_rows": cross(20, 257),
    "split_columns": cross(100, 2100),
    "split_queries": lambda: learned_offsets(2100, 77),
    "split_heads": one_key_head,
    "empty_rows": empty_rows,
    "mean_score": mean_score,
    "late_peaks": late_peaks,
    "huge_peaks": lambda: late_peaks(1e9),
    "aligned_bias": program("evoformer", length=264),
    "given_mask": given_mask,
    "added_mask": added_mask,
    "unaligned_mask": lambda: added_mask(301, 128),
    "given_biases": given_biases,
    "fixed_offsets": fixed_offsets,
    "learned_offsets": learned_offsets,
    **{f"table_{name}": functools.partial(looked_up, name) for name in ("grid", "kinds", "for_each_query")},
    "routines": routines,
    "viewed_as_grid": viewed_as_grid,
    "chosen_blocks": chosen_blocks,
    "decaying": decaying,
    "learned_temperature": learned_temperature,
}
# Between them, these give a slice every kind of operand and result.
SLICED = ("decaying", "gated", "given_biases", "learned_offsets", "routines", "documents", "all_upcast", "table_grid")
