"""The faults of a drill, as its processes tell each other of them."""

from launcher import formats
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


class PlannedFault(Record):
    """It is dealt once `rank` has reached `step`."""

    kinds: tuple[Fault, ...]
    rank: int
    step: int


class FaultSchedule(RecordFile):
    FORMAT = formats.FAULT_SCHEDULE

    faults: list[PlannedFault]


class DealtFault(PlannedFault, RecordFile):
    """The latest. Its `step` is the one at which it really came."""

    FORMAT = formats.DEALT_FAULT

    number: int
    """Its place in the schedule, from 0."""
    host: str
    attempts: int
    """How many the run had begun by then."""
