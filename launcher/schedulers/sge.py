"""Grid Engine."""

import re
from collections.abc import Sequence

from launcher.launch.capabilities import Capabilities
from launcher.launch.plan import LaunchPlan
from launcher.runs.events import RunState
from launcher.schedulers.base import JobStatus
from launcher.schedulers.batch import SCRIPT_SETTINGS, BatchScheduler
from launcher.schedulers.commands import call, job_id_in


class GridEngine(BatchScheduler):
    template = "sge.sh.j2"
    capabilities = Capabilities(settings=SCRIPT_SETTINGS | {"parallel_env"})

    def submit(self, plan: LaunchPlan, script: str) -> str:
        return job_id_in(call(["qsub", "-terse"], script), r"(?m)^(\d+)", "qsub")

    def job_statuses(self, job_ids: Sequence[str]) -> dict[str, JobStatus]:
        # Columns: id, priority, name, user, state.
        rows = re.findall(r"(?m)^ *(\d+) +\S+ +\S+ +\S+ +(\w+)", call(["qstat", "-u", "*"]))
        return {job: JobStatus(_state_of(code), code) for job, code in rows}

    def cancel(self, job_id: str) -> None:
        call(["qdel", job_id], harmless="does not exist")


def _state_of(code: str) -> RunState:
    """A code is a string of letters, such as `Eqw`."""
    if "E" in code:
        return RunState.FAILED
    return RunState.QUEUED if "q" in code else RunState.RUNNING
