"""Losses over a vocabulary, distances between points, and decoding."""

import math

import pytest
import torch
import torch.nn.functional as F
from backends import Chunks, running_on, tile_interpreter
from oracle import assert_agrees, assert_agrees_in_less_than, assert_fuses, leaves, regions_of, step
from programs import PROGRAMS, Shape, widen

import softfuse
from softfuse.frontend.call import RegionCall
from softfuse.observe.measure import peak_bytes
from softfuse.plan.batches import RowBatches
from softfuse.plan.schedule import schedule
from softfuse.plan.sweep import Sweep
from softfuse.plan.target import CPU, GPU
from softfuse.runtime.cpu import CppBackend
from softfuse.runtime.executable import Executable

WORDS = 1100
SHARES = torch.linspace(0.5, 2, WORDS)


def vocabulary(width, *tokens, dtype=torch.float32):
    target = torch.randint(WORDS, tokens)
    target[..., ::7] = 3
    return torch.randn(*tokens, width, dtype=dtype), torch.randn(WORDS, width, dtype=dtype) / width**0.5, target


def z_loss(logits, target):
    return F.cross_entropy(logits, target) + 1e-2 * logits.logsumexp(-1).square().mean()


LOSSES = {
    "mean": lambda x, t: F.cross_entropy(x, t, ignore_index=3),
    "every argument": lambda x, t: F.cross_entropy(x, t, SHARES.to(x), ignore_index=3, label_smoothing=0.1),
    "none": lambda x, t: F.cross_entropy(x, t, SHARES.to(x), reduction="none", label_smoothing=0.1),
    "nll sum": lambda x, t: F.nll_loss(x.log_softmax(-1), t, ignore_index=3, reduction="sum"),
    "soft cap": lambda x, t: F.cross_entropy(3 * torch.tanh(x / 3), t),
    "z-loss": z_loss,
    "log-probabilities": lambda x, t: x.log_softmax(-1).gather(-1, t[:, None]),
    "perplexity": lambda x, t: F.cross_entropy(x, t).exp(),
    "accuracy too": lambda x, t: (F.cross_entropy(x, t), x.argmax(-1)),
}


def of_hidden(loss):
    return lambda hidden, weight, target: loss(F.linear(hidden, weight).flatten(0, -2), target.flatten())


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("width", [32, 256])
@pytest.mark.thinned(3)
def test_losses(name, width):
    assert_fuses(of_hidden(LOSSES[name]), vocabulary(width, 300))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_shifted_labels_and_a_bias_in_half_precision(dtype):
    def function(hidden, weight, target, bias):
        logits = F.linear(hidden, weight, bias).float()
        return 1000 * F.cross_entropy(logits[:, :-1].transpose(1, 2), target[:, 1:])

    assert_fuses(function, (*vocabulary(256, 2, 150, dtype=dtype), torch.randn(WORDS, dtype=dtype)))


@pytest.mark.parametrize("name", ["mean", "none"])
def test_wide_losses_as_a_gpu_plans_them(name):
    with running_on(tile_interpreter(GPU, 128)):
        assert_agrees(of_hidden(LOSSES[name]), vocabulary(256, 150))


def products(program):
    (batches,) = (step for step in schedule(program, CPU) if isinstance(step, RowBatches))
    sweeps = (x for inner in batches.stages for x in schedule(inner, CPU) if isinstance(x, Sweep))
    return sum(len(sweep.products) for sweep in sweeps)


def test_a_scalar_loss_takes_three_products_and_can_be_differentiated_again():
    function, args = of_hidden(LOSSES["mean"]), leaves(vocabulary(256, 300))
    (variant,) = regions_of(function, *args)
    assert products(variant.derived.forward) == 3 and not variant.backward().executable.sweeps
    results = []
    for run in (softfuse.fuse(function, strict=True), function):
        loss = run(*args)
        first = torch.autograd.grad(loss, args[:2], torch.tensor(3.0), retain_graph=True)
        second = torch.autograd.grad(loss, args[0], create_graph=True)[0].square().sum()
        results.append([first, torch.autograd.grad(loss + second, args[:2])])
    torch.testing.assert_close(*results)


