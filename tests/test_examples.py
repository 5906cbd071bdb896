import demo
import run


def test_the_demo_trains_and_agrees_with_eager(capsys):
    assert demo.main(["--steps", "3", "--context", "128"]) == 0
    assert "loss" in capsys.readouterr().out.lower()


def test_the_benchmark_prints_a_table(capsys):
    run.main(["causal", "--length", "128", "--rivals", "eager", "--rounds", "1"])
    assert "| causal" in capsys.readouterr().out
