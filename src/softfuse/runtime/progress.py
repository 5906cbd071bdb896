"""Logs slow work, and shows on a terminal that it is going on."""

from __future__ import annotations

import contextlib
import logging
import shutil
import sys
import threading
import time
from collections.abc import Iterator

log = logging.getLogger("softfuse")

_PATIENCE = 1.0  # seconds
_ERASE = "\r\x1b[K"


@contextlib.contextmanager
def working_on(task: str) -> Iterator[None]:
    start, done, stream = time.perf_counter(), threading.Event(), sys.stderr
    task = "".join(c if c.isprintable() else "?" for c in task)

    def show() -> None:
        shown = False
        while not done.wait(_PATIENCE):
            line = f"softfuse: {task} ({time.perf_counter() - start:.0f} s)"
            print(_ERASE + line[: shutil.get_terminal_size().columns - 1], end="", file=stream, flush=True)
            shown = True
        print(_ERASE * shown, end="", file=stream, flush=True)

    is_watched = stream is not None and not stream.closed and stream.isatty()
    ticker = threading.Thread(target=show, daemon=True) if is_watched else None
    log.debug("%s", task)
    if ticker:
        ticker.start()
    try:
        yield
    finally:
        done.set()
        if ticker:
            ticker.join()
    log.info("%s took %.2f s", task, time.perf_counter() - start)
