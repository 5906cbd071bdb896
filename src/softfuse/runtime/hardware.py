"""Whether the Gluon kernels for Hopper are used. By default they are only once every skeleton has passed on a card."""

from __future__ import annotations

import functools
import json
import os
from importlib import resources
from typing import Any

from softfuse.plan.hopper import SKELETONS

# Gluon is experimental, so only the releases for which the tests compile every skeleton.
TRITONS = ("3.6", "3.9")
RECORD = resources.files(__package__) / "hardware.json"


@functools.cache
def triton_release() -> str | None:
    try:
        import triton
    except ImportError:
        return None
    return ".".join(triton.__version__.split(".")[:2])


def passed(release: str | None) -> dict[str, Any]:
    """The kernels that last passed with this Triton, each with its skeleton and its hash, and the card."""
    return json.loads(RECORD.read_text()).get(release, {"kernels": {}})


def why_not_gluon(capability: int) -> str | None:
    """Completes a sentence that starts with "Gluon is not used because"."""
    choice = os.environ.get("SOFTFUSE_HOPPER", "")
    if capability != 90:
        return "this card is no Hopper"
    if choice == "0":
        return "SOFTFUSE_HOPPER is 0"
    if triton_release() not in TRITONS:
        return f"it needs Triton {' or '.join(TRITONS)}"
    skeletons = {kernel["skeleton"] for kernel in passed(triton_release())["kernels"].values()}
    if not choice and not skeletons.issuperset(SKELETONS):
        return "its kernels have not passed the tests on a card yet. SOFTFUSE_HOPPER=1 turns them on"
    return None
