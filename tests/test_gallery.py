"""Each variant of the gallery fuses as it is written, and agrees with eager in its outputs and gradients."""

import gallery
import pytest
from oracle import assert_fuses


@pytest.mark.parametrize("variant", gallery.GALLERY)
@pytest.mark.thinned(2)
def test_the_variant_fuses_and_agrees(variant):
    assert_fuses(variant, gallery.GALLERY[variant]())
