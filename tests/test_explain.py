"""`explain`, and the other ways to see what is going on: profiles, logs, the switch and the command line."""

import io
import logging
import math
import subprocess
import sys
import time
from html.parser import HTMLParser
from unittest import mock

import pytest
import torch
from blocks import Block
from oracle import leaves, qkv
from programs import causal, stick_breaking
from torch import nn

import softfuse
from softfuse.__main__ import main
from softfuse.frontend.call import RegionCall
from softfuse.runtime import progress, toolchain


def windowed(q, k, v):
    q = q * 0.25
    at = torch.arange(q.shape[-2], device=q.device)
    far = (at[:, None] - at).abs() > 64
    weights = (q @ k.mT).masked_fill(far, -math.inf).softmax(-1)  # </pre><script>alert(1)</script>
    return weights @ v


@pytest.fixture
def no_kernels():
    with mock.patch.object(toolchain, "load") as load:
        yield
    assert not load.called


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_function(device, no_kernels):
    explanation = softfuse.explain(windowed, *leaves(qkv(2, 4, 512, 16), device=device))
    assert explanation.bytes_not_stored == 3 * (2 * 4 * 512 * 512 * 4)  # product, fill, softmax
    text = str(explanation)
    for part in ("Forward sweep 1 of 1", "pivot' = maximum(pivot, ", "exp(pivot - pivot')", "weights[a, b, i, j] ="):
        assert part in text
    assert f"{22 / 64:.0%} of 64 x 64 tiles" in text and "Back end: " in text and "Backward sweep" in text
    marked = [line.split("|")[1].split()[0] for line in text.splitlines() if " |     " in line]
    assert marked == ["at", "far", "weights", "return"]
    assert len(explanation.kernels) == 2


def test_a_sweep_in_pytorch_shows_the_kernel_that_writes_its_scores(no_kernels):
    def function(q, k, v):
        s = (q @ k.mT).masked_fill(torch.ones(200, 200).bool().triu(1), -math.inf)
        return s.masked_fill(s < s.sort(-1).values[..., -3, None], -math.inf).softmax(-1) @ v

    explanation = softfuse.explain(function, *leaves(qkv(2, 200, 16)))
    text = " ".join(str(explanation).split())
    assert "Back end: PyTorch, on bounded chunks of rows. Their scores come from C++" in text
    assert "Its source is kernels[0]" in text and "tiles are live" in text


def test_a_region_that_must_run_wholly_in_pytorch_shows_no_kernel(no_kernels):
    def function(q, k, v):
        s = (q @ k.mT).masked_fill(torch.ones(200, 200).bool().triu(1), -math.inf)
        return (s.exp() * (s.exp() >= s.sort(-1).values[..., -3, None].exp())) @ v

    explanation = softfuse.explain(function, *leaves(qkv(2, 200, 16)))
    text = " ".join(str(explanation).split())
    assert "all of it must round the scores alike" in text and "tiles are live" not in text
    assert not explanation.kernels


def test_a_printed_kernel_is_a_whole_file():
    (kernel,) = softfuse.explain(causal, *qkv(2, 70, 16)).kernels
    subprocess.run(
        [*toolchain.compiler(), "-std=c++17", "-w", "-fsyntax-only", "-xc++", "-"], input=kernel.encode(), check=True
    )


def test_a_million_tokens_on_the_meta_device(no_kernels):
    explanation = softfuse.explain(causal, *torch.empty(3, 1, 8, 2**20, 64, device="meta"))
    assert explanation.bytes_not_stored == 4 * 8 * 2**40 * 4 and "50% of" in str(explanation)


def test_layers_have_their_paths_and_nothing_changes(no_kernels):
    model = nn.Sequential(Block(), nn.BatchNorm1d(128), nn.Sequential(Block()))
    explanation = softfuse.explain(model, torch.randn(2, 128, 32))
    assert [region.partition(":")[0] for region in explanation.regions] == ["0", "2.0"]
    assert "Regions 1, 2: 0, 2.0" in str(explanation) and "75% of" in str(explanation)
    assert not model[1].running_mean.any()
    assert "depends on the data in `visible`" in str(
        softfuse.explain(model.to("meta"), torch.empty(2, 128, 32, device="meta"))
    )


