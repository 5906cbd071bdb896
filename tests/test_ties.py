"""A score that is compared with itself must equal itself, whichever sweeps and passes computed the two."""

import contextlib

import pytest
import torch
from backends import Chunks, running_on, tile_interpreter
from oracle import assert_agrees, leaves, qkv, regions_of, step

import softfuse
from softfuse.errors import Unsupported
from softfuse.ir.program import reads_a_cotangent
from softfuse.ir.transform import walk
from softfuse.plan.target import GPU, HOPPER
from softfuse.runtime import executable

pytestmark = pytest.mark.filterwarnings("ignore::softfuse.FallbackWarning")


def of_scores(chosen):
    """A kernel's `tanh` is not PyTorch's, so a mix of the two shows."""
    return lambda q, k, v: chosen(8 * torch.tanh(q @ k.mT / 16)).to(v.dtype) @ v


def third(s):
    return s.sort(-1).values[..., -3, None]


def top(s):
    return s.amax(-1, keepdim=True)


def last_of_top_k(s):
    return s.topk(3).values[..., -1:]


CASES = {
    "sorted": lambda s: s >= third(s),
    "running maximum": lambda s: s == s.cummax(-1).values[..., -1:],
    "sorted test": lambda s: (s == top(s)).float().sort(-1).values,
    "beside positions": lambda s: (s == top(s)) * (s.topk(2).indices[..., :1] >= 0),
    "top-k": lambda s: s >= last_of_top_k(s),
    "difference": lambda s: s - third(s) >= 0,
    "cast": lambda s: (s - third(s)).bool(),
    "relu": lambda s: (s - third(s)).relu(),
    "in the gradient only": lambda s: s.clamp(min=third(s).detach()),
    "beside an op of PyTorch": lambda s: (s - last_of_top_k(s) >= 0) * torch.special.i0(s / 4),
    "weights": lambda s: ((p := s.softmax(-1)) - last_of_top_k(p) >= 0) * torch.special.i0(s / 4),
    "ratio": lambda s: s / top(s) == 1,
    "function of the sorted": lambda s: s.exp() >= s.sort(-1).values.exp()[..., -3, None],
    "function of one sorted": lambda s: s.exp() >= third(s).exp(),
    "function of records": lambda s: s.sigmoid() >= s.cummax(-1).values.sigmoid(),
    "function of the maximum, sorted": lambda s: s.exp().sort(-1).values >= top(s).exp(),
    "function that cancels": lambda s: (2**28 * s.sigmoid() - 2**28 * s.cummax(-1).values.sigmoid()).exp(),
    "function after an op of PyTorch": lambda s: s.exp() == s.maximum(torch.special.i1(s / 9) - 1).exp(),
    "first row of running sums": lambda s: (c := s.cumsum(-1)) >= c[..., :1, :],
    "sorted ratio": lambda s: s / third(s) >= 1,
}


# Sums whose terms a GPU's compiler may group in another way in each sweep. tests/emulator_checks.py runs them.
MAXIMA = {
    "bias beside a sum": lambda q, k, b: ((s := q @ k.mT) + b).amax(-1) + s.sum(-1),
    "bias beside an index": lambda q, k, b: (((s := q @ k.mT) + b).amax(-1), s.argmax(-1)),
    "two products": lambda q, k, b: ((s := q @ k.mT) + q.sin() @ k.mT + b).amax(-1) + s.detach().abs().sum(-1),
    "running sum": lambda q, k, b: (q @ k.mT + b).cumsum(-1).amax(-1),
    "running sum from the end": lambda q, k, b: (q @ k.mT + b).flip(-1).cumsum(-1).flip(-1).amax(-2),
    "running sum of exponentials": lambda q, k, b: (q @ k.mT + b).logcumsumexp(-2).amin(-1),
    "norms": lambda q, k, b: (q @ k.mT / q.norm(dim=-1)[..., None] / k.norm(dim=-1)[..., None, :] + b).amax(-1),
    "sum over heads": lambda q, k, b: ((q @ k.mT).sum(0) + b).amax(-1),
    "weights": lambda q, k, b: (q @ k.mT / 4 + b).softmax(-1).amax(-2),
}


