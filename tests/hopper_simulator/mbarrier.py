"""mbarriers, with the proof that every schedule gives each arrival, copy and wait the phase it has in this one."""

from dataclasses import dataclass, field

from .errors import ArrivalError, BadAccess, Deadlock, KernelError, PhaseError, Site, StillPending
from .partitions import Clock, Partition, Stamp, current
from .shared_memory import SharedView


@dataclass
class Phase:
    missing_arrivals: int
    expected_bytes: int = 0
    copied_bytes: int = 0
    clock: Clock = field(default_factory=Clock)
    signals: list[Stamp] = field(default_factory=list)
    waits: list[Stamp] = field(default_factory=list)  # those that pass only while this phase is the open one

    def byte_mismatch(self) -> ArrivalError:
        message = f"the phase expects {self.expected_bytes} bytes, and {self.copied_bytes} are copied"
        return ArrivalError(message, self.signals[-1].site)


class Barrier:
    def __init__(self, count: int):
        self.count, self.open = count, Phase(count)
        self.completed: list[Phase] = []
        self.last_copy: Stamp | None = None

    def known_phases(self, partition: Partition) -> int:
        """How many phases are complete, in every schedule, when the partition gets here."""
        known = partition.clock[self]
        for phase in self.completed[known:]:
            if phase.copied_bytes or not all(map(partition.clock.follows, phase.signals)):
                break
            known += 1
        return known

    def signal(self, stamp: Stamp, arrivals=0, expected_bytes=0, copied_bytes=0):
        partition, phase = current(), self.open
        if self.known_phases(partition) < len(self.completed):
            filled = self.completed[-1].signals[-1]
            raise ArrivalError(f"{stamp.what} could land in a phase that has all its arrivals and bytes with {filled}")
        if arrivals > phase.missing_arrivals:
            raise ArrivalError(f"{stamp.what} exceeds the phase's count of {self.count}")
        phase.missing_arrivals -= arrivals
        phase.expected_bytes += expected_bytes
        phase.copied_bytes += copied_bytes
        phase.signals.append(stamp)
        phase.clock.merge(partition.clock)
        if phase.missing_arrivals or phase.copied_bytes < phase.expected_bytes:
            return
        if phase.copied_bytes > phase.expected_bytes:
            raise phase.byte_mismatch()
        for wait in phase.waits:
            if not phase.clock.follows(wait):
                raise self.overtaken(wait, phase)
        self.completed.append(phase)
        phase.clock[self] = len(self.completed)
        self.open = Phase(self.count)

    def copy(self, nbytes: int) -> Stamp:
        """A TMA load, which is over only for those who have seen its phase complete."""
        issue = current().step("TMA load")
        self.last_copy = issue._replace(timeline=self, time=len(self.completed) + 1)
        self.signal(issue, copied_bytes=nbytes)
        return self.last_copy

    def wait(self, stamp: Stamp, parity: int):
        partition = current()
        known = self.known_phases(partition)
        needed = known + (known % 2 == parity)

        def explain(site: Site) -> KernelError:
            if not self.open.missing_arrivals:
                return self.open.byte_mismatch()
            lack = f"{self.open.missing_arrivals} of its {self.count} arrivals"
            return Deadlock(f"{partition.name} waits for ever for phase {needed - 1}, which lacks {lack}", site)

        partition.block(lambda: len(self.completed) >= needed, explain)
        if len(self.completed) > needed:
            raise self.overtaken(stamp, self.completed[needed])
        self.open.waits.append(stamp)
        if needed:
            partition.clock.merge(self.completed[needed - 1].clock)

    def overtaken(self, wait: Stamp, phase: Phase) -> PhaseError:
        message = f"{wait.what} could miss or confuse a phase: {phase.signals[-1]} may flip the parity before it"
        return PhaseError(message, wait.site)

    def check_drained(self, partition: Partition):
        if self.last_copy and not partition.clock.follows(self.last_copy):
            message = f"{self.last_copy.what} is still pending when its mbarrier or the kernel ends"
            raise StillPending(message, self.last_copy.site)
        if self.open.expected_bytes != self.open.copied_bytes:
            raise self.open.byte_mismatch()


def use(view: SharedView, what: str, writes=False) -> tuple[Barrier, Stamp]:
    """Uses count as reads and the end of a barrier as a write, so that its lifetime is checked as data is."""
    if view.address not in view.allocation.barriers:
        raise BadAccess("the mbarrier is not initialised")
    stamp = current().step(what)
    view.access(stamp, writes)
    return view.allocation.barriers[view.address], stamp


def init(mbarrier: SharedView, count: int):
    if mbarrier.cells.size != 1 or count < 1:
        raise KernelError(f"an mbarrier is one int64 with a positive count, not {mbarrier.shape} with {count}")
    if mbarrier.address in mbarrier.allocation.barriers:
        raise BadAccess("the mbarrier must be invalidated before it is initialised again")
    mbarrier.access(current().step("mbarrier.init"), writes=True)
    mbarrier.allocation.barriers[mbarrier.address] = barrier = Barrier(count)
    current().program.barriers.append(barrier)


def invalidate(mbarrier: SharedView):
    barrier, _ = use(mbarrier, "mbarrier.invalidate", writes=True)
    barrier.check_drained(current())
    del mbarrier.allocation.barriers[mbarrier.address]


def expect(mbarrier: SharedView, nbytes: int, /, pred=True):
    if pred:
        barrier, stamp = use(mbarrier, "expect")
        barrier.signal(stamp, arrivals=1, expected_bytes=int(nbytes))


def arrive(mbarrier: SharedView, *, count=1, pred=True):
    if pred:
        current().record("mbarrier_arrive", count)
        barrier, stamp = use(mbarrier, "arrival")
        barrier.signal(stamp, arrivals=count)


def wait(mbarrier: SharedView, phase, pred=True, deps=()):
    if pred:
        if int(phase) not in (0, 1):
            raise PhaseError(f"a parity is 0 or 1, not {int(phase)}")
        current().record("mbarrier_wait", int(phase))
        barrier, stamp = use(mbarrier, "wait")
        barrier.wait(stamp, int(phase))
