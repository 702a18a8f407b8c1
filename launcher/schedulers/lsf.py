"""IBM Spectrum LSF."""

import re
from collections.abc import Sequence

from launcher.launch.plan import LaunchPlan
from launcher.schedulers.base import JobState, Queue, call, job_id_in

STATES = {
    "PEND": "queued",
    "PSUSP": "queued",
    "WAIT": "queued",
    "PROV": "queued",
    "DONE": "finished",
    "EXIT": "failed",
}


class Lsf(Queue):
    template = "lsf.sh.j2"

    def submit(self, plan: LaunchPlan, script: str) -> str:
        answer = call(["bsub"], script)  # Only a script on stdin has its directives read.
        found = re.search(r"Job <(\d+)>", answer)
        return job_id_in(found[1] if found else None, "bsub", answer)

    def states(self, job_ids: Sequence[str]) -> dict[str, JobState]:
        listing = call(["bjobs", "-noheader", "-o", "jobid stat", *job_ids], harmless="is not found")
        return {
            job: JobState(STATES.get(code, "running"), code) for job, code in re.findall(r"(?m)^(\d+) +(\w+)", listing)
        }

    def cancel(self, job_id: str) -> None:
        call(["bkill", job_id], harmless="already finished")
