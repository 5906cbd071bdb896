"""Each variant of the gallery fuses as it is written, and agrees with eager in its outputs and gradients."""

import gallery
import pytest
from oracle import assert_agrees, leaves, regions_of

import softfuse

GAPS = {gallery.fire: "the MLP on all pairs of positions makes a value with more than two long axes"}


def case(variant):
    gap = GAPS.get(variant)
    marks = [pytest.mark.xfail(strict=True, raises=softfuse.FusionError, reason=gap)] if gap else []
    return pytest.param(variant, marks=marks, id=variant.__name__)


@pytest.mark.parametrize("variant", [case(variant) for variant in gallery.GALLERY])
def test_the_variant_fuses_and_agrees(variant):
    args = gallery.GALLERY[variant]()
    assert regions_of(variant, *leaves(args))
    assert_agrees(variant, args)