def maxima_inputs(length=150, dim=16, dtype=torch.float32):
    return *qkv(2, length, dim, dtype=dtype)[:2], torch.randn(length, length, dtype=dtype)


def test_a_product_of_depth_one_in_half_precision():
    def function(q, k):
        s = q @ k.mT
        return (s == s.amax(-1, keepdim=True)).sum(-1) + s.sum(-1) * 0

    assert_agrees(function, qkv(2, 70, 1, dtype=torch.float16)[:2])


def both_ways(s):
    return s.amax(-1) + s.amin(-2)


def dual(s):
    return s.log_softmax(-1) + s.log_softmax(-2)


OF_STATISTICS = {
    "logarithm": lambda s: both_ways(dual(s)),
    "root": lambda s: both_ways(torch.nn.functional.layer_norm(s, s.shape[-1:])),
    "beside a sort": lambda s: (dual(s) >= third(dual(s).mT).mT) * s.sin(),
    "scalars": lambda s: sum(((dual(s) / n).tanh() >= (dual(s).amax() / n).tanh()) * s.sin() for n in (3, 4, 5)),
    "last row's maximum": lambda s: (dual(s) >= top(dual(s))[..., -1:, :]) * s.sin(),
    "corner": lambda s: (s >= s[..., -1:, -1:]) * s.sin(),
}


@pytest.mark.parametrize("name", OF_STATISTICS)
@pytest.mark.thinned(2)
def test_scores_with_a_statistic_that_no_block_owns(name):
    """PyTorch's function of it has other last bits than the kernel's, so only one of them may find it."""

    def function(q, k):
        return OF_STATISTICS[name](q @ k.mT / 4).sum(-1)

    assert_agrees(function, qkv(8, 70, 16)[:2], softfuse.fuse(function))


@pytest.mark.parametrize("backend", [Chunks, tile_interpreter(GPU, 64)], ids=["chunks", "tiles"])
def test_a_step_of_scalars_runs_without_a_compiler(backend):
    with running_on(backend):
        assert_agrees(lambda q, k: OF_STATISTICS["scalars"](q @ k.mT / 4).sum(-1), qkv(2, 70, 16)[:2])


def test_a_table_by_offset_that_the_backward_pass_fills_from_its_other_end():
    """PyTorch's last bit depends on an element's place."""

    def function(q, k, slopes):
        s = q @ k.mT / 64 + ((torch.arange(30)[:, None] - torch.arange(17)) * slopes).sigmoid()
        return ((s >= top(s)) * s).sum(-1)

    q, k, slopes = (torch.randn(size, dtype=torch.float64) for size in ((9, 30, 8), (9, 17, 8), (9, 1, 1)))
    with running_on(tile_interpreter(GPU, 64)):
        assert_agrees(function, (q, k.requires_grad_(), slopes / 20))


def test_on_hopper_a_kernel_finds_no_norm_that_is_compared():
    def function(q, k, v):
        s = -(q[..., None, :] - k[..., None, :, :]).square().sum(-1)
        return s.masked_fill(s < top(s) * 2, -torch.inf).softmax(-1) @ v

    with running_on(tile_interpreter(HOPPER, 64)):
        (variant,) = regions_of(function, *leaves(qkv(2, 70, 16, dtype=torch.bfloat16)))
        sweeps = [*variant.forward.sweeps, *variant.backward().executable.sweeps]
        in_pytorch = [x for step in variant.forward.steps if step not in sweeps for x in walk(step.values)]
    by_lines = [output.value for sweep in sweeps if not sweep.has_tiles for output in sweep.owned]
    assert any(x.op == "sum" for x in in_pytorch) and all(map(reads_a_cotangent, by_lines))


def mixed(s, weights):
    return torch.einsum("hij,hg->gij", s, weights)


