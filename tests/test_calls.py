"""What is remembered from one call to the next, and the short way into Dynamo."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import sympy
import torch
from oracle import assert_agrees, calls_of, leaves, qkv, step
from programs import plain
from torch.testing import assert_close
from torch.utils._sympy.functions import CeilDiv, FloorDiv, PythonMod
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import softfuse
from softfuse.frontend.call import RegionCall
from softfuse.ir.axes import evaluate
from softfuse.ir.nodes import Buffer
from softfuse.runtime import executable
from softfuse.runtime.cpu import CppBackend
from softfuse.runtime.tapes import Taped

REPEATS = 4  # the last replays tapes


def padded(q, k, v, hidden):
    """It has summaries of its mask, partial sums and small steps."""
    return (q @ k.mT / 4).masked_fill(hidden, -torch.inf).softmax(-1) @ v


def arguments(length=150):
    return *qkv(2, length, 8), torch.arange(length) >= torch.randint(1, length, (2, 1, 1))


def shifted(x, by):
    return torch.cat([x.new_zeros(by), x.flatten()])[by:].view(x.shape)


LAYOUTS = [
    lambda x: x,
    lambda x: shifted(x, 16),
    lambda x: shifted(x, 32),
    lambda x: shifted(x, 1),
    lambda x: x.mT.contiguous().mT,
    lambda x: x.repeat_interleave(2, -1)[..., ::2],
    lambda x: x[:1].expand(x.shape),
    lambda x: torch._neg_view(x) if x.is_floating_point() else x,
]


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@pytest.fixture(scope="module")
def region():
    """`padded` without Dynamo, whose guards would give each case a region of its own."""
    torch.compiler.reset()
    args = arguments()
    ((variant, tensors, symbols),) = calls_of(padded, *args)
    order = [[x.data_ptr() for x in args].index(tensor.data_ptr()) for tensor in tensors]
    return lambda *args: variant.region([args[at] for at in order], symbols)[0]


def check(function, args, layout=LAYOUTS[0]):
    args = [layout(x).detach().requires_grad_(x.is_floating_point()) for x in args]
    got, expected, given = function(*args), padded(*args), layout(torch.randn(args[0].shape))
    assert_close(got, expected)
    assert_close(torch.autograd.grad(got, args[:3], given), torch.autograd.grad(expected, args[:3], given))


def test_layouts_may_change(region):
    for layout in LAYOUTS * REPEATS:
        check(region, arguments(), layout)


def test_the_thread_count_may_change(region):
    for count in [1, 3, 2] * REPEATS:
        with threads(count):
            check(region, arguments())


def test_the_grad_mode_may_change(region):
    for mode in [torch.inference_mode, torch.no_grad, torch.enable_grad] * REPEATS:
        args = leaves(arguments())
        with mode():
            got, expected = region(*args), padded(*args)
        assert got.requires_grad == expected.requires_grad and got.is_inference() == expected.is_inference()
        assert_close(got, expected)


def test_arguments_may_be_one_tensor_and_then_not(region):
    for is_same in [True] * REPEATS + [False, True]:
        q, k, v, hidden = arguments()
        check(region, (q, q, q, hidden) if is_same else (q, k, v, hidden))


def test_threads_share_what_is_prepared(region):
    def work(layout):
        for _ in range(2 * REPEATS):
            check(region, arguments(), layout)

    with mock.patch.object(executable, "_REMEMBERED_CALLS", 2), ThreadPoolExecutor(4) as pool:
        list(pool.map(work, LAYOUTS * 2))


def test_sizes_are_evaluated_as_sympy_would():
    n, m = sympy.Symbol("n", integer=True, positive=True), sympy.Dummy("m", integer=True)
    x = sympy.Dummy("x", integer=False)
    sizes = [n * m - 3, n**2, (n + 63) // 64, (m - 2 * n) // 3, m // n, m % n, sympy.Max(n, m, 3), sympy.Min(n, m)]
    sizes += [FloorDiv(m, n), CeilDiv(n, 4), PythonMod(m, n), sympy.ceiling(m / n), n / 2, 1 / n, n * x, (n * x) // 2]
    for values in itertools.product([1, 2, 64, 2**61 + 1], [-7, 0, 129], [-0.75]):
        symbols = dict(zip((n, m, x), values, strict=True))
        for size in sizes:
            exact = size.subs(symbols)
            expected, got = int(exact) if exact.is_Integer else float(exact), evaluate(size, symbols)
            assert (type(got), got) == (type(expected), expected), (size, values)


def test_a_second_length_prints_the_kernels_of_the_first():
    """With the user's names, so that nothing is compiled again."""

    def function(q, k, v):
        logits = q @ k.mT
        gate = logits.sigmoid()
        return gate @ v

    torch.compiler.reset()
    printed = []
    for length in (70, 90):
        ((variant, _, symbols),) = calls_of(function, *leaves(qkv(2, length, 8)))
        runners = (
            x for executable in (variant.forward, variant.backward().executable) for x in executable.sweeps.values()
        )
        printed.append([runner.backend.listing(symbols).source for runner in runners])
    assert symbols and printed[0] == printed[1] and "gate" in printed[1][0]


