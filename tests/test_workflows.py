"""What a training script does in and around a fused function."""

import pytest
import torch
from oracle import assert_agrees, assert_fuses, leaves, qkv
from programs import plain
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint_sequential
from torch.utils.flop_counter import FlopCounterMode

import softfuse
from softfuse.frontend.call import RegionCall

CLOSE = {"atol": 2e-4, "rtol": 2e-4}


def test_capture_leaves_the_state_of_an_optimiser_alone():
    def trained(compiled):
        weights = torch.nn.Parameter(torch.ones(16))
        own = torch.optim.Adam([weights], 0.1)

        def step():
            own.zero_grad()
            (plain(*args) * weights).square().mean().backward()
            own.step()

        for call in [compiled(step)] * 3:
            call()
        return weights

    args = qkv(2, 70, 16)
    assert_close(trained(softfuse.fuse), trained(lambda step: step), **CLOSE)


def test_an_edit_at_a_static_address_is_made_once_and_named():
    count = torch.zeros(())
    torch._dynamo.mark_static_address(count, guard=True)
    with pytest.warns(softfuse.FallbackWarning, match="static address"):
        softfuse.fuse(lambda *args: plain(*args) * count.add_(1))(*qkv(2, 70, 16))
    assert count == 1


@pytest.mark.parametrize("onward", [torch.square, lambda y: plain(y, y, y)], ids=["elementwise", "attention"])
def test_a_returned_result_gets_the_gradient_of_what_follows_it(onward):
    def function(*args):
        return (y := plain(*args)), onward(y)

    def gradient(function):
        y, z = function(*args)
        return torch.autograd.grad(z.square().sum() + y.sum(), y)

    args = leaves(qkv(2, 70, 16))
    assert_close(gradient(softfuse.fuse(function, strict=True)), gradient(function), **CLOSE)


@pytest.mark.parametrize("aliases", [lambda y: (y, y.detach()), lambda y: (y.flatten(), y.transpose(1, 2))])
def test_returned_views_of_a_result_share_their_memory(aliases):
    args = qkv(2, 70, 16)
    first, second = softfuse.fuse(lambda *args: aliases(plain(*args)), strict=True)(*args)
    first.mul_(2)
    assert_close(second, aliases(2 * plain(*args))[1], **CLOSE)


def test_training_with_positions_that_were_made_for_inference():
    with torch.inference_mode():
        at = torch.arange(70)
    assert_agrees(lambda q, k, v: (q @ k.mT).masked_fill(at[:, None] < at, -torch.inf).softmax(-1) @ v, qkv(2, 70, 16))


def test_an_expanded_bias_that_was_made_for_inference_is_saved_as_small_as_it_is():
    with torch.inference_mode():
        bias = torch.randn(80)[10:].expand(2, 70, 70)
    function, args, saved = (lambda q, k, v: (q @ k.mT + bias).softmax(-1) @ v), qkv(2, 70, 16), []
    assert_agrees(function, args, fused := softfuse.fuse(function, strict=True))
    args = leaves(args)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.untyped_storage().nbytes()), print):
        fused(*args)
    assert max(saved) == args[0].nbytes


def test_counting_flops_runs_unfused_only_for_that_call():
    fused, args = softfuse.fuse(plain), qkv(2, 70, 16)
    with FlopCounterMode(display=False) as counter, pytest.warns(softfuse.FallbackWarning, match="TorchDispatchMode"):
        fused(*args)
    calls = RegionCall.calls
    fused(*args)
    assert (counter.get_total_flops(), RegionCall.calls) == (2 * 2 * 2 * 70 * 70 * 16, calls + 1)


def test_a_hook_that_is_added_after_the_first_call_runs():
    layer, args = torch.nn.Linear(16, 16), qkv(2, 70, 16)
    fused = softfuse.fuse(lambda *args: layer(plain(*args)), strict=True)
    before = fused(*args)
    layer.register_forward_hook(lambda module, given, result: -result)
    assert_close(fused(*args), -before)


class Attention(torch.nn.Module):
    def forward(self, x):
        return plain(x, x, x)


def in_segments(x):
    return checkpoint_sequential([Attention(), Attention()], 2, x, use_reentrant=False)


def sampled(x):
    for _ in range(2):
        x = plain(x, x, x)
        x = (x @ x.mT).softmax(-1) @ x
        torch._dynamo.graph_break()
    return x


@pytest.mark.parametrize(("function", "cause"), [(in_segments, "checkpoint_sequential"), (sampled, "and a softmax")])
def test_skipped_attention_is_reported_though_other_attention_is_fused(function, cause):
    with pytest.raises(softfuse.FusionError, match=cause):
        softfuse.fuse(function, strict=True)(torch.randn(2, 70, 16, requires_grad=True))


def test_a_loop_that_only_samples_from_fused_attention_gives_no_warning():
    def function(x):
        for _ in range(2):
            x = (plain(x, x, x) @ torch.eye(16).to(x)).softmax(-1)
            torch._dynamo.graph_break()
        return x

    assert_agrees(function, [torch.randn(2, 70, 16)])


def test_attention_of_global_tensors_after_a_break(monkeypatch):
    monkeypatch.setitem(globals(), "POINTS", torch.randn(2, 70, 16))

    def closure():
        print(end="")
        return (POINTS @ POINTS.mT).softmax(-1) @ POINTS  # noqa: F821

    calls = RegionCall.calls
    assert_close(softfuse.fuse(closure, strict=True)(), closure(), **CLOSE)
    assert RegionCall.calls == calls + 1


@pytest.mark.parametrize("invert", [torch.linalg.inv, torch.linalg.cholesky, lambda x: torch.linalg.solve(x, x * x)])
@pytest.mark.thinned(3)
def test_linear_algebra_beside_attention_still_checks_its_result(invert):
    def function(q, k, v, camera):
        return (q @ camera @ (k @ invert(camera)).mT / 8).softmax(-1) @ v

    args = qkv(2, 200, 4)
    assert_fuses(function, (*args, torch.eye(4) + 0.2))
    with pytest.raises(torch.linalg.LinAlgError):
        softfuse.fuse(function, strict=True)(*args, torch.zeros(4, 4))


def test_a_norm_whose_order_changes_is_named():
    def function(x, order):
        return torch.nn.functional.normalize(x @ x.mT, order, -1) @ x

    fused, x = softfuse.fuse(function), torch.randn(2, 200, 8)
    fused(x, 2.0)
    with pytest.warns(softfuse.FallbackWarning, match="whose order changes between calls"):
        torch.testing.assert_close(fused(x, 3.0), function(x, 3.0))


def test_a_skipped_loop_is_reported_whichever_products_it_uses():
    def model(x):
        x = plain(x, x, x)
        for _ in range(2):
            x = torch.baddbmm(x.new_zeros(()), x, x.mT).softmax(-1).bmm(x)
            if x.isnan().any():
                break
        return x

    with pytest.raises(softfuse.FusionError, match="two products and a softmax"):
        softfuse.fuse(model, strict=True)(torch.randn(1, 200, 8))
