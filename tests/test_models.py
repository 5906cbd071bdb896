"""Whole models: Inductor around the regions, an outer torch.compile, checkpoints and DDP."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from backends import Chunks, running_on
from blocks import Block, gradients
from oracle import assert_agrees, assert_fuses, calls_of, leaves, qkv
from programs import PROGRAMS, Shape, causal
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import softfuse
from softfuse.frontend import capture
from softfuse.frontend.call import RegionCall
from softfuse.observe.measure import peak_bytes


def operators_in(work):
    with torch.profiler.profile() as profile:
        work()
    return {event.name for event in profile.events()}


def test_inductor_takes_the_rest_and_lengths_compile_twice():
    model = Block()
    compiled = torch.compile(model, backend="softfuse", options={"strict": True})
    for length in (70, 90):
        compiled(torch.randn(2, length, 32))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = torch.randn(2, 131, 32)
        torch.testing.assert_close(gradients(compiled, x), gradients(model, x))
        names = operators_in(lambda: compiled(x))
    assert "softfuse::run" in names
    assert not names & {"aten::bmm", "aten::gelu"}


def test_inductor_takes_the_rest_when_scores_use_floats_and_flags_that_follow_from_sizes():
    def function(q, k, v):
        sharpened = (q @ k.mT * (k.shape[-2] > 45) / q.shape[-1] ** 0.5).softmax(-1) @ v
        return sharpened.sin()

    compiled = torch.compile(function, backend="softfuse", dynamic=True, options={"strict": True})
    for args in (qkv(2, 3, 40, 16), qkv(2, 3, 51, 24)):
        assert_agrees(function, args, compiled)
    names = operators_in(lambda: compiled(*(x.requires_grad_() for x in args)))
    assert "softfuse::run" in names and not names & {"aten::bmm", "aten::sin"}


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_fused_function_stays_fused_in_an_outer_compile(backend):
    inner = softfuse.fuse(causal, strict=True)

    def outer(attend):
        return lambda q, k, v: attend(q.sin(), k, v).cos()

    compiled, args = torch.compile(outer(inner), backend=backend, fullgraph=True), qkv(2, 2, 70, 16)
    assert_agrees(outer(causal), args, compiled)
    names = operators_in(lambda: compiled(*(x.requires_grad_() for x in args)))
    assert "softfuse::run" in names and "aten::bmm" not in names


def test_an_outer_compile_fuses_only_what_was_asked_for():
    inner, args = softfuse.fuse(causal), qkv(2, 2, 70, 16)
    compiled = torch.compile(lambda q, k, v: causal(inner(q, k, v), k, v), backend="eager")
    before = RegionCall.calls
    torch.testing.assert_close(compiled(*args), causal(causal(*args), *args[1:]))
    assert RegionCall.calls == before + 1


def test_a_graph_break_inside_an_outer_compile_does_not_lose_the_region():
    @softfuse.fuse
    def inner(q, k, v):
        q = q + 1
        torch._dynamo.graph_break()
        return causal(q, k, v)

    before = RegionCall.calls
    torch.compile(lambda *args: inner(*args) * 2, backend="eager")(*qkv(2, 2, 70, 16))
    assert RegionCall.calls == before + 1


class Checkpointed(nn.Sequential):
    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False)
        return x


def test_checkpointed_layers_are_fused_and_stay_checkpointed():
    blocks, x = [Block() for _ in range(4)], torch.randn(8, 256, 32)
    model, saved = Checkpointed(*blocks), []
    assert len(calls_of(model, x)) == 4
    for fused in (softfuse.fuse(model, strict=True), softfuse.fuse(nn.Sequential(*blocks), strict=True)):
        torch.testing.assert_close(gradients(fused, x), gradients(model, x))
        saved.append([])
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved[-1].append(tensor.shape), lambda _: None):
            fused(x)
    checkpointed, plain = (sum(shape[:1] == x.shape[:1] for shape in shapes) for shapes in saved)
    assert checkpointed == 4 < plain


def test_equal_layers_share_one_derivation():
    variants = [variant for variant, _, _ in calls_of(nn.Sequential(Block(), Block(), Block()), torch.randn(2, 70, 32))]
    assert len(variants) == 3 and len(set(variants)) == 1


def test_decoding_does_not_copy_grouped_keys():
    function, args = PROGRAMS["decode"].fn, PROGRAMS["decode"].inputs(Shape(2, 8, 40, 16))
    ((_, tensors, _),) = calls_of(function, *args)
    assert {x.data_ptr() for x in args[1:3]} <= {x.data_ptr() for x in tensors}


@pytest.mark.parametrize("key_heads", [2, 8])
def test_decoding_over_the_filled_part_of_a_cache_fuses_though_it_starts_short(key_heads):
    def decode(q, k, v, filled):
        return F.scaled_dot_product_attention(q, k[:, :, :filled], v[:, :, :filled], enable_gqa=True)

    fused, args = softfuse.fuse(decode, strict=True), (torch.randn(1, 8, 1, 16), *qkv(1, key_heads, 300, 16)[:2])
    with running_on(Chunks):
        for filled in (5, 6, 200):
            before = RegionCall.calls
            assert_agrees(decode, (*args, filled), fused)
    assert RegionCall.calls == before + 1


def test_ddp(tmp_path):
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        model, x = Block(), torch.randn(2, 70, 32)
        _, expected = gradients(model, x)
        nn.parallel.DistributedDataParallel(softfuse.fuse(model, strict=True))(x).square().mean().backward()
        torch.testing.assert_close(tuple(p.grad for p in model.parameters()), expected)
    finally:
        dist.destroy_process_group()


def test_fsdp2(tmp_path):
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        model, x, mesh = nn.Sequential(Block(), Block()), torch.randn(2, 70, 32), init_device_mesh("cpu", (1,))
        _, expected = gradients(model, x)
        model = nn.Sequential(*(fully_shard(softfuse.fuse(block, strict=True), mesh=mesh) for block in model))
        before = RegionCall.calls
        fully_shard(model, mesh=mesh)(x).square().mean().backward()
        assert RegionCall.calls == before + 2
        torch.testing.assert_close(tuple(p.grad.full_tensor() for p in model.parameters()), expected)
    finally:
        dist.destroy_process_group()


def masked_layers(q, k, v, keep):
    mask = torch.where(keep[:, None, None, :] & torch.ones(70, 70, dtype=torch.bool).tril(), 0, -1e9)

    def layer(q, mask):
        return F.dropout((q @ k.mT + mask).softmax(-1), 0.3) @ v

    for _ in range(2):
        q = checkpoint(layer, q, mask, use_reentrant=False)
    return q


@pytest.mark.parametrize("backend", ["fuse", "softfuse"])
def test_checkpoints_recompute_the_mask_and_the_same_dropout(backend):
    args = (*leaves(qkv(2, 2, 70, 16)), torch.rand(2, 70) > 0.1)
    fused = softfuse.fuse(masked_layers) if backend == "fuse" else torch.compile(masked_layers, backend=backend)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        out = fused(*args)
    assert all(shape.count(70) < 2 and shape != (2, 2, 70) for shape in saved)
    direction = torch.randn_like(out)

    def moved(step):
        torch.set_rng_state(state)
        return fused((args[0] + step * direction).detach().requires_grad_(), *args[1:]).double().sum()

    state = torch.get_rng_state()
    (slope,) = torch.autograd.grad(fused(*args).sum(), args[0])
    assert (moved(1e-3) - moved(-1e-3)).item() / 2e-3 == pytest.approx((slope * direction).sum().item(), rel=0.02)


def test_a_checkpoint_that_dynamo_skips_is_reported():
    seen = []

    def layer(q, k, v):
        seen.append(None)
        return causal(q, k, v)

    def model(q, k, v):
        return checkpoint(layer, q + 1, k, v, use_reentrant=False) + 1

    args = leaves(qkv(2, 2, 70, 16))
    with pytest.raises(softfuse.FusionError, match="activation checkpoint"):
        torch.compile(model, backend="softfuse", options={"strict": True})(*args)
    assert len(calls_of(model, *args)) == 1


def test_equal_layers_are_traced_once_and_keep_their_own_weights():
    model, x = nn.Sequential(*(Block() for _ in range(4))), torch.randn(2, 70, 32)
    model[2].requires_grad_(False)
    with mock.patch.object(capture, "_trace", wraps=capture._trace) as trace:
        torch.testing.assert_close(softfuse.fuse(model, strict=True)(x), model(x))
    assert trace.call_count == 2


@pytest.mark.parametrize("by_index", [True, False])
def test_a_static_cache_is_written_in_place(by_index):
    def step(q, k, v, keys, values, at):
        if by_index:
            keys.index_copy_(2, at, k)
            values[:, :, at] = v
        else:
            keys.scatter_(2, at[:, None].expand_as(k), k)
            values[:, :, 90:93] = v
        return (q @ keys.mT).masked_fill(torch.arange(200) > at[:, None], -torch.inf).softmax(-1) @ values

    args, caches, at = qkv(2, 2, 3, 16), [torch.randn(2, 2, 200, 16) for _ in range(2)], torch.arange(90, 93)
    fused, copies = softfuse.fuse(step, strict=True), [x.clone() for x in caches]
    with torch.no_grad():
        torch.testing.assert_close(fused(*args, *caches, at), step(*args, *copies, at))
        torch.testing.assert_close(caches, copies)
        assert peak_bytes(lambda: fused(*args, *caches, at), "cpu") < 2 * caches[0].nbytes


@pytest.mark.gpu
def test_cuda_graphs():
    model = Block().cuda()
    compiled = torch.compile(model, backend="softfuse", mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(2, 70, 32, device="cuda")
        torch.testing.assert_close(gradients(compiled, x), gradients(model, x), atol=1e-4, rtol=1e-3)


def test_a_projection_of_strided_tokens_has_one_gradient_and_not_one_for_each_token():
    layer, x = torch.nn.MultiheadAttention(64, 2, batch_first=True), torch.randn(2, 200, 64)

    def train(function):
        return torch.autograd.grad(function(x, x, x, need_weights=False)[0].square().sum(), [*layer.parameters()])

    fused = softfuse.fuse(layer, strict=True)
    torch.testing.assert_close(train(fused), train(layer), rtol=1e-4, atol=1e-4)
    assert peak_bytes(lambda: train(fused), "cpu") < 200 * layer.in_proj_weight.nbytes / 2


def encoder(**options):
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True, **options), 2)


def test_a_stock_encoder_with_a_mask():
    model, x, mask = encoder(), torch.randn(2, 70, 32), nn.Transformer.generate_square_subsequent_mask(70)
    with running_on(Chunks):
        assert len(calls_of(model, x, mask)) == 2
        assert_agrees(lambda x: model(x.float(), mask), [x])


@pytest.mark.filterwarnings("ignore:Support for mismatched")
def test_a_stock_encoder_with_masks_of_two_types():
    model, x, mask = encoder(), torch.randn(2, 70, 32), nn.Transformer.generate_square_subsequent_mask(70)
    padding = torch.arange(70) >= torch.tensor([[70], [50]])
    with running_on(Chunks):
        assert len(calls_of(model, x, mask, padding)) == 2
        assert_agrees(lambda x: model(x.float(), mask, padding), [x])


def test_a_layer_of_the_users_keeps_the_hint_of_a_causal_mask():
    class Layer(nn.TransformerEncoderLayer):
        def _sa_block(self, x, attn_mask, key_padding_mask, is_causal=False):
            return F.scaled_dot_product_attention(x, x, x, is_causal=is_causal)

    model = nn.TransformerEncoder(Layer(32, 4, 64, 0.0, batch_first=True), 2)
    x, mask = torch.randn(2, 70, 32), nn.Transformer.generate_square_subsequent_mask(70)
    with running_on(Chunks):
        torch.testing.assert_close(softfuse.fuse(model, strict=True)(x, mask), model(x, mask))
        assert len(calls_of(model, x, mask)) == 2


def test_other_backends_keep_the_hint_of_a_causal_mask():
    model, mask = encoder(), nn.Transformer.generate_square_subsequent_mask(70)
    with pytest.raises(torch._dynamo.exc.TorchDynamoException, match=r"(?i)data.dependent|item"):
        torch.compile(lambda x: model(x, mask), backend="eager", fullgraph=True)(torch.randn(2, 70, 32))


def test_the_fast_path_for_inference_is_reported(monkeypatch):
    model, x = encoder().eval(), torch.randn(2, 70, 32)
    with running_on(Chunks), torch.no_grad():
        with pytest.warns(softfuse.FallbackWarning, match="set_fastpath_enabled"):
            torch.testing.assert_close(softfuse.fuse(model)(x), model(x))
        fused = softfuse.fuse(model)
        with pytest.warns(softfuse.FallbackWarning, match="set_fastpath_enabled"):
            torch.compile(lambda x: fused(x * 2), backend="eager")(x)
        monkeypatch.setattr(torch.backends.mha, "_is_fastpath_enabled", False)
        assert len(calls_of(model, x)) == 2


def relu_after_a_break(x):
    torch._dynamo.graph_break()
    return x.relu()


@pytest.mark.parametrize("before", [nn.Identity, nn.Tanh])
def test_a_break_within_a_stock_layer_is_reported_once(before):
    with pytest.warns(softfuse.FallbackWarning, match="inside torch.nn") as caught:
        softfuse.fuse(nn.Sequential(before(), encoder(activation=relu_after_a_break)))(torch.randn(2, 70, 32))
    assert sum(x.category is softfuse.FallbackWarning for x in caught) == 1


@pytest.mark.parametrize(
    "strictly", [softfuse.fuse(strict=True), torch.compile(backend="softfuse", options={"strict": True})]
)
def test_a_break_within_a_stock_layer_raises_at_each_call_though_others_fuse(strictly):
    whole, broken = encoder(), encoder(activation=relu_after_a_break)
    with running_on(Chunks):
        fused = strictly(lambda x: broken(whole(x)))
        for _ in range(2):
            with pytest.raises(softfuse.FusionError, match=r"inside torch\.nn"):
                fused(torch.randn(2, 70, 32))


@pytest.mark.parametrize("as_module", [False, True])
def test_a_causal_flag_may_follow_from_the_length(as_module):
    def attend(q, k, v):
        n = q.shape[1]
        if not as_module:
            return F.scaled_dot_product_attention(q, k, v, is_causal=n > 60)
        mask = torch.ones(n, n, dtype=torch.bool).triu(1)
        return layer(q, k, v, need_weights=False, attn_mask=mask, is_causal=n > 60)[0]

    layer, fused = nn.MultiheadAttention(16, 2, batch_first=True), softfuse.fuse(attend, strict=True)
    with running_on(Chunks):
        for n in (70, 90, 50):
            args, before = qkv(2, n, 16), RegionCall.calls
            torch.testing.assert_close(fused(*args), attend(*args))
            assert RegionCall.calls == before + 1


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_attention_within_the_older_choice_of_backends():
    def layers(x):
        for _ in range(2):
            with torch.backends.cuda.sdp_kernel(enable_mem_efficient=False):
                x = F.scaled_dot_product_attention(x, x, x)
        return x

    with running_on(Chunks):
        assert_fuses(layers, [torch.randn(2, 2, 70, 16)], regions=2)
    assert torch.backends.cuda.mem_efficient_sdp_enabled()
