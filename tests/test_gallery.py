"""Each variant of the gallery fuses as it is written, and agrees with eager in its outputs and gradients."""

import gallery
import pytest
from oracle import assert_fuses


@pytest.mark.parametrize("variant", gallery.GALLERY)
@pytest.mark.thinned(4)
def test_the_variant_fuses_and_agrees(variant):
    # The largest decay of each row is a region of its own.
    assert_fuses(variant, gallery.GALLERY[variant](), regions=2 if variant is gallery.mlstm else 1)
