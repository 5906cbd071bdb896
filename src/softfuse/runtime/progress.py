"""Logs slow work, and shows on a terminal that it is going on."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TextIO

log = logging.getLogger("softfuse")

_PATIENCE = 1.0  # seconds
_ERASE = "\r\x1b[K"


@dataclass(eq=False)
class _Task:
    text: str
    start: float
    stream: TextIO
    is_shown: bool = False


class _Ticker:
    """One thread for all tasks, since most end sooner than a thread starts. It ends when it finds none."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.tasks: list[_Task] = []
        self.lock, self.is_running = threading.Lock(), False

    @contextlib.contextmanager
    def showing(self, task: _Task) -> Iterator[None]:
        with self.lock:
            if not self.is_running:
                threading.Thread(target=self.tick, daemon=True).start()
            self.is_running = True
            self.tasks.append(task)
        try:
            yield
        finally:
            with self.lock:
                self.tasks.remove(task)
                if task.is_shown:
                    print(_ERASE, end="", file=task.stream, flush=True)

    def tick(self) -> None:
        while True:
            time.sleep(_PATIENCE / 4)
            with self.lock:
                if not self.tasks:
                    self.is_running = False
                    return
                task = self.tasks[0]
                if (seconds := time.perf_counter() - task.start) >= _PATIENCE:
                    line, task.is_shown = f"softfuse: {task.text} ({seconds:.0f} s)", True
                    print(_ERASE + line[: shutil.get_terminal_size().columns - 1], end="", file=task.stream, flush=True)


_ticker = _Ticker()
if os.name == "posix":
    os.register_at_fork(after_in_child=_ticker.reset)


@contextlib.contextmanager
def working_on(task: str) -> Iterator[None]:
    start, stream = time.perf_counter(), sys.stderr
    if not task.isprintable():
        task = "".join(c if c.isprintable() else "?" for c in task)
    log.debug("%s", task)
    is_watched = stream is not None and not stream.closed and stream.isatty()
    with _ticker.showing(_Task(task, start, stream)) if is_watched else contextlib.nullcontext():
        yield
    log.info("%s took %.2f s", task, time.perf_counter() - start)
