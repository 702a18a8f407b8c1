"""What every scheduler can do. `BatchScheduler` and `DirectScheduler` are its two kinds."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.config.launching import SchedulerSettings
from launcher.launch.capabilities import Capabilities
from launcher.launch.plan import LaunchPlan
from launcher.runs.events import Diagnosis, NextAction, RunState
from launcher.supervisor.hooks import JobEnd


@dataclass(frozen=True)
class JobStatus:
    """What a scheduler says of a job."""

    state: RunState
    detail: str = ""
    """Its own word for that state, or the reason for a wait."""
    is_held: bool = False
    is_rerun: bool = False
    """Whether the scheduler has started it again, so that a stop which its nodes recorded was of an earlier life."""
    failure: Diagnosis | None = None
    """Why it failed, where the scheduler knows more than the nodes could record."""


class Scheduler(ABC):
    capabilities: Capabilities

    def warnings(self, settings: SchedulerSettings) -> list[str]:
        """What the user should hear before such a job starts."""
        return []

    def check_all(self, plans: Sequence[LaunchPlan]) -> None:  # noqa: B027
        """Raises LaunchError if it could never run one of these. It writes nothing."""

    @abstractmethod
    def script(self, plan: LaunchPlan) -> str | None:
        """What starts the plan's nodes, as a dry run prints it. None if this machine is the node."""

    @abstractmethod
    def start(self, plan: LaunchPlan) -> str | None:
        """Starts the run so that it outlives this process, and returns once `status` shows it.

        Returns the job's id, if there is a queue to give one.
        """

    @abstractmethod
    def start_all(self, plans: Sequence[LaunchPlan], parallel: int | None) -> list[str]:
        """The same for a sweep, with at most `parallel` runs at a time. Returns the jobs' ids."""

    def job_statuses(self, job_ids: Sequence[str]) -> dict[str, JobStatus]:
        """In one query. A job that it no longer knows is left out. Raises LaunchError if it does not answer."""
        return {}

    def cancel(self, job_id: str) -> None:  # noqa: B027
        """Ends a job, whether it waits or runs. One that has ended already is no error."""

    def release_command(self, job_id: str) -> list[str]:
        """What lets a job start that was submitted on hold."""
        return []

    def is_being_preempted(self, job_id: str) -> bool:
        """On node 0, after a TERM: whether the job should put itself back in the queue."""
        return False

    def replace_hosts(self, plan: LaunchPlan, job_id: str, hosts: list[str]) -> NextAction | None:
        """On node 0: arranges for the job to go on without `hosts`, and says how. None if it cannot."""
        return None

    def read_job_log(self, text: str) -> JobEnd:
        """On node 0: what this part of the job's log says about the end of the job's last life."""
        return JobEnd()
