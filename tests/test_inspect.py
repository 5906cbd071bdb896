"""`inspect`: every lazy value and gradient is held against the one that eager stores."""

import math

import matplotlib
import pytest
import torch
import torch.nn.functional as F
from blocks import Block
from oracle import leaves, qkv
from torch import nn
from torch.testing import assert_close

import softfuse
from softfuse.observe import formulas, plot
from softfuse.observe.measure import peak_bytes

matplotlib.use("Agg")


def attention(q, k, v, slope, sink, kept=None):
    n = q.shape[-2]
    distance = torch.arange(n)[:, None] - torch.arange(n)
    bias = -slope.view(-1, 1, 1) * distance
    keys = k.repeat_interleave(2, 1)
    scores = q @ keys.mT / 4 + bias
    masked = scores.masked_fill(distance < 0, -math.inf)
    top = masked.amax(-1, keepdim=True)
    joined = torch.cat([masked - top, sink.view(-1, 1, 1).expand(len(q), -1, n, 1)], -1).softmax(-1)
    weights = joined[..., :-1]
    out = weights @ v
    if kept is not None:
        kept.update(locals())
    return out.tanh()


NAMES = ["q", "k", "distance", "bias", "keys", "scores", "masked", "top", "joined", "weights", "out"]


@pytest.fixture(scope="module")
def case():
    torch.manual_seed(0)
    q, k, v = qkv(2, 4, 70, 16)
    args, kept = leaves((q, k[:, :2], v, torch.rand(4) / 9, torch.randn(4))), {}
    out = attention(*args, kept)
    learning = [name for name in NAMES if kept[name].requires_grad]
    gradients = torch.autograd.grad(out.square().sum(), [kept[name] for name in learning])
    seen = softfuse.inspect(attention, *args)
    seen.output.square().sum().backward()
    return seen, {name: kept[name].detach() for name in NAMES}, dict(zip(learning, gradients, strict=True))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.thinned(2)
def test_values_and_gradients(case, name):
    seen, values, gradients = case
    assert (seen[name].shape, seen[name].dtype) == (values[name].shape, values[name].dtype)
    assert_close(seen[name][...], values[name])
    assert_close(seen[name][..., 1:9, -1], values[name][..., 1:9, -1])
    if name in gradients:
        assert_close(seen[name].grad[...], gradients[name], atol=2e-5, rtol=1e-4)
        assert_close(seen[name].grad[..., 5, -1], gradients[name][..., 5, -1], atol=2e-5, rtol=1e-4)
        assert_close(seen[name].grad.sum(-2), gradients[name].sum(-2), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "index",
    [
        (1, 2, -1),
        (0, 0, slice(None), 3),
        (slice(None), 1, slice(5, 60, 7), slice(-9, None)),
        (None, 0, ..., None, 4),
        (0, [3, 1, 3], slice(2, 4), [0, 1, 2]),
        (..., torch.tensor([[60], [7]]), torch.tensor([0, -1, 5])),
        (torch.tensor([[True, False, False, True], [False] * 4]), 9),
        (0, 0, slice(9, 9)),
        (0, 0, []),
    ],
    ids=str,
)
def test_indexing_is_pytorchs(case, index):
    assert_close(case[0]["weights"][index], case[1]["weights"][index])


@pytest.mark.parametrize("index", [(0, 0, 70), (0, 0, 0, 0, 0), (0, [4]), (torch.tensor([True]),)], ids=str)
def test_bad_indices(case, index):
    with pytest.raises(IndexError):
        case[0]["weights"][index]


OPS = {
    "amax": lambda w: w.amax(),
    "column sums": lambda w: w.sum(-2),
    "argmax": lambda w: w.argmax(-1),
    "count": lambda w: (w > 0.05).sum((0, 1, 3)),
    "entropy": lambda w: -torch.xlogy(w, w).sum(-1),
    "mean of heads": lambda w: w.mean(1)[1, 40:43],
    "transposed": lambda w: (2 * w.mT - w)[0, 0, 3],
    "product": lambda w: w @ torch.arange(70.0)[:, None].expand(70, 3),
    "top": lambda w: w.max(-1).values,
    "diagonal": lambda w: w.diagonal(0, -2, -1),
}