def test_values_are_real_after_a_graph_break(no_kernels):
    def function(q, k, v):
        out = causal(q, k, v)
        return causal(out, k, v) if out.abs().sum() > 0 else out

    assert len(softfuse.explain(function, *qkv(2, 70, 16)).regions) == 2


def test_what_did_not_fuse():
    def function(q, k, v):
        p = (q @ k.mT).softmax(-1)
        return p @ p @ v

    explanation = softfuse.explain(function, *qkv(2, 70, 16))
    (message,) = explanation.unfused
    assert f"test_explain.py:{function.__code__.co_firstlineno + 2}" in message and "two large matrices" in message
    assert "!     return p @ p @ v" in str(explanation) and "What to change: Multiply by" in str(explanation)


def test_text_stays_text_on_the_page(tmp_path):
    class Layer(nn.Module):
        def forward(self, x):
            return windowed(x, x, x)

    class Page(HTMLParser):
        tags, text = (), ""

        def handle_starttag(self, tag, attributes):
            self.tags += (tag, *dict(attributes))

        def handle_data(self, data):
            self.text += data

    model, x, page = nn.Sequential(), torch.randn(2, 200, 16), Page()
    model.add_module("<img src=x>", Layer())
    for report in (softfuse.explain(model, x), softfuse.inspect(model, x)):
        report.save(tmp_path / "page.html")
        page.feed((tmp_path / "page.html").read_text())
    assert "</pre><script>alert(1)</script>" in page.text and "<img src=x>" in page.text
    assert {"script", "img", "link", "src", "href"}.isdisjoint(page.tags) and "void kernel(" in page.text


def test_the_switch_runs_plain_eager(monkeypatch):
    def function(q, k, v):
        was_traced.append(torch.compiler.is_compiling())
        return causal(q, k, v)

    monkeypatch.setenv("SOFTFUSE_DISABLE", "1")
    args, calls, was_traced = qkv(2, 70, 16), RegionCall.calls, []
    for compiled in (softfuse.fuse(function, strict=True), torch.compile(function, backend="softfuse")):
        assert torch.equal(compiled(*args), causal(*args))
    assert was_traced == [False, False] and RegionCall.calls == calls


def test_profiles_and_logs_have_the_users_names(caplog):
    with caplog.at_level(logging.INFO, "softfuse"), torch.profiler.profile() as profile:
        softfuse.fuse(causal)(*leaves(qkv(2, 70, 16))).sum().backward()
        softfuse.fuse(nn.Sequential(Block()))(torch.randn(2, 70, 32))
    names = {event.name for event in profile.events()}
    assert {"softfuse::causal forward", "softfuse::causal backward", "softfuse::Block.forward forward"} <= names
    assert "preparing a kernel for causal backward took" in caplog.text


@pytest.mark.parametrize("is_terminal", [False, True])
def test_slow_work_shows_on_a_terminal_only(is_terminal, monkeypatch):
    stream = mock.Mock(wraps=io.StringIO(), closed=False, isatty=lambda: is_terminal)
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_PATIENCE", 0.01)
    with progress.working_on("building"):
        time.sleep(0.05)
        while is_terminal and not stream.getvalue():
            time.sleep(0.01)
    assert ("softfuse: building (" in stream.getvalue()) == stream.getvalue().endswith("\r\x1b[K") == is_terminal


def test_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SOFTFUSE_CACHE_DIR", str(tmp_path))
    (tmp_path / "thesis.py").write_text("mine")
    assert main(["doctor"]) == 0 and "ok    self-test, cpu" in capsys.readouterr().out
    assert main(["cache"]) == 0 and capsys.readouterr().out.startswith("2 kernels")
    assert main(["cache", "clear"]) == 0 and [x.name for x in tmp_path.iterdir()] == ["thesis.py"]
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert main(["doctor"]) == 1 and "FAIL  C++ compiler" in capsys.readouterr().out


def test_a_statistic_of_each_column_that_is_kept_in_passing():
    def both_ways(q, k):
        return ((s := q @ k.mT).softmax(-1) * s.softmax(-2)).sum(-1)

    assert "Forward sweep 2 of 2" in str(softfuse.explain(both_ways, torch.randn(2, 70, 16), torch.randn(2, 70, 16)))


def test_a_running_sum(no_kernels):
    assert len(softfuse.explain(stick_breaking, *qkv(2, 256, 16)).kernels) == 2
