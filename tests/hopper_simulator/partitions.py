"""The partitions of one program: threads that take turns, each with a vector clock.

A clock counts the steps known to be over on each timeline: a partition's own instructions, those of them that
a proxy fence has followed, its queues of products and of TMA stores, and the phases of an mbarrier.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .errors import Deadlock, KernelError, Site, StillPending, current_site


class Event(NamedTuple):
    kind: str
    detail: object
    line: int


class Stamp(NamedTuple):
    """A step on a timeline, and what took it."""

    timeline: object
    time: int
    what: str
    site: Site

    def __str__(self):
        return f"{self.what} at {self.site}"


class Clock(dict):
    def __missing__(self, timeline):
        return 0

    def merge(self, other: "Clock"):
        self.update({timeline: time for timeline, time in other.items() if time > self[timeline]})

    def follows(self, stamp: Stamp) -> bool:
        return self[stamp.timeline] >= stamp.time


class Queue:
    """Asynchronous operations that complete in order."""

    def __init__(self, what: str, clock: Clock):
        self.what, self.clock, self.issued = what, clock, []

    def issue(self) -> Stamp:
        self.issued.append(Stamp(self, len(self.issued) + 1, self.what, current_site()))
        return self.issued[-1]

    def wait(self, pending: int):
        self.clock[self] = max(self.clock[self], len(self.issued) - pending)


class Blocked(NamedTuple):
    until: Callable[[], bool]
    explain: Callable[[Site], KernelError]
    site: Site


class Cancelled(BaseException):
    """Unwinds a partition after another has failed."""


class Partition:
    def __init__(self, program: "Program", name: str, num_warps: int, clock: Clock):
        self.program, self.num_warps, self.clock = program, num_warps, Clock(clock)
        self.name = f"partition {len(program.trace)} ({name})"
        self.products = Queue(f"the wgmma of {self.name}", self.clock)
        self.stores = Queue(f"the TMA store of {self.name}", self.clock)
        self.events: list[Event] = []
        self.blocked: Blocked | None = None
        self.turn = threading.Semaphore(0)
        program.trace.append(self.events)
        program.live.append(self)

    def step(self, what: str) -> Stamp:
        self.clock[self] += 1
        return Stamp(self, self.clock[self], f"the {what} of {self.name}", current_site())

    def record(self, kind: str, detail=None):
        self.events.append(Event(kind, detail, current_site().line))

    def fence(self):
        """Covers every generic access that this partition follows, those of other partitions too."""
        self.clock.update({("fenced", who): time for who, time in self.clock.items() if isinstance(who, Partition)})

    def is_fenced_from(self, stamp: Stamp) -> bool:
        return self.clock["fenced", stamp.timeline] >= stamp.time

    def block(self, until: Callable[[], bool], explain: Callable[[Site], KernelError]):
        if not until():
            self.blocked = Blocked(until, explain, current_site())
            self.program.pass_turn()
            self.take_turn()
            self.blocked = None

    def take_turn(self):
        self.turn.acquire()
        if self.program.failure:
            raise Cancelled

    def run(self, function, arguments):
        _running.partition = self
        began = {queue: len(queue.issued) for queue in (self.products, self.stores)}
        with np.errstate(all="ignore"):
            result = function(*arguments)
        for queue, earlier in began.items():
            if pending := queue.issued[max(earlier, self.clock[queue]) :]:
                raise StillPending(f"{queue.what} is still pending when the partition ends", pending[0].site)
        return result

    def work(self, function, arguments):
        try:
            self.take_turn()
            self.run(function, arguments)
            self.program.live.remove(self)
            self.program.pass_turn()
        except BaseException as error:
            self.program.fail(error)


class Program:
    def __init__(self, index: tuple[int, ...], grid: tuple[int, ...]):
        self.index, self.grid = index, grid
        self.trace: list[list[Event]] = []
        self.live: list[Partition] = []
        self.barriers: list = []
        self.failure: BaseException | None = None

    def run(self, function, arguments, name: str, num_warps: int):
        main = Partition(self, name, num_warps, Clock())
        main.run(function, arguments)
        for barrier in self.barriers:
            barrier.check_drained(main)

    def pass_turn(self):
        for partition in self.live:
            if not partition.blocked or partition.blocked.until():
                return partition.turn.release()
        stuck = [each.blocked.explain(each.blocked.site) for each in self.live]
        cause = next((error for error in stuck if not isinstance(error, Deadlock)), stuck[-1])
        for error in stuck:
            if error is not cause:
                cause.add_note(str(error))
        raise cause

    def fail(self, error: BaseException):
        self.failure = self.failure or error
        for partition in self.live:
            partition.turn.release()


_running = threading.local()


def current() -> Partition:
    return _running.partition


def warp_specialize(functions_and_args, worker_num_warps, worker_num_regs=None):
    parent, program = current(), current().program
    if len(program.live) > 1:
        raise KernelError("warp_specialize cannot be nested")
    default, *others = functions_and_args
    workers = [
        Partition(program, function.__name__, num_warps, parent.clock)
        for (function, _), num_warps in zip(others, worker_num_warps, strict=True)
    ]
    threads = [threading.Thread(target=w.work, args=job, daemon=True) for w, job in zip(workers, others, strict=True)]
    for thread in threads:
        thread.start()
    try:
        result = parent.run(*default)
        parent.block(lambda: program.live == [parent], lambda site: Deadlock("the workers never end", site))
    except BaseException as error:
        program.fail(error)
    for thread in threads:
        thread.join()
    if program.failure:
        raise program.failure
    for worker in workers:
        parent.clock.merge(worker.clock)
    return result
