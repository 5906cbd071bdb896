import runpy
from pathlib import Path

import demo
import run


def test_the_demo_trains_and_agrees_with_eager(capsys):
    assert demo.main(["--steps", "3", "--context", "128"]) == 0
    assert "loss" in capsys.readouterr().out.lower()


def test_the_table_of_ops_is_current():
    docs = Path(__file__).parent.parent / "docs"
    assert runpy.run_path(str(docs / "make_ops.py"))["page"]() == (docs / "ops.md").read_text()


def test_the_benchmark_prints_a_table(capsys):
    run.main(["causal", "--length", "128", "--rivals", "eager", "--rounds", "1"])
    assert "| causal" in capsys.readouterr().out
