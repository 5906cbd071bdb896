"""A strategy for random regions, as Python source with the recipe for its arguments."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

ARGUMENTS = "q, k, v, row, column, head, table, ids, dense"
HEAD = """def region({}):
    i, j = torch.arange(q.shape[-2])[:, None], torch.arange(k.shape[-2])
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
"""

PRODUCTS = [
    "q @ k.mT * scale",
    "(q * scale) @ k.transpose(-1, -2)",
    "torch.einsum('bhid,bhjd->bhij', q, k) * scale",
    "(k @ q.mT).mT * scale",
    "(q.to(wide := torch.promote_types(q.dtype, torch.float32)) * scale @ k.to(wide).mT).to(q.dtype)",
    "torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).unflatten(0, q.shape[:2]) * scale",
    "(q @ k.mT + q.sin() @ k[:, :1].cos().mT) * scale",
    "(q[0].sin() @ k[0].flip(-1).mT + q @ k.mT) * scale",
]
# Without a mask, these fall apart into factors. Below 32 rows or columns, they are not fused.
BROADCASTS = ["row * column", "(head * (row[0, 0] - column[0]).sin()).expand(*q.shape[:-1], -1)"]
MASKS = [
    "j <= i", "j < i", "j >= i - {n}", "(i - j).abs() <= {n}", "(i + j) % {n} != 1", "i // {n} == j // {n}", "j < {n}",
    "i >= {n}", "ids[..., None, :] <= {n} % 4", "column > -1", "dense > -1", "row < 1", "(i - j) % {n} == 0",
    "(j + i - 40).abs() > {n}", "j - i < (ids[..., None, :] - 1) * 2**40 + {n}",
    "torch.ones(s.shape[-2:], dtype=torch.bool).tril({n} - 20)",
]  # fmt: skip
# These keep finite scores finite.
EDITS = [
    "s * {x}", "s + {x}", "-s", "s.tanh() * 3", "s.sigmoid()", "F.softplus(s)", "F.gelu(s)", "F.silu(s)", "s.sin()",
    "F.logsigmoid(s)", "s.relu()", "s.abs()", "s.clamp(-1, 2)", "(s * s + 1).log()", "(s * s + 1).rsqrt()", "s.erf()",
    "s / (1 + s.abs())", "(s.abs() + 1) ** 0.7", "s.asinh()", "F.elu(s) + 1",
    "s + row", "s * row", "s - column", "s * column", "s * head", "s + dense", "s / (1 + column.abs())",
    "s + ((j - i) / 64).to(s.dtype) * head", "s + table[(j - i).clamp(-4, 4) + 4]", "s * table[(i * j) % 9]",
    "torch.where({mask}, s, {x})", "s * ({mask})", "torch.maximum(s, column)", "s + t", "s * t.tanh()",
    "s - t.detach()",
    "s - s.mean({axis}, keepdim=True)", "s - s.amax({axis}, keepdim=True)", "s.log_softmax({axis})",
    "s / (s.abs().sum({axis}, keepdim=True) + 1)", "s.softmax({axis}) * 8", "F.normalize(s, dim={axis}, eps=1)",
    "s.cumsum({axis}) / 8", "s.flip(-1).cumsum(-1).flip(-1) / 8", "s.logcumsumexp({axis})", "s.sigmoid().cumprod(-1)",
    "s.flip({axis})", "s.roll({n}, {axis})", "F.pad(s, (1, 0))[..., :-1]", "s + s.mean(1, keepdim=True)",
    "s.flatten(0, 1).clone().view(s.shape)", "s.tril({n} - 20)", "s + s[..., :1]", "s.double().to(s.dtype)",
    "s.slice_scatter(s[..., 1::2].sin() * head, -1, 1, None, 2)", "s.slice_scatter(s[..., 3:, :].detach(), -2, 3)",
    "s if s.shape[-1] % 2 else (s.unflatten(-1, (2, s.shape[-1] // 2)) * head[..., None]).flatten(-2)",
    "s if s.shape[-2] % 2 else s.unflatten(-2, (s.shape[-2] // 2, 2)).flip(-2).flatten(-3, -2)",
]  # fmt: skip
HIDINGS = [
    "s",
    "s.masked_fill(~({mask}), -math.inf)",
    "s.masked_fill(~({mask}), torch.finfo(q.dtype).min)",
    "s + torch.where({mask}, 0.0, -math.inf).to(s.dtype)",
    "torch.where({mask}, s, -1e4)",
    "s - 1e3 * (~({mask})).to(s.dtype)",
]
WEIGHTS = [
    "s.softmax(-1)", "s.softmax(-2)", "s.sigmoid()", "s.relu().square()", "(s - s.logsumexp(-1, keepdim=True)).exp()",
    "(e := (s - s.amax(-1, keepdim=True)).exp()) / e.sum(-1, keepdim=True)", "s.softmax(-1).square()",
    "torch.cat([s, head.expand(*s.shape[:-1], 1)], -1).softmax(-1)[..., :-1]", "s.softmax(-1) * column",
    "s.softmax(-1).masked_fill(~({mask}), 0)", "s.softmax({axis}).nan_to_num()",
    "s.softmax(-1) - head * t.softmax({axis})", "(s.softmax(-1) + t.sigmoid() / 9) * ({mask})", "s.softmax(-1) + row",
    "(e := (s - s.amax(-1, keepdim=True)).exp()) / (e.sum(-1, keepdim=True) + 1e-8)",
    "(e := (s - (m := s.max(-1, keepdim=True)[0].maximum(head))).exp()) / (e.sum(-1, True) + (head - m).exp())",
    "(e := (s - s.amax(-1, keepdim=True).nan_to_num(neginf=0)).exp()) / e.sum(-1, keepdim=True).clamp(min=0.5)",
    "((s - s.amax(-1, keepdim=True)) * 2).softmax({axis})", "F.softplus(s)",
    "u.tril({n} - 20)", "torch.where({mask}, u, 0)", "u * ({mask})",
]  # fmt: skip
RESULTS = [
    "p @ v", "(p @ v).transpose(1, 2).flatten(2)", "p.mT @ q", "p.sum({axis})", "(p * t).mean({axis})", "(p * t).sum()",
    "t.amax({axis})", "t.min({axis}).values", "t.argmax({axis})", "t.logsumexp({axis})", "(p * t).sum((1, 3))", "p",
    "t.var({axis}, correction=0)", "(p * t).norm(dim=-1)", "F.silu(p @ v).double()",
    "t.gather(-1, ids[..., :1, None].expand(*t.shape[:-1], 1) * 0)",
    "p @ v[0, 0]", "p @ v[..., :1]", "s.argmax({axis})", "s.max({axis}).values", "p.detach().amax({axis})",
    "(p.to(wide := torch.promote_types(v.dtype, torch.float32)) @ v.to(wide)).to(v.dtype)",
    # Each sweep must find the same last bits of `u`.
    "u.amax({axis})", "u.amax(-1).sum(-1) + u.amin(-2).sum(-1)", "(u - u.amax({axis}, keepdim=True)).clamp(min=0) @ v",
    "((u >= u.sort(-1).values[..., -1:]) * t).sum({axis})",
]  # fmt: skip
LENGTHS = [33, *range(5, 48), 63, 64, 65, 66, 70, 100, 128, 129, 2, 3, 1, 0]
LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "strided": lambda x: torch.stack([x, x], -1)[..., 1],
    "offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "broadcast": lambda x: x[:1].expand(x.shape),
}


class Case(NamedTuple):
    source: str
    sizes: tuple[int, ...]
    dtype: torch.dtype
    layouts: tuple[str, ...]
    gain: float
    seed: int
    frozen: tuple[int, ...] = ()  # the arguments that need no gradient

    def __repr__(self):
        return f"\n{self.source}# {tuple(self[1:])}"

    def function(self):
        scope = {"torch": torch, "F": F, "math": math, "scale": max(1, self.sizes[5]) ** -0.5}
        exec(self.source, scope)
        return scope["region"]

    def arguments(self):
        batch, heads, groups, rows, columns, depth, width = self.sizes
        generator = torch.Generator().manual_seed(self.seed)
        shapes = [(batch, heads * groups, rows, depth), (batch, heads, columns, depth), (batch, heads, columns, width)]
        shapes += [(batch, 1, rows, 1), (heads * groups, 1, columns), (heads * groups, 1, 1), (9,), (rows, columns)]
        floats = [torch.randn(shape, generator=generator) for shape in shapes]
        floats[0] *= self.gain
        floats = [LAYOUTS[layout](x.to(self.dtype)) for x, layout in zip(floats, self.layouts * 2, strict=True)]
        return (*floats[:-1], torch.randint(4, (batch, 1, columns), generator=generator).sort().values, floats[-1])


def case_by(pick):
    """`pick` chooses one of a list. Simpler choices come first, so that a failure shrinks."""

    def several(choices, counts):
        return [filled(pick(choices)) for _ in range(pick(counts))]

    def filled(text):
        if "{mask}" in text:
            text = text.replace("{mask}", pick([" & ", " | "]).join(f"({mask})" for mask in several(MASKS, [1, 2])))
        holes = {"n": range(1, 71), "x": [0.5, -2.0, 0.0, 3.3], "axis": [-1, -2]}
        return text.format(**{name: pick(hole) for name, hole in holes.items() if f"{{{name}}}" in text})

    scores = pick(PRODUCTS + BROADCASTS)
    lengths = [n for n in LENGTHS if n >= 32 or scores in PRODUCTS]
    lines = [f"s = t = {scores}", *(f"s = {edit}" for edit in several(EDITS, range(4)))]
    lines += [
        "u = s",
        f"s = {filled(pick(HIDINGS))}",
        f"p = {filled(pick(WEIGHTS))}",
        f"return {', '.join(several(RESULTS, [1, 2]))}",
    ]
    few, features = [1, 2], [4, 2, 3, 8, 16, 17, 1]
    return Case(
        HEAD.format(ARGUMENTS) + "".join(f"    {line}\n" for line in lines),
        tuple(map(pick, (few, few, few, lengths, lengths, features, features))),
        pick([torch.float32] * 4 + [torch.float64, torch.bfloat16, torch.float16]),
        tuple(pick(list(LAYOUTS)) for _ in range(4)),
        pick([1.0, 1.0, 1.0, 30.0, 1e-3, 0.0]),
        pick(range(1000)),
    )


@st.composite
def cases(draw, family):
    return family(lambda choices: draw(st.sampled_from(choices)))
