"""What a supervisor needs from whatever started it."""

from dataclasses import dataclass
from typing import Protocol

from launcher.launch.capabilities import Capabilities
from launcher.launch.plan import LaunchPlan
from launcher.runs.events import NextAction


@dataclass(frozen=True)
class JobEnd:
    """What a scheduler wrote into the job's log about an attempt that recorded no end of its own."""

    on_purpose: bool = False
    """It ended the job itself, for a preemption or a time limit."""
    lost_host: str = ""
    out_of_memory: bool = False


class SchedulerHooks(Protocol):
    """The part of a `Scheduler` that runs on the nodes."""

    @property
    def capabilities(self) -> Capabilities: ...

    def is_being_preempted(self, job_id: str) -> bool: ...

    def read_job_log(self, text: str) -> JobEnd: ...

    def replace_hosts(self, plan: LaunchPlan, job_id: str, hosts: list[str]) -> NextAction | None: ...


@dataclass(frozen=True)
class JobContext:
    scheduler: SchedulerHooks
    job: str
    """Names one launch, across its restarts and requeues."""
    start: str | None = None
    """Differs between the lives of that launch, where the scheduler ends one before it starts the next."""
    scripted: bool = False
    """Whether our job script started this node. It reads the outcome file, and starts lost nodes again."""
    can_requeue: bool = False
    lost_host: str = ""
    """The one whose loss ended the last start, if whatever started us knows it."""

    @property
    def roll(self) -> str:
        """Names the nodes that are started together. A scheduler that replaces single nodes starts them only once."""
        return self.start if self.scripted and self.start else self.job
