"""Run by test_distributed.py under torchrun. Every rank makes the same inputs, and checks the whole result."""

import contextlib
import datetime
import gc
import os
import sys
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from oracle import is_float, leaves, step
from programs import PROGRAMS, Shape, causal, positions, scores
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import softfuse
from softfuse.distributed.mesh import Mesh
from softfuse.errors import Unavailable
from softfuse.observe.measure import peak_bytes
from softfuse.runtime.sweeps import SweepRunner

NAMED = ["causal", "sliding_window", "documents", "relative_bias", "sinks", "differential", "with_statistics"]


def largest_scores(q, k):
    """Balancing the mask moves some blocks to another rank in one pass only."""
    return (q @ k.mT * 0.3).tril().amax(-1)


def inputs(name, length, heads=2):
    torch.manual_seed(0)
    return PROGRAMS[name].inputs(Shape(2, heads, length, 16))


def along(mesh, args, *sizes):
    """Sharded along the last dimension that has each size, as far as there is one."""

    def placement(x, size):
        return next((Shard(dim) for dim in reversed(range(x.ndim)) if x.shape[dim] == size), Replicate())

    return [
        distribute_tensor(x.detach(), mesh, [placement(x, size) for size in sizes], src_data_rank=None).requires_grad_(
            is_float(x)
        )
        if isinstance(x, torch.Tensor)
        else x
        for x in args
    ]


def agrees(function, args, shards, strict=True):
    fused = softfuse.fuse(function, strict=strict)

    def whole(*given):
        result = fused(*given)
        return tuple(x.full_tensor() for x in (result if isinstance(result, tuple) else (result,)))

    outputs, gradients = step(whole, shards)
    for gradient, x in zip(gradients, filter(is_float, shards), strict=True):
        assert gradient.placements == x.placements or gradient.placements[0].is_partial()
    assert_close((outputs, [x.full_tensor() for x in gradients]), step(function, leaves(args)), atol=2e-4, rtol=2e-4)


@contextlib.contextmanager
def peers():
    """The ranks that this one receives from."""
    found, start = set(), Mesh.start

    def noting(self, moves, mesh_dim):
        found.update(peer for op, _, peer in moves if op is dist.irecv)
        return start(self, moves, mesh_dim)

    with mock.patch.object(Mesh, "start", noting):
        yield found


def values(mesh):
    for name in NAMED[:1] + NAMED[1 + (mesh.size() > 2) :: 2]:  # the first on any mesh, and each other on one
        args = inputs(name, 203)  # the last shard is shorter
        agrees(PROGRAMS[name].fn, args, along(mesh, args, 203))
    function, args = PROGRAMS["linear_cross_entropy"].fn, inputs("linear_cross_entropy", 35)
    tokens, words = (along(mesh, args, len(x)) for x in args[:2])
    for shards in (tokens, words, [tokens[0], words[1], tokens[2]]):
        agrees(function, args, shards)
    with pytest.raises(IndexError, match="out of range"):
        softfuse.fuse(function)(*tokens[:2], torch.full((70,), 10**6))


def heads_need_no_communication(mesh):
    args = inputs("causal", 50, heads=12)
    shards, refuse = along(mesh, args, 12), mock.Mock(side_effect=AssertionError)
    with mock.patch.multiple(Mesh, start=refuse, summed=refuse, gathered=refuse, agrees=refuse):
        agrees(causal, args, shards)
        agrees(largest_scores, args[:2], shards[:2])
        assert softfuse.fuse(causal)(*shards).placements == (Shard(1),)


def dead_shards_stay_at_home(mesh):
    rank, (q, k, v) = mesh.get_local_rank(), along(mesh, inputs("causal", 256), 256)
    with peers() as found:
        softfuse.fuse(PROGRAMS["sliding_window"].fn)(q, k, v, 9).sum().backward()
    assert found <= {rank - 1, rank + 1} and found
    ids = torch.arange(256).expand(2, -1) // (256 // mesh.size())
    with peers() as found:
        softfuse.fuse(PROGRAMS["documents"].fn)(q, k, v, *along(mesh, [ids], 256)).sum().backward()
    assert not found


def an_argmax_does_without_dead_blocks(mesh):
    """The first rows are empty, and so is the first block of every other."""

    def function(q, k):
        i, j = positions(s := scores(q, k))
        return s.masked_fill((j > i) | (j < 50), -torch.inf).max(-1)

    args = inputs("causal", 90)[:2]
    agrees(function, args, along(mesh, args, 90))


def what_cannot_be_split_is_gathered(mesh):
    def function(q, k, v):
        return (scores(q, k).cumsum(-1) / 9).softmax(-1) @ v

    args = inputs("causal", 90)
    with pytest.warns(softfuse.FallbackWarning, match="running sum.*gathers all of `k`, `v`"):
        agrees(function, args, along(mesh, args, 90), strict=False)


def dropout_has_the_same_bits_in_both_passes(mesh):
    def function(q, k, v):
        return F.dropout(scores(q, k).tril().softmax(-1), 0.5) @ v

    q, k, v = along(mesh, inputs("causal", 90), 90)
    torch.manual_seed(mesh.get_local_rank())
    out = softfuse.fuse(function, strict=True)(q, k, v).full_tensor().sum()
    assert_close((torch.autograd.grad(out, v)[0] * v).full_tensor().sum(), out, atol=1e-3, rtol=1e-4)


