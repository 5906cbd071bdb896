"""`verify` and `compare`."""

import math
import re
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from blocks import Block
from oracle import qkv
from programs import PROGRAMS, Shape, causal
from torch import nn

import softfuse
from softfuse.observe import measure
from softfuse.runtime import toolchain

verifying = sys.modules["softfuse.observe.verify"]


@pytest.fixture(params=["whole", "sampled"])
def method(request, monkeypatch):
    if request.param == "sampled":
        monkeypatch.setattr(verifying, "_MOST_BYTES", 0)
    return request.param


@pytest.mark.parametrize("name", ["causal", "relative_bias", "with_statistics", "linear_cross_entropy"])
@pytest.mark.thinned(2)
def test_right_kernels_pass(name, method):
    result = softfuse.verify(PROGRAMS[name].fn, *PROGRAMS[name].inputs(Shape(length=150, dim=32)))
    assert result and result.origin is None, result
    assert ("sampled rows" in str(result)) == (method == "sampled")
    assert any(row.name.endswith(".grad") for row in result.rows)
    assert 0 < max(row.error for row in result.rows) < 1e-5 and 0 < max(row.eager_error for row in result.rows) < 1e-5


@pytest.mark.parametrize("is_backward", [False, True])
def test_a_broken_kernel_is_caught(is_backward, method, monkeypatch):
    def broken(source, *flags, load=toolchain.load):
        return load(source.replace("exp2(", "exp2(1.001f * ") if (" d_" in source) == is_backward else source, *flags)

    monkeypatch.setattr(toolchain, "load", broken)
    result = softfuse.verify(causal, *qkv(2, 2, 150, 32))
    assert not result and "FAIL" in str(result)
    assert [row.ok for row in result.rows] == [is_backward, False, False, False]


def test_a_model_is_left_as_it_was():
    model, x = nn.Sequential(Block(), nn.BatchNorm1d(50), Block()), torch.randn(2, 50, 32)
    state = torch.get_rng_state()
    result = softfuse.verify(model, x)
    assert result, result
    assert {f"{name}.grad" for name, _ in model.named_parameters()} == {row.name for row in result.rows[1:]}
    assert not model[1].running_mean.any() and all(x.grad is None for x in model.parameters())
    assert torch.equal(state, torch.get_rng_state())


def test_casts_in_the_code_do_not_spoil_the_reference():
    def function(q, k, v):
        return (q @ k.mT / 4).float().softmax(-1, dtype=torch.float32).bfloat16() @ v

    result = softfuse.verify(function, *qkv(2, 70, 16, dtype=torch.bfloat16))
    assert result and "eager PyTorch in float64" in str(result)
    assert all(1e-3 < row.eager_error < 2e-2 for row in result.rows)


def test_dropout_is_checked_with_its_own_bits():
    result = softfuse.verify(lambda q, k, v: F.dropout((q @ k.mT / 4).softmax(-1), 0.3) @ v, *qkv(2, 70, 16))
    assert result and "random numbers" in str(result) and len(result.rows) == 4


def line_of(function, offset):
    return function.__code__.co_firstlineno + offset


def test_an_empty_row(method):
    def function(q, k, v, hidden):
        scores = (q @ k.mT).masked_fill(hidden, -math.inf)
        weights = scores.softmax(-1)
        return weights @ v

    hidden = torch.rand(2, 70, 70) < 0.5
    hidden[1, 33] = True
    result = softfuse.verify(function, *qkv(2, 70, 16), hidden)
    assert not result and "from the mask of test_verify.py" in str(result)
    assert result.origin[:4] == ("weights", __file__, line_of(function, 2), (1, 33, 0))


def test_an_overflow_is_named_before_the_nan_that_it_causes():
    def function(q, k, v):
        raised = (q @ k.mT).exp()
        return (raised / raised.sum(-1, keepdim=True)) @ v

    q, k, v = qkv(2, 70, 16)
    q[1, 7, 0], k[..., 0], k[1, 9, 0] = 50, 0, 4
    origin = softfuse.verify(function, q, k, v).origin
    assert origin == ("raised", __file__, line_of(function, 1), (1, 7, 9), math.inf, False)


