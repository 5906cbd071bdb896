"""Which statements a GPU runs for one score at a time."""

import torch

from softfuse.ir.axes import Axis
from softfuse.ir.nodes import FLOAT, INT, Buffer, cast, index, load, make, var
from softfuse.tile.chains import Chain, in_chains
from softfuse.tile.statements import Let, Store

ROWS, COLUMNS = Axis(256, 256, long=True), Axis(256, 256, long=True)
s, a, b, c = (var(name, (ROWS, COLUMNS), FLOAT) for name in "sabc")
row, other = (var(name, (ROWS,), FLOAT) for name in ("row", "other"))
PLACE = load(Buffer("x", (256,), torch.float32), [index(ROWS)])


def order(*body):
    return [[*map(body.index, x.lets)] if isinstance(x, Chain) else body.index(x) for x in in_chains(body)]


def test_short_formulas_stay_as_they_are():
    assert order(Let(a, s * s), Let(row, PLACE), Let(b, (a - row).apply("exp2"))) == [0, 1, 2]


def test_a_routine_or_two_shared_values_make_a_chain():
    assert order(Let(a, s.apply("erf"))) == [[0]]
    assert order(Let(a, s * 2 + s), Let(b, a * 2 + a)) == [[0, 1]]


def test_what_a_link_needs_goes_ahead_and_what_needs_a_link_behind():
    body = Let(a, s.apply("erf")), Store(PLACE, a), Let(row, other * 2), Let(b, a * row), Let(other, row + 1)
    assert order(*body) == [2, [0, 3], 1, 4]


def test_a_variable_that_changes_ends_a_chain():
    assert order(Let(a, (s - row).apply("erf")), Let(row, other * 2), Let(b, (a - row).apply("erf"))) == [[0], 1, [2]]


def test_no_load_passes_a_store():
    assert order(Let(a, s.apply("erf")), Store(PLACE, other), Let(row, PLACE), Let(b, a * row)) == [[0], 1, 2, 3]


def test_a_sum_takes_its_terms_before_the_next_link():
    total = make("sum", (a,), FLOAT, frozenset({COLUMNS}))
    assert order(Let(a, s.apply("erf")), Let(row, total), Let(c, a.apply("erf"))) == [[0], 1, [2]]


def test_a_subscript_is_not_found_with_the_scores():
    at = var("at", (ROWS, COLUMNS), INT)
    body = Let(a, s.apply("erf")), Let(at, cast(c.apply("log1p"), INT)), Let(b, load(PLACE.attr, [at]))
    assert order(*body) == [[0], [1], 2]
