"""Lets `explain` watch a call."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

_events: contextvars.ContextVar[list[tuple] | None] = contextvars.ContextVar("events", default=None)


def note(*event: Any) -> bool:
    """Whether anyone is watching."""
    events = _events.get()
    if events is not None:
        events.append(event)
    return events is not None


@contextlib.contextmanager
def watching() -> Iterator[list[tuple]]:
    events: list[tuple] = []
    token = _events.set(events)
    try:
        yield events
    finally:
        _events.reset(token)