def test_a_nan_that_is_masked_away_is_not_blamed():
    def function(q, k, v):
        harmless = (q @ k.mT).log()
        return harmless.nan_to_num(0).softmax(-1) @ v

    q, k, v = qkv(2, 70, 16)
    v[1, 2, 3] = math.nan
    origin = softfuse.verify(function, q, k, v).origin
    assert (origin.name, origin.index) == ("v", (1, 2, 3))


def test_a_nan_in_the_backward_pass():
    def function(q, k, v):
        size = (q @ k.mT).abs()
        return size.sqrt().softmax(-1) @ v

    q, k, v = qkv(2, 70, 16)
    k[1, 5] = 0
    result = softfuse.verify(function, q, k, v)
    assert result.origin[:4] == ("size", __file__, line_of(function, 2), (1, 0, 5)) and result.origin.backward
    assert not result and "where its value is 0" in str(result)


def test_the_layer_is_named():
    model = nn.Sequential(Block(), Block(), Block())
    model[1].temperature.data.fill_(math.nan)
    assert softfuse.verify(model, torch.randn(2, 50, 32)).origin.name == "1.temperature"


def test_compare(monkeypatch):
    compiled = sys.modules["softfuse.observe.compare"]
    monkeypatch.setattr(compiled, "_by_inductor", lambda function: torch.compile(function, backend="eager"))
    monkeypatch.setattr(measure, "seconds", lambda work, device: 0.25)
    rows = {row[:2]: row for row in softfuse.compare(causal, *qkv(1, 2, 512, 8)).rows}
    assert len(rows) == 6 and {(row.seconds, row.times_softfuse) for row in rows.values()} == {(0.25, 1)}
    scores = 2 * 512 * 512 * 4
    assert rows["forward", "softfuse"].peak_bytes < rows["training", "softfuse"].peak_bytes < scores / 2
    assert 2 * scores <= rows["forward", "eager"].peak_bytes < rows["training", "eager"].peak_bytes


@pytest.mark.optimised
@pytest.mark.skipif(sys.platform != "linux", reason="memory is bounded on Linux only")
def test_a_rival_that_runs_out_of_memory_is_a_cell(monkeypatch):
    def local(q, k, v):
        at = torch.arange(len(q))
        return (q @ k.mT).masked_fill((at[:, None] - at).abs() > 8, -math.inf).softmax(-1) @ v

    compiled = sys.modules["softfuse.observe.compare"]
    monkeypatch.setattr(compiled, "_by_inductor", lambda function: torch.compile(function, backend="eager"))
    monkeypatch.setattr(measure, "free_bytes", lambda device: 2**31)
    table = str(softfuse.compare(local, *qkv(40_000, 8)))
    assert len(re.findall(r"(eager|torch.compile) +out of memory", table)) == 4
    assert len(re.findall(r"softfuse +[\d.]+ ms +1.00 +[\d.]+ MiB", table)) == 2


def test_a_nan_in_a_masked_place_is_not_blamed_for_another():
    def function(q, k, v):
        distance = torch.arange(70)[:, None] - torch.arange(70)
        bias = (distance + 1.0).log()
        bad = (q @ k.mT + 9).sqrt()
        return (bias + bad).masked_fill(distance < 0, -math.inf).softmax(-1) @ v

    assert softfuse.verify(function, *qkv(2, 70, 16)).origin.name == "bad"


def test_awkward_calls():
    class Counting(nn.Module):
        calls = 1

        def forward(self, q, k, v):
            self.calls += 1
            q *= self.calls
            return SimpleNamespace(out=causal(q, k, v))

    model = Counting()
    result = softfuse.verify(model, *qkv(2, 70, 16))
    assert result and model.calls == 1 and result.rows[0].name == "output.out"
    assert "nothing to check" in str(softfuse.verify(lambda x: None, torch.ones(3)))
    assert not softfuse.verify(lambda q, k, v: (q @ k.mT * 30).exp().sum(-1), *qkv(2, 70, 16)).origin.backward
