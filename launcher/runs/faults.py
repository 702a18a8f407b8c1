"""The faults of a drill, as its processes tell each other of them."""

import contextlib
import os
from pathlib import Path

from launcher import formats
from launcher.retry import retrying
from launcher.shared_fs import fresh_stat
from launcher.storage import Record, RecordFile
from launcher.strenum import StrEnum

FAULT_VARIABLE = "FMLAUNCH_FAULT_FILE"


class Fault(StrEnum):
    KILL_RANK = "killed rank"
    KILL_TORCHRUN = "killed torchrun"
    KILL_IN_SAVE = "kill during a save"
    FREEZE = "frozen rank"
    PREEMPT = "preemption"
    READ_ERRORS = "read errors"
    """With a kill, since it is a restart that reads."""
    WRITE_ERRORS = "write errors"
    FULL_DISK = "full disk"
    DAMAGED_CHECKPOINT = "damaged checkpoint"
    """With a kill."""
    DAMAGED_CACHE = "damaged cache"
    DELETED_CACHE = "deleted cache"
    CLOCK_STEP = "clock step"

    @property
    def ends_attempt(self) -> bool:
        return self not in (Fault.WRITE_ERRORS, Fault.FULL_DISK, Fault.CLOCK_STEP)

    @property
    def is_of_disk(self) -> bool:
        """Whether it does nothing until a read or a write runs into it."""
        return self in (Fault.READ_ERRORS, Fault.WRITE_ERRORS, Fault.FULL_DISK)


class PlannedFault(Record):
    """It is dealt once `rank` has reached `step`."""

    kinds: tuple[Fault, ...]
    rank: int
    step: int

    @property
    def ends_attempt(self) -> bool:
        return any(kind.ends_attempt for kind in self.kinds)

    @property
    def must_be_met(self) -> list[Fault]:
        """By a rank. One that is killed or frozen at that moment writes nothing while the disk is full."""
        return [kind for kind in self.kinds if kind.is_of_disk and not (kind is Fault.FULL_DISK and self.ends_attempt)]


class FaultSchedule(RecordFile):
    FORMAT = formats.FAULT_SCHEDULE

    faults: list[PlannedFault]


class DealtFault(PlannedFault, RecordFile):
    """Its `step` is the one at which it really came."""

    FORMAT = formats.DEALT_FAULT

    number: int
    """Its place in the schedule, from 0."""
    host: str
    attempts: int
    """How many the run had begun by then."""
    trainings: int = 0
    """How many of those had got as far as training."""
    saves: int = 0
    """The sequence number of the latest checkpoint."""


class FaultLog:
    """Every fault that has been dealt, and an empty file for each that a rank has run into."""

    def __init__(self, latest_file: Path) -> None:
        self._latest_file = latest_file
        self.folder = latest_file.parent / "faults"

    def add(self, fault: DealtFault) -> None:
        retrying(lambda: self.folder.mkdir(exist_ok=True), f"create {self.folder}")
        fault.write(self.folder / f"{fault.number}.json", durable=False)
        fault.write(self._latest_file, durable=False)

    def dealt(self, number: int) -> DealtFault | None:
        return DealtFault.peek(self.folder / f"{number}.json")

    def note_met(self, fault: DealtFault, kind: Fault) -> None:
        with contextlib.suppress(OSError):
            os.close(os.open(self._mark(fault, kind), os.O_WRONLY | os.O_CREAT, 0o666))

    def was_met(self, fault: DealtFault, kind: Fault) -> bool:
        try:
            fresh_stat(self._mark(fault, kind))
        except OSError:
            return False
        return True

    def has_taken_effect(self, fault: DealtFault) -> bool:
        return all(self.was_met(fault, kind) for kind in fault.must_be_met)

    def _mark(self, fault: DealtFault, kind: Fault) -> Path:
        return self.folder / f"{fault.number}-{kind.name.lower()}"