@pytest.mark.parametrize("op", OPS)
def test_ops(case, op):
    assert_close(OPS[op](case[0]["weights"]), OPS[op](case[1]["weights"]))


def test_values_and_gradients_combine(case):
    seen, values, gradients = case
    assert_close((seen["weights"] * seen["weights"].grad).sum(-1), (values["weights"] * gradients["weights"]).sum(-1))


def causal(q, k, v):
    future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
    weights = (q @ k.mT / 8).masked_fill(future, -math.inf).softmax(-1)
    return weights @ v


@pytest.mark.parametrize("small", [formulas.SMALL, 2000])
def test_a_part_of_huge_scores_rounds_them_as_their_maximum_did(small, monkeypatch):
    def function(q, k):
        s = q @ k.mT / 3
        across, down, best = s.softmax(-1), s.softmax(-2), (s - s.amax(-1, keepdim=True)).exp() == 1
        return (across + down + best).sum(-1)

    monkeypatch.setattr(formulas, "SMALL", small)
    torch.manual_seed(0)
    q, k, _ = (3e4 * x for x in qkv(1, 200, 24))
    seen, s = softfuse.inspect(function, q, k), q.double() @ k.double().mT
    column = int(s[0, 5].argmax())
    for name, dim in {"across": -1, "best": -1, "down": -2}.items():
        wanted = s == s.amax(dim, keepdim=True)
        for index in [(..., column), (..., slice(100)), (0, 5, column), (0, slice(4, 9), slice(100)), (0, 5)]:
            assert torch.equal(seen[name][index].float(), wanted[index].float()), (name, index)


def test_a_part_has_the_ties_of_the_whole():
    def function(q, k):
        s = q @ k.mT * 0.3
        gap = s - s.amax(-1, keepdim=True)
        equal, floored = gap == 0, gap.floor().clamp(min=-1) + 1
        return (equal + floored).sum(-1)

    torch.manual_seed(0)
    q, k, _ = qkv(2, 70, 16)
    seen, largest = softfuse.inspect(function, q, k), F.one_hot((q @ k.mT).argmax(-1), 70)
    for name in ("equal", "floored"):
        for columns in (3, slice(5), slice(40)):
            assert torch.equal(seen[name][..., columns].long(), largest[..., columns])


def test_one_row_of_60_000_takes_megabytes():
    (q, k, v), found = qkv(1, 2, 60_000, 64), []
    seen = softfuse.inspect(causal, q, k, v)
    assert peak_bytes(lambda: found.append(seen["weights"][0, 1, 50_000]), "cpu") < 32 * 2**20
    assert_close(found[0], F.pad((k[0, 1, :50_001] @ q[0, 1, 50_000] / 8).softmax(-1), (0, 9_999)))
    assert seen["future"][59_998].sum() == 1
    with pytest.raises(NotImplementedError, match="Index it first"):
        seen["weights"].unique()


@pytest.mark.optimised
def test_reductions_run_fused():
    (q, k, v), found = qkv(1, 1, 4000, 16), []
    seen = softfuse.inspect(causal, q, k, v)
    assert peak_bytes(lambda: found.extend([seen["weights"].sum(-2), seen["future"].sum()]), "cpu") < 4 * 2**20
    assert_close(found[0], causal(q, k, torch.eye(4000)).sum(-2))
    assert found[1] == 4000 * 3999 // 2


@pytest.mark.parametrize("pool", ["max", "min", "mean"])
@pytest.mark.parametrize("small", [2**22, 300])
def test_pooling(case, pool, small, monkeypatch):
    for module in (formulas, plot):
        monkeypatch.setattr(module, "SMALL", small)
    axes = case[0]["scores"].plot(1, 2, slice(3, None), pool=pool, size=9)
    reduce = getattr(torch, {"max": "amax", "min": "amin"}.get(pool, pool))
    expected = [[reduce(cell) for cell in band.split(8, 1)] for band in case[1]["scores"][1, 2, 3:].split(8)]
    assert_close(torch.tensor(axes.images[0].get_array().data), torch.tensor(expected))
    assert axes.get_title() == "scores[1, 2]" and axes.get_ylim() == (69.5, 2.5)


