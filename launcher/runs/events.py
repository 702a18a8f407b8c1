"""A run's life as the launcher records it in events.jsonl: submissions, and the start and end of each attempt."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from launcher import formats
from launcher.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_STOPPED, FailureKind, LaunchError
from launcher.retry import passing_cause
from launcher.runs.paths import RunPaths
from launcher.runs.stop import StopReason
from launcher.shared_fs import age_of, file_system_time, fresh_stat
from launcher.storage import RecordLine, read_lines, validate_line
from launcher.strenum import StrEnum


class RunState(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"
    STOPPED = "stopped"
    """Ended early on request, or by a time limit or a preemption. It can be resumed."""
    LOST = "lost"
    """It vanished without recording an end."""

    @property
    def is_active(self) -> bool:
        return self in (RunState.QUEUED, RunState.RUNNING)


class NextAction(StrEnum):
    """How a run goes on after an attempt that did not finish it."""

    RESTART = "restart"
    """At once, on the same nodes."""
    REQUEUE = "requeue"
    """Once the scheduler starts the job again."""


@dataclass(frozen=True)
class Diagnosis:
    """Who failed first, why, and what to try. Events store these fields."""

    kind: FailureKind
    cause: str
    hint: str = ""
    rank: int | None = None
    host: str = ""
    log: str = ""
    frames: list[str] = field(default_factory=list)
    """The lines of the traceback or the log that matter."""
    retry: bool = True
    """Whether a restart could help."""
    time: float = 0.0

    @classmethod
    def of(cls, error: LaunchError) -> "Diagnosis":
        if passing_cause(error):
            return cls(FailureKind.STORAGE, error.message, "Resume once the file system works.")
        return cls(error.kind, error.message, error.hint, retry=error.retryable)

    def describe(self) -> str:
        who = "The job" if self.rank is None else f"Rank {self.rank}"
        if self.host:
            who += f" on {self.host}"
        lines = [f"{who} failed: {self.cause}", *(f"    {frame}" for frame in self.frames)]
        if self.log:
            lines.append(f"  Log: {self.log}")
        if self.hint:
            lines.append(f"  Try: {self.hint}")
        return "\n".join(lines)


@dataclass(frozen=True)
class Alert:
    """Something that the user should hear of at once, though the attempt goes on."""

    number: int
    """Counts an attempt's alerts."""
    step: int
    diagnosis: Diagnosis


@dataclass(frozen=True)
class Software:
    """What an attempt ran. The first two are digests, which name the files that have the details."""

    packages: str
    code: str | None = None
    commit: str | None = None
    diff: str | None = None


class _Event(RecordLine):
    FORMAT = formats.RUN_EVENTS

    event: str
    time: float = Field(default_factory=time.time, ge=0, lt=1e11)  # No calendar can show a damaged one.
    fs_time: float | None = Field(default=None, ge=0, lt=1e11)
    """The same moment by the file system's clock, which all hosts share. Version 0.1.0 did not record it."""

    def append_to(self, path: Path) -> None:
        stamped = self.model_copy(update={"fs_time": self.fs_time or file_system_time(path.parent)})
        RecordLine.append_to(stamped, path)


class Submitted(_Event):
    event: Literal["submitted"] = "submitted"
    scheduler: str


class Started(_Event):
    event: Literal["started"] = "started"
    job: str
    """Names one launch, across its restarts and requeues."""
    host: str
    nnodes: int
    log_offset: int = 0
    """The size of job.log at that time."""
    software: Software | None = None


class Ended(_Event):
    event: Literal["ended"] = "ended"
    outcome: RunState
    next: NextAction | None = None
    step: int | None = None
    diagnosis: Diagnosis | None = None
    job: str | None = None
    """None where no node wrote it, but the command that refused or cancelled the job."""
    progress: int = 0
    """Grows whenever work has been kept, so that restarts without progress can be counted."""
    stop: Annotated[StopReason | None, BeforeValidator(lambda text: text or None)] = None
    seconds: float | None = None
    """How long the attempt lasted, by a clock that cannot be set; if its node was lost, by the file system's."""
    suspect: str | None = None
    """The host that failed first, if the failure may be that host's fault."""
    is_bad_host: bool = False
    """Whether the suspect has a hardware fault, or has failed first too often."""
    is_taken_out: bool = False
    """Whether the run goes on without it."""


RunEvent = Submitted | Started | Ended
EVENT_TYPES: dict[str, type[RunEvent]] = {"submitted": Submitted, "started": Started, "ended": Ended}


def read_events(paths: RunPaths) -> list[RunEvent]:
    """In order. Damaged lines are passed over."""
    events: list[RunEvent] = []
    for line in read_lines(paths.events, formats.RUN_EVENTS):
        kind = EVENT_TYPES.get(str(line.get("event")))
        event = validate_line(kind, line) if kind else None
        if event:
            events.append(event)
    return events


def events_size(paths: RunPaths) -> int:
    """Grows with every event: a cheap way to wait for the next."""
    try:
        return fresh_stat(paths.events).st_size
    except OSError:
        return 0


def age_of_last_event(paths: RunPaths) -> float:
    """In seconds, by the file system's clock. 0 where that cannot be told."""
    try:
        return max(0.0, age_of(paths.events) or 0.0)
    except OSError:
        return 0.0


def exit_status(outcome: RunState, diagnosis: Diagnosis | None = None) -> int:
    if diagnosis and diagnosis.kind is FailureKind.INPUT:
        return EXIT_BAD_INPUT
    return {RunState.FINISHED: 0, RunState.STOPPED: EXIT_STOPPED}.get(outcome, EXIT_FAILED)


def outcome_of(status: int) -> RunState:
    """What fmlaunch's exit status says of the run."""
    return {0: RunState.FINISHED, EXIT_STOPPED: RunState.STOPPED}.get(status, RunState.FAILED)