def test_saved_gradients_are_scaled_once_if_another_thread_loses_its_kernels(monkeypatch):
    function, args, prepare = of_hidden(LOSSES["mean"]), leaves(vocabulary(256, 300)), Executable.prepare
    loss = softfuse.fuse(function, strict=True)(*args)
    monkeypatch.setattr(Executable, "prepare", lambda self, *given: self.in_pytorch.set() or prepare(self, *given))
    torch.testing.assert_close(*(torch.autograd.grad(3 * x, args[:2]) for x in (loss, function(*args))))


@pytest.mark.parametrize("width", [32, 256])
@pytest.mark.parametrize("bad", [WORDS, -1, 2**40])
def test_a_target_out_of_range_raises_as_in_eager(width, bad):
    args = leaves(vocabulary(width, 300))
    args[2][299] = bad
    with pytest.raises(IndexError, match=f"Target {bad} is out of bounds"):
        softfuse.fuse(of_hidden(LOSSES["mean"]), strict=True)(*args)


def test_a_language_model_stores_no_logits_unless_they_are_returned():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8000, use_cache=False, **sizes))
    tokens = torch.randint(8000, (4, 512))
    loss_of = softfuse.fuse(lambda **batch: model(**batch).loss, strict=True)
    loss_of(input_ids=tokens, labels=tokens).backward()
    found = model.lm_head.weight.grad.clone()
    model.zero_grad()
    model(input_ids=tokens, labels=tokens).loss.backward()
    torch.testing.assert_close(found, model.lm_head.weight.grad)
    fused, eager = (
        peak_bytes(lambda run=run: run(input_ids=tokens, labels=tokens).backward(), "cpu")
        for run in (loss_of, lambda **batch: model(**batch).loss)
    )
    assert fused < eager - 2 * 4 * 512 * 8000 * 4


def chamfer(a, b):
    distance = (a[:, :, None] - b[:, None]).square().sum(-1)
    return distance.amin(2).mean() + distance.min(1).values.mean(), distance.argmin(1)


def kernel_sum(a, b):
    return torch.exp(-torch.cdist(a, b).square()) @ b


@pytest.mark.parametrize("coordinates", [2, 3])
@pytest.mark.parametrize("function", [chamfer, kernel_sum])
@pytest.mark.thinned(2)
def test_points(function, coordinates):
    assert_fuses(function, (torch.randn(2, 150, coordinates), torch.randn(2, 170, coordinates)))


def squared_distances(a, b):
    return (a[:, None] - b).square().sum(-1)


@pytest.mark.parametrize(
    ("function", "shared"),
    [
        (lambda a, b: (-squared_distances(a, b) / 10).softmax(-1) @ b[:, 1:], 2000),
        (lambda a, b: (-squared_distances(a, b) / 10).softmax(-1) @ b[:, 1:], 0),
        (lambda a, b: (-squared_distances(a, a) / 10).exp() @ b, 50),  # a point's pull on itself must cancel
        (lambda a, b: (-squared_distances(a, a) * 1e5).exp() @ b, 0),
        (lambda a, b: (-(torch.cdist(a, b) ** 2) / 10).softmax(-1) @ b, 0),
        (lambda a, b: (-squared_distances(a, b).sqrt()).softmax(-1) @ b, 50),
        (lambda a, b: (-squared_distances(widen(a), b) / 10).softmax(-1).to(b.dtype) @ b, 50),
    ],
)
def test_bfloat16_points_that_share_a_large_coordinate(function, shared):
    points = torch.randn(2, 140, 8)
    points[..., 0] = shared * points[..., 0].sign()
    with running_on(tile_interpreter(GPU, 128)):
        assert_agrees(function, points.bfloat16().unbind())


def expanded_pairs(a, b):
    gaps = a[:, None].expand(-1, len(b), -1) - b.repeat(len(a), 1, 1)
    return (-gaps.square().sum(2) / 80).exp().mean()


def steps(a, b):
    return (a[:, None] - b).abs().sum(-1)


