import re
import runpy
from pathlib import Path

import demo
import pretrained
import pytest
import run
import torch


def test_the_demo_trains_and_agrees_with_eager(capsys):
    assert demo.main(["--steps", "3", "--context", "128"]) == 0
    assert "loss" in capsys.readouterr().out.lower()


def test_the_table_of_ops_is_current():
    docs = Path(__file__).parent.parent / "docs"
    assert runpy.run_path(str(docs / "make_ops.py"))["page"]() == (docs / "ops.md").read_text()


def test_the_tutorial(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parent.parent / "docs" / "tutorial.md").read_text()
    (tmp_path / "tutorial.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    monkeypatch.setenv("MPLBACKEND", "Agg")
    runpy.run_path(str(tmp_path / "tutorial.py"))
    assert len(re.findall(r"(?m)^(forward|training) .* ms", capsys.readouterr().out)) == 6


def test_the_benchmark_prints_a_table(capsys):
    run.main(["causal", "--length", "128", "--rivals", "eager", "--rounds", "1"])
    assert "| causal" in capsys.readouterr().out


@pytest.mark.parametrize("name", pretrained.MODELS)
def test_pretrained_models(name):
    pytest.importorskip("transformers")
    try:
        model, tokens = pretrained.load(name)
    except OSError:
        pytest.skip("the model cannot be downloaded")
    eager, fused = pretrained.compare(model, tokens)
    torch.testing.assert_close(fused.loss, eager.loss)
    assert (fused.gradient - eager.gradient).norm() <= 2e-4 * eager.gradient.norm()
    assert fused.tokens == eager.tokens


@pytest.mark.thorough
def test_the_benchmark_compiles_in_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("SOFTFUSE_CACHE_DIR", str(tmp_path))
    built = []
    monkeypatch.setattr(run.Contest, "run", lambda *args: built.extend(tmp_path.glob("*.so")) or True)
    assert run.main(["causal", "plain", "--length", "128", "--rivals", "--jobs", "2"]) == 0
    assert len(built) >= 6  # for inference, and both passes of training