def ties_stay_whole_when_one_rank_falls_back(mesh):
    args, kernel = inputs("causal", 70)[:2], SweepRunner.kernel
    heads, sequence, whole = (along(mesh, args, size) for size in (2, 70, 0))
    queries = [sequence[0], whole[1]]  # only the backward pass communicates
    for shards, failing in [(heads, "backward"), (queries, "backward"), (sequence, "backward"), (sequence, "forward")]:

        def or_none(self, *given, failing=failing):
            if mesh.get_local_rank() == 1 and self.setting.name.endswith(failing):
                raise Unavailable("has no compiler")
            return kernel(self, *given)

        torch.compiler.reset()  # a region remembers that it fell back
        with mock.patch.object(SweepRunner, "kernel", or_none), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", softfuse.FallbackWarning)
            with mock.patch("softfuse.frontend.backend._machine_faults_reported", set()):
                agrees(largest_scores, args, shards, strict=False)
        assert any("no compiler" in str(x.message) for x in caught) == (mesh.get_local_rank() == 1)


def a_gradient_behind_a_step_is_zero(mesh):
    def function(q, k, v):
        return (q @ k.mT).sign() @ v, (q @ k.mT.detach()).floor().sum(-1)

    def kinds(result, args):
        gradients = torch.autograd.grad(result.sum(), args, retain_graph=True, allow_unused=True)
        return [x if x is None else bool((x.full_tensor() if isinstance(x, DTensor) else x).any()) for x in gradients]

    args = leaves(inputs("causal", 50))
    shards = along(mesh, args, 50)
    for ours, eager in zip(softfuse.fuse(function, strict=True)(*shards), function(*args), strict=True):
        assert kinds(ours.full_tensor(), shards) == kinds(eager, args)


def the_graph_behind_a_detached_input_is_left_alone(mesh):
    q, k, v = along(mesh, inputs("causal", 50), 50)
    x = v.exp()
    softfuse.fuse(lambda q, k, x: (q @ k.mT) @ x.detach(), strict=True)(q, k, x).full_tensor().sum().backward()
    assert v.grad is None
    x.full_tensor().sum().backward()
    assert_close(v.grad.full_tensor(), x.full_tensor())


def heads_and_sequence_on_a_mesh_of_two_dimensions(mesh):
    args = inputs("sinks", 90, heads=6)
    agrees(PROGRAMS["sinks"].fn, args, along(init_device_mesh("cpu", (2, mesh.size() // 2)), args, 6, 90))


def a_whole_layer(mesh):
    def function(x, weight):
        kept.append(x)
        return causal(*(x @ weight).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4))

    torch.manual_seed(0)
    args, kept = (torch.randn(2, 90, 16), torch.randn(16, 48) / 4), []
    try:
        torch.matmul(*along(mesh, args, 90))
    except RuntimeError:  # PyTorch 2.11 cannot flatten a batch and a sharded sequence
        with pytest.warns(softfuse.FallbackWarning, match="DTensor has no rule"):
            agrees(function, args, along(mesh, args, 90), strict=False)
    else:
        agrees(function, args, along(mesh, args, 90))
    assert_close(kept[0].full_tensor(), args[0])
    with pytest.raises(softfuse.FusionError, match="edits an argument"):
        softfuse.fuse(lambda x: x.mul_(2))(along(mesh, args, 90)[0].detach())


def memory(mesh):
    length = 2048
    shards, fused = along(mesh, inputs("causal", length), length), softfuse.fuse(causal, strict=True)

    def work():
        out = fused(*shards)
        torch.autograd.grad(out, shards, out.detach())

    work()
    shares = peak_bytes(work, "cpu") / shards[0].to_local().nbytes
    print(f"peak memory: {shares:.1f} shards of the queries")
    assert shares < 14


def unequal_shapes(mesh):
    local = torch.randn(3, 2, 2, 40 + mesh.get_local_rank(), 16)
    with pytest.raises(RuntimeError, match="ranks disagree"):
        softfuse.fuse(causal)(*(DTensor.from_local(x, mesh, [Shard(2)]) for x in local))


def a_rank_that_stops(mesh):
    """The last check, since the group is of no use afterwards."""
    group = dist.new_group(timeout=datetime.timedelta(seconds=2))
    mesh = type(mesh).from_group(group, "cpu")
    shards, start = along(mesh, inputs("causal", 203), 203), Mesh.start

    def stopping(self, moves, mesh_dim):
        if mesh.get_local_rank() == 0:
            time.sleep(4 if mesh.size() == 2 else 0)  # silent, or dead at once
            os._exit(0)
        return start(self, moves, mesh_dim)

    with (
        mock.patch.object(Mesh, "start", stopping),
        pytest.raises(RuntimeError, match=r"(?i)timed out|closed|reset|pipe"),
    ):
        softfuse.fuse(causal)(*shards).full_tensor().sum().item()


ON_TWO = [heads_need_no_communication, what_cannot_be_split_is_gathered, a_whole_layer, unequal_shapes]
ON_TWO += [ties_stay_whole_when_one_rank_falls_back, a_gradient_behind_a_step_is_zero]
ON_TWO += [the_graph_behind_a_detached_input_is_left_alone, dropout_has_the_same_bits_in_both_passes]
ON_TWO += [an_argmax_does_without_dead_blocks]
ON_MORE = [dead_shards_stay_at_home, heads_and_sequence_on_a_mesh_of_two_dimensions, memory]
ALWAYS = [values, a_rank_that_stops]

if __name__ == "__main__":
    gc.freeze()
    warnings.simplefilter("error", softfuse.FallbackWarning)
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=300))
    world = init_device_mesh("cpu", (dist.get_world_size(),))
    for check in (
        map(globals().get, sys.argv[1:]) if sys.argv[1:] else (ON_TWO if world.size() == 2 else ON_MORE) + ALWAYS
    ):
        check(world)
        print("passed", check.__name__, flush=True)
    os._exit(0)
