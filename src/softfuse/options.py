"""What the user may ask of a compilation."""

from __future__ import annotations

from typing import NamedTuple


class Options(NamedTuple):
    strict: bool = False
    deterministic: bool = False
    tune: bool = False


DEFAULTS = Options()