OTHER_SPELLINGS = {
    "cosines": lambda a, b: F.cosine_similarity(a[:, None], b * (torch.arange(len(b)) > 0)[:, None], 2).logsumexp(-1),
    "distances": lambda a, b: F.pairwise_distance(a[:, None, :4], b[:, :4]).amin(1),
    "expanded": expanded_pairs,
    "no normaliser": lambda a, b: F.logsigmoid((2 * torch.eye(len(a), len(b)) - 1) * (a @ b.T)).sum(),
    "two products": lambda a, b: (a @ b.T - a.tanh() @ b.tanh().T).square().mean(),
    "a bias of distances": lambda a, b: (a @ b.T - (a[:, None, :3] - b[:, :3]).norm(dim=-1)).softmax(-1) @ b,
    "a mask of distances": lambda a, b: (a @ b.T * (steps(a[:, :2].long(), b[:, :2].long()) < 2)).softmax(-1) @ b,
    "sets at risk": lambda a, b: (b[:, 0].exp() * (a[:, 1, None] <= b[:, 1])).sum(1).log1p(),
    "pairs in order": lambda a, b: ((a[:, 0, None] < b[:, 0]) & (a[:, 1, None] < b[:, 1])).sum(0),
}


@pytest.mark.parametrize("function", OTHER_SPELLINGS.values(), ids=OTHER_SPELLINGS)
@pytest.mark.thinned(2)
def test_pairs_in_other_spellings(function):
    with running_on(tile_interpreter(block=128)):
        assert_fuses(function, (torch.randn(250, 40), torch.randn(270, 40)))


def field(a, b):
    gaps = a[:, None, :3] - a[:, :3]
    return (torch.linalg.cross(b[None, :, :3], gaps) / (gaps.square().sum(-1, keepdim=True) + 0.05) ** 1.5).sum(1)


def vortices(a, b):
    across, up = (a[:, None, at] - b[:, at] for at in range(2))
    return (torch.stack([-up, across], -1) / (across * across + up * up + 0.1)[..., None]).sum(1)


def triples(a, b):
    s = torch.einsum("id,jd,kd->ijk", a, b, b[:4])
    return torch.einsum("ijk,jd,kd->id", s.flatten(-2).softmax(-1).view(s.shape), b, a[:4])


MANY_POINTS = {
    "cross products": field,
    "stacked coordinates": vortices,
    "triples": triples,
    "the least of a kernel's products": lambda a, b: ((-(a[:, None] - a).square().sum(-1)).exp() @ b).amin(1),
    "the most of a Toeplitz product": lambda a, b: (a[(torch.arange(700)[:, None] - torch.arange(700)), 0] @ b).amax(1),
}


@pytest.mark.parametrize("function", MANY_POINTS.values(), ids=MANY_POINTS)
@pytest.mark.thinned(2)
def test_pairs_of_many_points_are_not_stored(function):
    assert_agrees_in_less_than(700**2 * 2, function, (torch.randn(700, 8), torch.randn(700, 8)))


def test_pairs_of_many_points_that_cannot_be_fused_give_a_warning():
    with pytest.warns(softfuse.FallbackWarning, match="quadratic"):
        softfuse.fuse(lambda a: (gaps := a[:, None] - a).pinverse().sum() + gaps.sum())(torch.randn(300))


def test_an_embedding_with_as_many_frequencies_as_positions_gives_none():
    def function(times, weight):
        angles = times[:, None] * (-torch.arange(300) / 50).exp()
        return torch.stack([angles.sin(), angles.cos()], -1).flatten(1) @ weight

    assert_fuses(function, (torch.randn(300), torch.randn(600, 32)), regions=0)


def test_a_router_is_not_worth_chunks():
    router = lambda x, w: (x @ w.T).sigmoid().topk(8).values  # noqa: E731
    assert_fuses(router, (torch.randn(600, 64), torch.randn(256, 64)), regions=0)


