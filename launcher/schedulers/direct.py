"""Schedulers with no queue: an fmlaunch process holds the run for as long as it lasts."""

import os
import socket
import time
from abc import abstractmethod
from collections.abc import Sequence

from launcher.errors import LaunchError
from launcher.launch.plan import LaunchPlan
from launcher.runs.events import events_size
from launcher.runs.sweeps import is_waiting
from launcher.schedulers.base import Scheduler


class DirectScheduler(Scheduler):
    @abstractmethod
    def run(self, plan: LaunchPlan) -> int:
        """Holds the run in this process, and returns its exit status. It needs the main thread."""

    def start(self, plan: LaunchPlan) -> None:
        from launcher.schedulers.background import spawn_run

        before = events_size(plan.paths)
        process = spawn_run(plan)
        while events_size(plan.paths) == before and not (plan.predecessor and is_waiting(plan.paths)):
            if process.poll() is not None and events_size(plan.paths) == before:
                raise LaunchError(f"Run {plan.run_id} ended at once.", f"See {plan.paths.job_log}.")
            time.sleep(0.05)

    def start_all(self, plans: Sequence[LaunchPlan], parallel: int | None) -> list[str]:
        from launcher.schedulers.pool import start_pool

        start_pool(plans, parallel)
        return []


def new_job_name() -> str:
    """What takes the place of a job's id."""
    return f"{socket.gethostname()}-{os.urandom(4).hex()}"