def test_layers_are_told_apart():
    model, x = nn.Sequential(Block(), Block()), torch.randn(2, 50, 32)
    seen = softfuse.inspect(softfuse.fuse(model), x)
    assert_close(seen["1.s"][...], softfuse.inspect(model[1], model[0](x))["s"][...])
    assert_close(seen["0.x"][...], softfuse.inspect(model[0], x)["x"][...])
    assert_close(seen.output, model(x))
    with pytest.raises(KeyError, match=r"several modules: 0\.s, 1\.s"):
        seen["s"]


class Broken(nn.Module):
    def forward(self, x):
        torch._dynamo.graph_break()
        weights = (x @ x.mT).softmax(-1)
        return weights @ x


def test_layers_are_told_apart_after_graph_breaks():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Broken(), Broken()

        def forward(self, x):
            return self.second(self.first(x))

    x = torch.randn(2, 50, 8) / 2
    seen, y = softfuse.inspect(Model(), x), Broken()(x)
    assert_close(seen["first.weights"][...], (x @ x.mT).softmax(-1))
    assert_close(seen["second.weights"][...], (y @ y.mT).softmax(-1))


def test_each_assignment_and_edit_is_kept():
    @softfuse.fuse
    def function(q, k, v):
        s = q @ k.mT
        s = s / 4
        s[..., 0] = 0
        s.tanh_()
        return s.softmax(-1) @ v

    q, k, v = qkv(2, 50, 8)
    seen, s = softfuse.inspect(function, q, k, v), q @ k.mT
    assert_close([seen["s#1"][...], seen["s#2"][...]], [s, s / 4])
    assert_close(seen["s"][...], (s / 4).index_fill(-1, torch.tensor(0), 0).tanh())


def test_dropout_is_the_one_that_the_output_saw():
    def function(q, k, v):
        dropped = F.dropout((q @ k.mT).softmax(-1), 0.5)
        return dropped @ v

    q, k, v = qkv(2, 50, 8)
    seen = softfuse.inspect(function, q, k, v)
    assert_close(seen["dropped"][...] @ v, seen.output)


def test_mistakes_are_named():
    q, k, v = qkv(2, 50, 8)
    seen = softfuse.inspect(causal, q, k, v)
    with pytest.raises(KeyError, match=r"Did you mean 'weights'\? The names are: q, k, v, future, weights"):
        seen["weigths"]
    with pytest.raises(RuntimeError, match="call `backward` first"):
        _ = seen["weights"].grad
    k.zero_()
    with pytest.raises(RuntimeError, match="`k` was changed in place"):
        seen["weights"][0, 0]


def test_an_edit_shows_through_every_view():
    def function(q, k, v):
        s = q @ k.mT
        turned = s.mT
        s[..., :10].mul_(2)
        return s.softmax(-1) @ v + 0 * turned.sum()

    q, k, v = qkv(2, 50, 8)
    seen, s = softfuse.inspect(function, q, k, v), q @ k.mT * torch.tensor([2] * 10 + [1] * 40)
    assert_close([seen["s"][...], seen["turned"][...], seen["s#1"][...]], [s, s.mT, q @ k.mT])


def test_a_gradient_is_summed_over_graph_breaks():
    def function(q, k, v):
        out = causal(q, k, v)
        torch._dynamo.graph_break()
        return causal(q, out, v)

    q, k, v = leaves(qkv(2, 50, 8))
    seen = softfuse.inspect(function, q, k, v)
    seen.output.square().sum().backward()
    assert_close([seen[name].grad[...] for name in "qkv"], [q.grad, k.grad, v.grad])


def test_a_fused_optimiser_step_is_noticed():
    model, x = Block(), torch.randn(2, 50, 32)
    seen = softfuse.inspect(model, x)
    model(x).sum().backward()
    torch.optim.AdamW(model.parameters(), fused=True).step()
    with pytest.raises(RuntimeError, match="changed in place"):
        seen["s"][0]