def test_a_product_is_fused_once_it_outgrows_its_operands():
    fused, words = softfuse.fuse(lambda x, w: F.linear(x, w).sigmoid().sum(1), strict=True), torch.randn(400, 100)
    words, calls = torch.nn.Parameter(words), []
    with running_on(Chunks):
        for x in (torch.randn(rows, 100) for rows in (50, 60, 170)):
            torch.testing.assert_close(fused(x, words), (x @ words.T).sigmoid().sum(1))
            calls.append(RegionCall.calls)
    assert calls[0] == calls[1] == calls[2] - 1


def test_sinkhorns_factors_stay_together():
    def function(a, b):
        plan = torch.exp(a @ b.T / 0.05)
        plan = plan / plan.sum()
        for _ in range(4):
            plan = plan / plan.sum(0) / len(b)
            plan = plan / plan.sum(1, keepdim=True) / len(a)
        return plan @ b

    with running_on(Chunks):
        assert_agrees(function, [F.normalize(torch.randn(n, 8)) for n in (160, 150)])


@pytest.mark.parametrize("backend", [CppBackend, Chunks, tile_interpreter(CPU)], ids=["cpp", "chunks", "tiles"])
def test_both_directions_of_a_contrastive_loss_take_one_sweep(backend):
    function, args = PROGRAMS["contrastive"].fn, PROGRAMS["contrastive"].inputs(Shape(length=50, dim=16))
    with running_on(backend):
        assert_agrees(function, args)
        (variant,) = regions_of(function, *leaves(args))
    assert [len(x.products) for x in variant.forward.steps if isinstance(x, Sweep)] == [1]


@pytest.fixture
def many_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(7)
    yield
    torch.set_num_threads(before)


def test_states_of_columns_are_merged_across_threads(many_threads):
    assert_agrees(PROGRAMS["contrastive"].fn, PROGRAMS["contrastive"].inputs(Shape(length=100, dim=16)))


def hidden_by(fill):
    def function(q, k, v, filled):
        s = (q @ k.mT / 4).masked_fill(torch.arange(k.shape[-2]) >= filled.view(-1, 1, 1, 1), fill)
        return s.softmax(-1) @ v

    return function


def statistics(q, k, v, filled):
    s = q @ k.mT / 4
    p = s.softmax(-1)
    return p @ v, -(p * s.log_softmax(-1)).sum(-1), s.argmax(-1), s.var(-1), s.sigmoid() @ v


@pytest.mark.parametrize(
    "function", [hidden_by(-math.inf), hidden_by(-1e30), statistics], ids=["inf", "finite", "stats"]
)
@pytest.mark.parametrize("rows", [3, 20])
@pytest.mark.thinned(2)
def test_keys_are_split_among_threads(function, rows, many_threads):
    args = (
        torch.randn(2, 1, rows, 16),
        torch.randn(2, 1, 3500, 16),
        torch.randn(2, 1, 3500, 16),
        torch.tensor([700, 3400]),
    )
    assert_agrees(function, args)
    with torch.no_grad():
        (variant,) = regions_of(function, *args)
    assert all(half.backend.kernels for runner in variant.forward.sweeps.values() for half in runner.halves)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.thinned(2)
def test_a_paged_cache_is_read_through_its_table(dtype):
    args = PROGRAMS["paged_decode"].inputs(Shape(2, 8, 500, 24, dtype))
    fused = softfuse.fuse(PROGRAMS["paged_decode"].fn, strict=True)
    assert_agrees(PROGRAMS["paged_decode"].fn, args, fused)
    fused(*args)
    assert peak_bytes(lambda: fused(*args), "cpu") < args[1].nbytes / 2
    args[3][1, 0] = 10**6
    with pytest.raises(IndexError):
        fused(*args)


def test_one_query_for_each_head_reads_only_the_filled_part():
    q, k, v, filled = (
        torch.randn(2, 3, 1, 16),
        torch.randn(2, 3, 5000, 16),
        torch.randn(2, 3, 5000, 16),
        torch.tensor([70, 128]),
    )
    function = hidden_by(-math.inf)
    assert_fuses(function, (q, k, v, filled))
    expected, v[:, :, 128:] = function(q, k, v, filled), math.nan
    torch.testing.assert_close(step(softfuse.fuse(function), (q, k, v, filled))[0][0], expected)
