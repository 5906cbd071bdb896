"""Whole models: Inductor around the regions, an outer torch.compile, checkpoints and DDP."""

import pytest
import torch
import torch.distributed as dist
from blocks import Block, gradients
from oracle import assert_agrees, calls_of, qkv
from programs import PROGRAMS, Shape, causal
from torch import nn
from torch.utils.checkpoint import checkpoint

import softfuse
from softfuse.frontend.call import RegionCall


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


def test_ddp(tmp_path):
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        model, x = Block(), torch.randn(2, 70, 32)
        _, expected = gradients(model, x)
        nn.parallel.DistributedDataParallel(softfuse.fuse(model, strict=True))(x).square().mean().backward()
        torch.testing.assert_close(tuple(p.grad for p in model.parameters()), expected)
    finally:
        dist.destroy_process_group()
