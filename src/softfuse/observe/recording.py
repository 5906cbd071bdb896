"""Lets a call be watched."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

_events: contextvars.ContextVar[list[tuple] | None] = contextvars.ContextVar("events", default=None)


_observing = contextvars.ContextVar("observing", default=False)


def is_observing() -> bool:
    """Fused functions then run as they were written, since their caller compiles them in its own way, or not at all."""
    return _observing.get()


@contextlib.contextmanager
def observing() -> Iterator[None]:
    token = _observing.set(True)
    try:
        yield
    finally:
        _observing.reset(token)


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