@pytest.mark.parametrize(
    ("function", "last"),
    [
        (lambda q, k, bias: (p := (q @ k.mT / 4 + bias).softmax(-1)).sub(third(p)).relu().sum(-1), (40, 40)),
        (lambda q, k, weights: mixed(q @ k.mT, weights).amax(-1), (12, 12)),
    ],
    ids=["shared bias", "mixed heads"],
)
def test_a_sweep_in_pytorch_that_sums_over_heads(function, last):
    """No kernel can write its scores, so none may find the others'."""
    with running_on(tile_interpreter(GPU, 64)):
        assert_agrees(function, (*qkv(12, 40, 16)[:2], torch.randn(last)), softfuse.fuse(function))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.thinned(2)
def test_values_and_gradients(name):
    function = of_scores(CASES[name])
    assert_agrees(function, qkv(2, 150, 32), softfuse.fuse(function))


def test_a_backward_pass_changes_no_later_result():
    fused, args = softfuse.fuse(of_scores(lambda s: s.clamp(min=third(s)))), qkv(2, 150, 32)
    torch.testing.assert_close(step(fused, leaves(args)), step(fused, leaves(args)), rtol=0, atol=0)


def test_a_backward_pass_that_cannot_be_planned(monkeypatch):
    def refuse(program, target):
        raise Unsupported("is refused")

    function, args = of_scores(lambda s: top(s) * s), leaves(qkv(2, 150, 32))
    loss = softfuse.fuse(function)(*args).sum()
    monkeypatch.setattr(executable, "schedule", refuse)
    got, wanted = (torch.autograd.grad(x, args) for x in (loss, function(*args).sum()))
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("chosen", "has_ties"),
    [
        (lambda s: s >= s.diagonal(0, -2, -1)[..., None], True),
        (lambda s: (s - s.max(-1, keepdim=True).values).relu(), True),
        (lambda s: (s + torch.arange(s.shape[-1])).relu(), False),
        (lambda s: s.softmax(-1).clamp(min=1e-9).log(), False),
        (lambda s: s.softmax(-1).nan_to_num(), False),
        (lambda s: s + s.mean(0).relu(), False),
        (lambda s: (s - top(s)).exp() / (s - top(s)).exp().sum(-1, keepdim=True), False),
    ],
)
def test_all_sweeps_or_none_keep_ties(chosen, has_ties):
    """On a GPU they then multiply in another way, the one that only picks a score too."""
    with running_on(Chunks):
        (variant,) = regions_of(of_scores(chosen), *leaves(qkv(2, 70, 16)))
        sweeps = [*variant.forward.sweeps, *variant.backward().executable.sweeps]
    assert {sweep.keeps_ties for sweep in sweeps} == {has_ties}


def band(q, k):
    i = torch.arange(q.shape[-2])
    return q @ k.mT / 4 + torch.einsum("hid,ijd->hij", q, k[0][(i - i[:, None]).clamp(-8, 8) + 8]) / 4


def plain(q, k):
    return q @ k.mT / 3


def weights(q, k):
    return plain(q, k).softmax(-1)


def normed(q, k):
    return torch.nn.functional.layer_norm(q @ k.mT, k.shape[-2:-1])


def within_documents(q, k):
    document = torch.arange(q.shape[-2]) // 50
    shares = torch.where(document[:, None] == document, plain(q, k).sigmoid(), 0)
    return shares / shares.sum(-1, keepdim=True)


def running(q, k):
    return (q @ k.mT).cumsum(-1)


COPIES = {
    "slice": lambda p: p >= p[..., 3:7, :].amax(-2, keepdim=True),
    "transpose": lambda p: (p - p.mT).sign(),
    "negated": lambda p: p + p.mT * -1 > 0,
    "flip": lambda p: p >= p.flip(-2).amax(-2, keepdim=True),
    "detached": lambda p: (p - p[..., 3:7, :].detach().amax(-2, keepdim=True)).relu(),
    "columns": lambda p: p >= p[..., 5:].amax(-1, keepdim=True),
}
FUSED_COPIES = [(weights, "slice"), (weights, "detached"), (normed, "transpose"), (band, "flip"), (plain, "transpose")]
FUSED_COPIES += [(within_documents, "transpose"), (weights, "negated")]