def test_a_call_is_prepared_once_for_each_key(region):
    def preparations(layout):
        with mock.patch.object(CppBackend, "prepare", autospec=True, side_effect=CppBackend.prepare) as prepare:
            region(*map(layout, arguments()))
        return prepare.call_count

    with threads(5):
        assert [preparations(layout) for layout in LAYOUTS[:5] * 2] == [1, 0, 0, 1, 1] + [0] * 5
        torch.use_deterministic_algorithms(True)
        try:
            assert preparations(LAYOUTS[0]) == 1
        finally:
            torch.use_deterministic_algorithms(False)


def test_lengths_may_change_within_the_same_strides():
    fused, (*whole, hidden) = softfuse.fuse(padded, strict=True), arguments()
    for length in [70, 130, 64, 149] * REPEATS:
        check(fused, [*(x[:, :length] for x in whole), hidden[..., :length]])


def test_results_outlive_later_calls(region):
    cases = [leaves(arguments()) for _ in range(2 * REPEATS)]
    assert_close([step(region, args) for args in cases], [step(padded, args) for args in cases])


TAPED = {
    "views": lambda x: x[1:].mT[2:].unsqueeze(0) * torch.full((), 3.0).double().float()[None],
    "an edit through a view": lambda x: (y := x + 1, y[1].mul_(2))[0].mT,
    "another dtype": lambda x: (x > 0)[1:].view(torch.uint8)[1:] + x[2:].view(torch.int32),
    "an edited scalar": lambda x: torch.full((), 2.0).mul_(x[0, 0]) + 1,
    "a scalar as the result": lambda x: torch.full((), 2.0).view(1).data,
}


@pytest.mark.parametrize("name", TAPED)
def test_tapes(name):
    buffer = Buffer("x", (4, 5), torch.float32)
    taped = Taped([buffer], lambda buffers: [TAPED[name](buffers[buffer])])
    for offset in range(2 * REPEATS):
        x = shifted(torch.randn(4, 5), offset)
        (got,) = taped({buffer: x})
        assert torch.equal(got, TAPED[name](x))
        got.zero_()
    assert taped.tape


def regions_run(function, *args):
    before = RegionCall.calls
    assert_close(function(*args), plain(*args))
    return RegionCall.calls - before


def test_stances_hold():
    fused, args = softfuse.fuse(plain), qkv(2, 70, 16)
    assert regions_run(fused, *args) == 1
    with torch.compiler.set_stance("force_eager"):
        assert regions_run(fused, *args) == 0
    with torch.compiler.set_stance("fail_on_recompile"):
        assert regions_run(fused, *args) == 1
        with pytest.raises(RuntimeError, match="Detected recompile"):
            fused(*qkv(2, 71, 16))
    torch.compiler.reset()
    with torch.compiler.set_stance("eager_then_compile"):
        assert [regions_run(fused, *args) for _ in range(2)] == [0, 1]


