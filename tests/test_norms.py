"""Scores that go through a batch, instance or group norm, as in DeepViT, ResT and axial attention."""

import copy

import pytest
import torch
from backends import gluon_simulator, running_on, tile_interpreter
from oracle import assert_agrees, leaves, qkv, regions_of, step
from torch import nn
from torch.utils.checkpoint import checkpoint

import softfuse
from softfuse.observe.measure import peak_bytes
from softfuse.plan.target import GPU

HEADS = 4
NORMS = {
    "batch": lambda: nn.BatchNorm2d(HEADS, momentum=0.3),
    "batch, evaluated": lambda: nn.BatchNorm2d(HEADS).eval(),
    "batch, not tracked": lambda: nn.BatchNorm2d(HEADS, affine=False, track_running_stats=False),
    "instance": lambda: nn.InstanceNorm2d(HEADS),
    "instance, tracked": lambda: nn.InstanceNorm2d(HEADS, affine=True, track_running_stats=True),
    "groups": lambda: nn.GroupNorm(2, HEADS),
    "one group": lambda: nn.GroupNorm(1, HEADS, eps=0.1),
}


class Attention(nn.Module):
    def __init__(self, norm, is_of_weights=True):
        super().__init__()
        self.norm, self.is_of_weights = NORMS[norm](), is_of_weights
        for x in filter(torch.is_floating_point, self.state_dict().values()):
            x.uniform_(0.5, 2)

    def forward(self, q, k, v):
        s = q @ k.mT / 4
        return (self.norm(s.softmax(-1)) if self.is_of_weights else self.norm(s).softmax(-1)) @ v


def assert_trains_alike(model, compiler, lengths=(70, 70, 90)):
    """With one backward pass for all the calls."""

    def train(module, call):
        results = [call(*args) for args in calls]
        wanted = [*module.parameters(), *(x for args in calls for x in args)]
        return results, torch.autograd.grad(sum(x.square().mean() for x in results), wanted), module.state_dict()

    calls, twin = [leaves(qkv(2, HEADS, length, 16)) for length in lengths], copy.deepcopy(model)
    torch.testing.assert_close(train(twin, compiler(twin)), train(model, model), rtol=1e-3, atol=1e-4)


def strictly(model):
    return softfuse.fuse(model, strict=True)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("is_of_weights", [False, True])
@pytest.mark.thinned(5)
def test_values_gradients_and_running_statistics(norm, is_of_weights):
    assert_trains_alike(Attention(norm, is_of_weights), strictly)


def test_no_score_is_stored():
    fused, args = strictly(Attention("batch")), leaves(qkv(1, HEADS, 1024, 16))
    step(fused, args)
    assert peak_bytes(lambda: step(fused, args), "cpu") < HEADS * 1024**2


@pytest.mark.parametrize("norm", ["batch, not tracked", "instance"])
@pytest.mark.parametrize("is_hopper", [False, True])
@pytest.mark.thinned(3)
def test_as_a_gpu_plans_them(norm, is_hopper):
    with running_on(gluon_simulator([]) if is_hopper else tile_interpreter(GPU)):
        assert_agrees(Attention(norm), qkv(2, HEADS, 140, 16, dtype=torch.bfloat16 if is_hopper else torch.float32))


def test_after_a_call_that_was_too_short_to_fuse():
    assert_trains_alike(Attention("batch"), strictly, lengths=(8, 70))


@pytest.mark.thorough
def test_with_inductor_around_them():
    assert_trains_alike(Attention("batch"), lambda x: torch.compile(x, backend="softfuse"), lengths=(70, 70))


class Layers(nn.ModuleList):
    has_checkpoints = False

    def forward(self, q, k, v):
        for layer in self:
            v = checkpoint(layer, q, k, v, use_reentrant=False) if self.has_checkpoints else layer(q, k, v)
        return v


@pytest.mark.parametrize("has_checkpoints", [False, True])
def test_each_layer_moves_its_own_statistics_once(has_checkpoints):
    def compiler(model):
        model.has_checkpoints = has_checkpoints
        return strictly(model)

    assert_trains_alike(Layers(Attention("instance, tracked", False) for _ in range(3)), compiler, lengths=(70,))


def test_a_norm_that_is_called_twice_falls_back():
    model = Layers([Attention("batch", is_of_weights=False)] * 2)
    with pytest.warns(softfuse.FallbackWarning, match="batch_norm"):
        assert_trains_alike(model, softfuse.fuse, lengths=(70,))


def test_a_norm_of_features_is_left_to_pytorch():
    norm = nn.BatchNorm2d(HEADS)
    (variant,) = regions_of(lambda q, k, v: (norm(q) @ k.mT).softmax(-1) @ v, *leaves(qkv(2, HEADS, 70, 16)))
    assert len(variant.region.inputs) == 3


def test_statistics_that_move_before_the_backward_pass():
    model, args = Attention("batch, evaluated", is_of_weights=False), leaves(qkv(2, HEADS, 70, 16))
    expected = torch.autograd.grad(model(*args).square().sum(), args)
    result = strictly(model)(*args)
    model.train()(*args)
    torch.testing.assert_close(torch.autograd.grad(result.square().sum(), args), expected, rtol=1e-3, atol=1e-4)


def test_an_ensemble_under_vmap():
    def function(q, mean, variance):
        return nn.functional.batch_norm(q @ q.mT, mean, variance, training=True).softmax(-1) @ q

    q = torch.randn(3, 2, HEADS, 70, 16)
    mine, theirs = (1 + torch.zeros(2, 3, HEADS) for _ in range(2))
    found, expected = torch.vmap(strictly(function))(q, *mine), torch.vmap(function)(q, *theirs)
    torch.testing.assert_close((found, mine), (expected, theirs), rtol=1e-3, atol=1e-4)


@pytest.mark.filterwarnings("ignore::softfuse.FallbackWarning")
@pytest.mark.parametrize("norm", ["batch", "groups"])
def test_parameters_of_another_dtype_raise_as_in_eager(norm):
    with pytest.raises(RuntimeError, match="type"):
        softfuse.fuse(Attention(norm).double())(*qkv(2, HEADS, 70, 16))
