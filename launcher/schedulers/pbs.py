"""PBS Professional and OpenPBS."""

import re
from collections.abc import Sequence

from launcher.launch.capabilities import Capabilities
from launcher.launch.plan import LaunchPlan
from launcher.runs.events import RunState
from launcher.schedulers.base import JobStatus
from launcher.schedulers.batch import SCRIPT_SETTINGS, BatchScheduler
from launcher.schedulers.commands import call, job_id_in

WAITING_CODES = ("Q", "H", "W", "T")
ENDED_CODES = ("F", "C", "X")
# qstat and qdel fail for a job that has left the queue, with a message that names it.
NAMES_A_JOB = " Job "


class Pbs(BatchScheduler):
    template = "pbs.sh.j2"
    capabilities = Capabilities(settings=SCRIPT_SETTINGS)

    def submit(self, plan: LaunchPlan, script: str) -> str:
        return job_id_in(call(["qsub"], script), r"(\S+)\s*\Z", "qsub")

    def job_statuses(self, job_ids: Sequence[str]) -> dict[str, JobStatus]:
        # The long form, since the table cuts ids short.
        listing = call(["qstat", "-f", *job_ids], harmless=NAMES_A_JOB)
        return {
            job: JobStatus(RunState.QUEUED if code in WAITING_CODES else RunState.RUNNING, code)
            for job, code in re.findall(r"(?s)Job Id: (\S+).*?job_state = (\w)", listing)
            if code not in ENDED_CODES
        }

    def cancel(self, job_id: str) -> None:
        call(["qdel", job_id], harmless=NAMES_A_JOB)