def compared(scores, copy):
    return lambda q, k, v: (copy(p := scores(q, k)) * (p + 1)) @ v


@pytest.mark.parametrize(("scores", "copy"), FUSED_COPIES)
@pytest.mark.thinned(2)
def test_a_score_equals_its_moved_copy(scores, copy):
    assert_agrees(compared(scores, COPIES[copy]), qkv(2, 150, 16))


def test_an_op_of_pytorch_may_compare_copies():
    function = compared(weights, lambda p: p.copysign(p - p.mT))
    assert_agrees(function, qkv(2, 150, 16), softfuse.fuse(function))


@pytest.mark.parametrize(
    ("scores", "copy", "dtype"), [(running, "columns", torch.float32), (weights, "transpose", torch.float64)]
)
def test_copies_that_cannot_be_made_equal_run_unfused(scores, copy, dtype):
    function = compared(scores, COPIES[copy])
    with pytest.warns(softfuse.FallbackWarning, match="with a moved copy"):
        assert_agrees(function, qkv(2, 70, 16, dtype=dtype), softfuse.fuse(function))


NEED_NO_EQUAL_COPIES = {
    "kink": lambda p: p.maximum(p.mT),
    "detached": lambda p: p >= p.detach().amax(-2, keepdim=True),
    "single columns": lambda p: p[..., :1] + p >= p[..., 5:6],
    "same sign": lambda p: ((p + p.mT) / 2 > 0.01) * (p + p.mT).nan_to_num(),
    "other heads": lambda p: (p[0] - p[1] / 2).relu(),
    "odd and even heads": lambda p: (p[::2] > p[1::2]).sum(0),
    "running sums both ways": lambda p: (9.3 * (p.tril().flip(-1).cumsum(-1).flip(-1) + p.triu(1).cumsum(-1))).floor(),
}


@pytest.mark.parametrize("name", NEED_NO_EQUAL_COPIES)
def test_what_needs_no_equal_copies_is_fused_in_float64(name):
    with running_on(Chunks):
        assert_agrees(compared(weights, NEED_NO_EQUAL_COPIES[name]), qkv(4, 70, 16, dtype=torch.float64))


MUTUAL = {
    "by gather": lambda s, best, at: s.amax(-2).gather(-1, at) == best,
    "by index": lambda s, best, at: s.amax(-2)[at] - best == 0,
    "less the scores": lambda s, best, at: (s - s.amax(-2).gather(-1, at)[:, None] == 0).any(-1),
    "with the scores": lambda s, best, at: (s == s.amax(-2)[at][:, None]).any(-1),
}


