"""What a kernel can do wrong, and the line at which it did."""

import linecache
import sys
from typing import NamedTuple

KERNEL_FILE_PREFIX = "<gluon kernel "


class Site(NamedTuple):
    file: str
    line: int

    def __str__(self):
        return f"line {self.line} `{linecache.getline(self.file, self.line).strip()}`" if self.line else "the launch"


def current_site() -> Site:
    frame = sys._getframe(1)
    while frame and not frame.f_code.co_filename.startswith(KERNEL_FILE_PREFIX):
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno) if frame else Site("", 0)


class KernelError(Exception):
    """The base of all faults; raised itself for operands that an operation does not accept."""

    def __init__(self, message: str, site: Site | None = None):
        self.site = site or current_site()
        super().__init__(f"{self.site}: {message}")


class Deadlock(KernelError):
    """No partition can go on."""


class PhaseError(KernelError):
    """A wait could miss its phase, or take another of the same parity for it."""


class ArrivalError(KernelError):
    """A phase gets more arrivals than its count, or other bytes than it expects."""


class DataRace(KernelError):
    """Nothing orders two accesses to shared memory, of which one writes."""


class MissingFence(KernelError):
    """No fence_async_shared lies between a generic access and an asynchronous one that conflicts with it."""


class StillPending(KernelError):
    """Asynchronous work is used, or left behind, before a wait has retired it."""


class BadAccess(KernelError):
    """An access is out of bounds, misaligned, or to something uninitialised."""
