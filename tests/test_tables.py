"""The gradient of a table on a GPU. test_triton.py and emulator_checks.py run the compiled kernels."""

import pytest
import torch
from backends import gluon_simulator, in_slices, running_on, tile_interpreter
from table_cases import LOOKUPS, assert_exact, looked_up

import softfuse
from softfuse.ir.axes import Axis
from softfuse.ir.interpret import run_program
from softfuse.ir.nodes import FLOAT, const, index, scatter
from softfuse.ir.program import Program, output_of
from softfuse.plan.hopper import ATOMIC, IN_TURN, OVERLAPPED
from softfuse.plan.tables import copies_of, in_copies
from softfuse.plan.target import GPU

CPU = torch.device("cpu")


def exact_on(backend, function, args, alone=False):
    with running_on(backend):
        assert_exact(function, args, softfuse.fuse(function, strict=True), alone)


@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.thinned(2)
def test_a_pipeline_adds_each_score_once(name):
    exact_on(gluon_simulator(launches := []), *looked_up(name))
    backward = [IN_TURN, IN_TURN] if name == "for_each_query" else [ATOMIC]
    assert [pipeline.skeleton for _, pipeline, _ in launches] == [OVERLAPPED, *backward]


@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.thinned(2)
def test_a_table_alone_and_in_slices(name):
    with in_slices():
        exact_on(gluon_simulator(launches := []), *looked_up(name, 131, 77), alone=True)
    assert launches[-1][1].slices > 1


@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.thinned(2)
def test_portable_tiles_add_each_score_once(name):
    exact_on(tile_interpreter(GPU), *looked_up(name, batch=2))


@pytest.mark.parametrize("name", ["grid", "for_each_query"])
def test_for_the_same_bits_pytorch_fills_the_copies(name):
    function, args = looked_up(name, batch=2)
    with running_on(gluon_simulator()), pytest.warns(softfuse.FallbackWarning, match="atomics"):
        assert_exact(function, args, softfuse.fuse(function, deterministic=True))


@pytest.mark.parametrize(("heads", "length", "copies"), [(11, 128, 11), (33, 256, 66), (8, 2048, 127), (300, 77, 127)])
def test_blocks_are_spread_over_all_copies(heads, length, copies):
    head, i, j, entry = Axis(heads, heads), Axis(length, length, True), Axis(2, 2, True), Axis(1, 1)
    counts = scatter(const(1, FLOAT), [head, i, j], {entry: (index(i) * index(j)).apply("minimum", 0)})
    axis = copies_of(counts, i)
    (each,) = in_copies(counts, i, axis).args
    (found,) = run_program(Program((output_of(each, "counts", ((axis,), (entry,)), FLOAT),)), {}, {}, CPU)
    assert len(found) == copies and found.min() > 0 and found.max() <= 2 * found.min()


def test_columns_that_blocks_share_out():
    exact_on(gluon_simulator(), *looked_up("kinds", 2100, 77))


def test_the_copies_follow_the_length():
    function, _ = looked_up("grid")
    with running_on(gluon_simulator()):
        fused = softfuse.fuse(function, strict=True)
        for batch, rows, columns in ((2, 150, 200), (3, 300, 140), (2, 40, 24), (4, 90, 520)):
            assert_exact(function, looked_up("grid", rows, columns, batch=batch)[1], fused)


@pytest.mark.gpu
@pytest.mark.parametrize("gluon", ["0", "1"])
@pytest.mark.parametrize("name", LOOKUPS)
def test_on_a_card(name, gluon, monkeypatch):
    monkeypatch.setenv("SOFTFUSE_HOPPER", gluon)
    function, args = looked_up(name, 700, 900, batch=2)
    assert_exact(function, [x.cuda() for x in args], softfuse.fuse(function, strict=True))
