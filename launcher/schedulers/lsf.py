"""IBM Spectrum LSF."""

import re
from collections.abc import Sequence

from launcher.launch.capabilities import Capabilities
from launcher.launch.plan import LaunchPlan
from launcher.runs.events import RunState
from launcher.schedulers.base import JobStatus
from launcher.schedulers.batch import SCRIPT_SETTINGS, BatchScheduler
from launcher.schedulers.commands import call, job_id_in

# Any other counts as running.
STATES = {
    "PEND": RunState.QUEUED,
    "PSUSP": RunState.QUEUED,
    "WAIT": RunState.QUEUED,
    "PROV": RunState.QUEUED,
    "DONE": RunState.FINISHED,
    "EXIT": RunState.FAILED,
}


class Lsf(BatchScheduler):
    template = "lsf.sh.j2"
    capabilities = Capabilities(settings=SCRIPT_SETTINGS, ends_survivors=False)
    releaser = ("bresume",)

    def submit(self, plan: LaunchPlan, script: str) -> str:
        # Only a script on stdin has its directives read.
        answer = call(["bsub", "-H"] if plan.predecessor else ["bsub"], script)
        return job_id_in(answer, r"Job <(\d+)>", "bsub")

    def job_statuses(self, job_ids: Sequence[str]) -> dict[str, JobStatus]:
        listing = call(["bjobs", "-noheader", "-o", "jobid stat", *job_ids], harmless="is not found")
        rows = re.findall(r"(?m)^(\d+) +(\w+)", listing)
        return {job: JobStatus(STATES.get(code, RunState.RUNNING), code, code == "PSUSP") for job, code in rows}

    def cancel(self, job_id: str) -> None:
        call(["bkill", job_id], harmless="already finished|No matching job")
