"""The gradient of a table on a GPU. test_triton.py and emulator_checks.py run the compiled kernels."""

import pytest
from backends import gluon_simulator, in_slices, running_on, tile_interpreter
from table_cases import LOOKUPS, assert_exact, looked_up

import softfuse
from softfuse.plan.hopper import ATOMIC, IN_TURN, OVERLAPPED
from softfuse.plan.target import GPU


def exact_on(backend, function, args, alone=False, **options):
    with running_on(backend):
        assert_exact(function, args, softfuse.fuse(function, strict=True, **options), alone)


@pytest.mark.parametrize("name", LOOKUPS)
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


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.thinned(3)
def test_portable_tiles_add_each_score_once(name, deterministic):
    exact_on(tile_interpreter(GPU), *looked_up(name, batch=2), deterministic=deterministic)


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