@pytest.mark.parametrize("spelling", MUTUAL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_dual", [False, True])
@pytest.mark.thinned(2)
def test_mutual_neighbours_by_a_maximum_that_is_looked_up(spelling, dtype, is_dual):
    def function(q, k):
        s = q @ k.T / 8
        s = s.softmax(-1) * s.softmax(-2) if is_dual else s
        return MUTUAL[spelling](s, *s.max(-1))

    q, k = torch.randn(203, 64, dtype=dtype), torch.randn(157, 64, dtype=dtype)
    mutual = function(q.double(), k.double())
    found = softfuse.fuse(function, strict=True)(q, k)
    assert found[mutual].all() and found.sum() < mutual.sum() + 8  # half precision has some more ties


def best_of_each_class(s, ids):
    best = torch.full((4,), -torch.inf, dtype=s.dtype).scatter_reduce(0, ids, s.amax(1), "amax")
    return (s == best[ids][:, None]).any(1).sum() >= 4


def all_but_some_rows(s, ids):
    least = s.amax(1).clone()
    least[ids] = -torch.inf
    return (s >= least[:, None]).any(1)


RETURNING = {
    "scatter_reduce": best_of_each_class,
    "assigned": all_but_some_rows,
    "cummax": lambda s, ids: (s <= s.amax(1).cummax(0).values[:, None]).all(1),
    "sort": lambda s, ids: (s == s.amax(1).sort().values[-1]).any(),
    "at its argmax": lambda s, ids: (s == s.amax(1).gather(0, s.amax(1).argmax()[None])).any(),
    "there and back": lambda s, ids: (s == s.amax(1)[ids.argsort()][ids.argsort().argsort()][:, None]).any(1),
    "padded": lambda s, ids: (s == torch.nn.functional.pad(s.amax(1), (1, 0))[1:, None]).any(1),
    "a ratio": lambda s, ids: (s / s.amax(1).sort().values[-1] == 1).any(),
    "a root": lambda s, ids: (s.amax(0)[s.argmax(1)][:, None] - s).sqrt().sum(1).isfinite(),
}


@pytest.mark.parametrize("way", RETURNING)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.thinned(2)
def test_a_maximum_that_leaves_its_region_and_returns_equals_its_score(way, dtype):
    fused = softfuse.fuse(lambda q, k, ids: RETURNING[way](q @ k.T * 0.3, ids), strict=True)
    for _ in range(8):
        assert fused(*torch.randn(2, 129, 16, dtype=dtype), torch.arange(129) % 4).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_score_equals_what_is_gathered_from_its_heads(dtype):
    def function(q, k):
        s = q @ k.mT
        return (s == s.gather(1, s.argmax(1, keepdim=True))).any(1).all()

    assert softfuse.fuse(function, strict=True)(*torch.randn(2, 2, 3, 129, 64, dtype=dtype))


def test_a_statistic_that_is_only_expanded_makes_no_tie():
    def function(q, k, v):
        e = ((s := q @ k.mT) - s.amax(-1, keepdim=True).expand_as(s)).exp()
        return e / e.sum(-1, keepdim=True).expand_as(e) @ v

    (variant,) = regions_of(function, *leaves(qkv(2, 70, 16, dtype=torch.bfloat16)))
    assert not variant.region.setting.shares_scores


@pytest.mark.parametrize("dim", [-1, -2])
@pytest.mark.parametrize("heads", [2, 6])
@pytest.mark.thinned(3)
def test_the_largest_running_sum_among_heads_gets_the_gradient(dim, heads):
    assert_agrees(lambda q, k, v: (q @ k.mT).cumsum(dim).amax(0) @ v[0], qkv(heads, 200, 8))


def test_an_exponential_has_the_same_bits_in_a_full_tile_and_a_masked_one():
    """A ragged tile is full along one axis and not along the other, and the passes turn the tiles round."""

    def function(q, k):
        visible = torch.arange(100)[:, None] + 500 * (torch.arange(100) < 90) > 200
        return torch.where(visible, q @ k.T * 0.2, -torch.inf).exp().amax(0)

    assert_agrees(function, (torch.randn(100, 8), torch.randn(100, 8)))


SHORT_SUMS = {
    "products": lambda q, k: (q @ k.mT).sum((0, 1)),
    "weights": lambda q, k: (q @ k.mT / 4).softmax(-1).mean((0, 1)),
    "one axis": lambda q, k: (q @ k.mT / 4).tanh().sum(1),
    "with the features": lambda q, k: (q[..., None, :] * k[:, :, None]).sum((0, 1, 4)),
}


@pytest.mark.parametrize("total", SHORT_SUMS.values(), ids=SHORT_SUMS)
@pytest.mark.parametrize("backend", ["C++", "chunks"])
@pytest.mark.thinned(2)
def test_a_sum_over_heads_has_the_same_bits_in_a_loop_and_written_out(backend, total):
    """Only the backward pass writes it out."""
    with running_on(Chunks) if backend == "chunks" else contextlib.nullcontext():
        assert_agrees(lambda q, k: total(q, k).amax(-1), [torch.randn(2, 3, length, 8) for length in (64, 47)])
