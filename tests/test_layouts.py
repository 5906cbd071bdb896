"""Whether `reshape` or `contiguous` copies depends on strides. So does what an edit in place reaches."""

import random
import warnings

import pytest
import torch
from backends import Chunks, running_on
from oracle import assert_agrees, leaves
from programs import plain

import softfuse
from softfuse.frontend.layouts import Layouts

LENGTH = 40


def heads_inside():
    return [torch.randn(2, LENGTH, 3, 8).transpose(1, 2) for _ in range(3)]


def merged(x):
    return x.transpose(1, 2).reshape(2, LENGTH, 24)


def filled_by_chunks(q, k, v):
    out = torch.zeros_like(q)
    result = merged(out)
    for at in (0, 20):
        out[:, :, at : at + 20] = plain(q[:, :, at : at + 20], k, v)
    return out, result


def copied_between_two_edits(q, k, v):
    total = torch.zeros_like(q)
    total += plain(q, k, v)
    first = total.contiguous()
    total += plain(k, q, v)
    return first, total


def edited_through_a_reshape(edit):
    def function(q, k, v):
        out = q + plain(q, k, v)
        edit(out)
        merged(out)[:, 30:] = 0
        return (out,)

    return function


def viewed_without_an_edit(q, k, v):
    return ((torch.ones_like(q) * plain(q, k, v)).transpose(1, 2).view(2, LENGTH, 24),)


def reshaped_in_place(q, k, v):
    keep = torch.ones(LENGTH, LENGTH).tril().bool().unsqueeze_(0)
    out = (q[:1] @ k[:1].mT).squeeze_(0).masked_fill(~keep, -1e9).softmax(-1) @ v
    before = out.as_strided((9, 16), (8, 1)) * 2
    return before, out.transpose_(1, 2).reshape(2, LENGTH, 24)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Doubled(Reversed):
    @staticmethod
    def forward(ctx, x):
        return x * 2


def viewed_by_a_function_after_an_edit(q, k, v):
    return (Reversed.apply(plain(q, k, v).add_(q)) * 2,)


PROGRAMS = {
    "reshaped in place": reshaped_in_place,
    "viewed by a function": viewed_by_a_function_after_an_edit,
    "filled by chunks": filled_by_chunks,
    "copied between two edits": copied_between_two_edits,
    "after a mask": edited_through_a_reshape(lambda x: x.masked_fill_(torch.arange(8) < 3, 0)),
    "after a copy": edited_through_a_reshape(lambda x: x.copy_(x.contiguous() * 2)),
    "after an edit of a view": edited_through_a_reshape(lambda x: x.mT.tril_()),
    "without an edit": viewed_without_an_edit,
}


def assert_like_eager(function):
    args, fused = heads_inside(), softfuse.fuse(function, strict=True)
    with running_on(Chunks):
        assert_agrees(function, args, fused)
        assert [x.stride() for x in fused(*leaves(args))] == [x.stride() for x in function(*args)]


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_strides(name):
    assert_like_eager(PROGRAMS[name])


def test_a_layout_that_is_lost_all_the_same_is_noticed(monkeypatch):
    monkeypatch.setattr(Layouts, "after_edit", lambda *args: None)
    function = PROGRAMS["after a mask"]
    with pytest.warns(softfuse.FallbackWarning, match="may or may not be copied"):
        assert_agrees(function, heads_inside(), softfuse.fuse(function))


def reshapes_a_hidden_result(q, k, v):
    return plain(q, Doubled.apply(k).unsqueeze_(0), v)


def edits_an_expanded_tensor(q, k, v):
    return plain(q + torch.ones(LENGTH, 8).expand(q.shape).zero_(), k, v)


@pytest.mark.parametrize(
    ("function", "cause"), [(reshapes_a_hidden_result, "changes the shape"), (edits_an_expanded_tensor, "an expanded")]
)
def test_edits_that_tracing_would_get_wrong(function, cause):
    with pytest.warns(softfuse.FallbackWarning, match=cause):
        assert_agrees(function, heads_inside(), softfuse.fuse(function))


def test_equal_layers_whose_results_are_reshaped_in_place():
    class Layer(torch.nn.Module):
        def forward(self, x):
            for _ in range(5):
                x = (x * 1.1 + 0.1).tanh()
            return plain(x, x, x)

    layers = torch.nn.ModuleList([Layer(), Layer()])
    assert_like_eager(lambda q, k, v: (layers[0](q).transpose_(0, 1) * 2, layers[1](k).transpose_(0, 1) * 2))


STARTS = ["s * 2", "s.mT * 2", "s.transpose(1, 2) + 1", "torch.ones_like(s.mT) + s.mT", "torch.zeros_like(q) + q"]
STARTS += [
    "torch.einsum('bhid,bhjd->bijh', q, k) / 8",
    "torch.einsum('bhid,bhjd->bijh', q / 8, k)",
    "q.new_ones(2, 40, 24).view_as(q.transpose(1, 2)).transpose(1, 2)",
]
EDITS = ["{0}.mul_(0.7)", "{0}[1:] *= 1.5", "{0}.tril_()", "{0}.cumsum_(-1)", "{0}[0].zero_()", "{0}[..., 0] = 0.5"]
EDITS += ["{0}.masked_fill_({0}.new_ones({0}.shape[-1]).cumsum(0) < 3, 0.2)", "{0}.copy_({0}.contiguous() * 2)"]
MOVES = ["{0}.mT", "{0}.transpose(0, -2)", "{0}.contiguous()", "{0}.reshape(-1, *{0}.shape[-2:])", "{0}.clone()"]


@pytest.mark.thinned(3)
@pytest.mark.parametrize("seed", range(12))
def test_random_edits_and_moves(seed):
    draw, names = random.Random(seed), ["x0"]
    lines = ["s = q @ k.mT / 8", f"x0 = {draw.choice(STARTS)}"]
    for at in range(1, 4):
        lines += [draw.choice(EDITS).format(draw.choice(names)), f"x{at} = {draw.choice(MOVES).format(names[-1])}"]
        names.append(f"x{at}")
    lines += [
        draw.choice(EDITS).format(names[-1]),
        "return s.softmax(-1) @ v, x0.square().sum(-1), x3.square().sum(-1)",
    ]
    exec("def function(q, k, v):\n" + "".join(f"    {line}\n" for line in lines), scope := {"torch": torch})
    with running_on(Chunks), warnings.catch_warnings():
        warnings.simplefilter("ignore", softfuse.FallbackWarning)  # some have no kernel, but all must be right
        assert_agrees(scope["function"], heads_inside(), softfuse.fuse(scope["function"]))