def test_more_graphs_than_dynamo_allows_by_default():
    limit, args = torch._dynamo.config.recompile_limit, qkv(2, 70, 16)
    fused = softfuse.fuse(lambda *args, tag: plain(*args) if tag else None, strict=True)
    for tag in "abcdefghij":
        assert regions_run(lambda *args, tag=tag: fused(*args, tag=tag), *args) == 1
    assert torch._dynamo.config.recompile_limit == limit


def test_an_error_leaves_no_state_behind():
    def function(x, at):
        with torch.autocast("cpu"):
            return torch.vmap(lambda row: row.index_select(0, at))(x)

    with pytest.raises(RuntimeError, match=r"out of bounds|dynamicLayerStack"):  # the latter is PyTorch 2.11's fault
        softfuse.fuse(function)(torch.ones(2, 3), torch.tensor([7]))
    assert not torch._C._are_functorch_transforms_active() and not torch.is_autocast_enabled("cpu")
    assert torch._C._dynamo.eval_frame.get_eval_frame_callback() is None


def test_a_caller_that_dynamo_skips():
    fused, graphs = softfuse.fuse(plain, strict=True), []
    skipped = torch.compiler.disable(lambda *args: fused(*args), recursive=False)
    outer = torch.compile(lambda *args: skipped(*args), backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert regions_run(outer, *qkv(2, 70, 16)) == 1 and not graphs


def test_a_tensor_that_has_left_a_transform():
    left, (q, k, v) = [], qkv(2, 70, 16)
    torch.func.grad(lambda x: left.append(x) or x.sum())(q)
    ((variant, tensors, symbols),) = calls_of(plain, *leaves((q, k, v)))
    tensors = [left[0] if torch.equal(x, q) else x for x in tensors]
    assert_close(variant.region(tensors, symbols)[0], plain(q, k, v))


def test_autocast_may_begin_after_the_forward_pass():
    fused = softfuse.fuse(padded, strict=True)
    for _ in range(REPEATS):
        assert_agrees(padded, arguments(), fused)
    args = leaves(arguments())
    out, expected = fused(*args).sum(), torch.autograd.grad(padded(*args).sum(), args[:3])
    with torch.autocast("cpu"):
        assert_close(torch.autograd.grad(out, args[:3]), expected)


@pytest.mark.parametrize("policy", [[torch.ops.aten.mm.default], lambda *args, **kwargs: True], ids=["some", "all"])
def test_a_selective_checkpoint_sees_the_same_ops_in_each_call(policy):
    def gradient(attention):
        def layer(y):
            return attention(y @ weight, y, y, hidden).tanh() + y

        y, contexts = x, lambda: create_selective_checkpoint_contexts(policy)
        for _ in range(REPEATS):
            y = checkpoint(layer, y, use_reentrant=False, context_fn=contexts)
        return torch.autograd.grad(y.sum(), x)

    x, *_, hidden = leaves(arguments())
    weight = torch.randn(8, 8) / 4
    assert_close(gradient(softfuse.fuse(padded, strict=True)), gradient(padded), rtol=1e-4, atol=1e-4)


def test_the_sign_of_a_zero_argument_counts():
    def function(q, k, v, divisor):
        return ((q @ k.mT).abs() / divisor).sigmoid() @ v

    args, fused = qkv(2, 70, 8), softfuse.fuse(function, strict=True)
    for divisor in (2.0, 3.0, 0.0, -0.0):
        assert_close(fused(*args, divisor), function(*args, divisor), rtol=1e-4, atol=1e-4)


def test_a_saved_tensor_that_comes_back_in_another_dtype_is_refused():
    args, fused = leaves(qkv(2, 70, 8)), softfuse.fuse(plain, strict=True)
    fused(*args).sum().backward()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().half(), lambda x: x):
        loss = fused(*args).sum()
    with pytest.raises(RuntimeError, match="saved-tensor hook"):
        loss.backward()
