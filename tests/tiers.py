"""`make test` leaves out the tests that are marked `thorough`: slow ones, beside which a like one stays."""

import pytest


def tiered(cases, thorough):
    """The cases, for `parametrize`, with some of them marked."""
    assert all(x in cases for x in thorough)
    return [
        pytest.param(*x if type(x) is tuple else [x], marks=[pytest.mark.thorough] * (x in thorough)) for x in cases
    ]
