"""PBS Professional and OpenPBS."""

import re
from collections.abc import Sequence

from launcher.launch.plan import LaunchPlan
from launcher.schedulers.base import JobState, Queue, call, job_id_in


class Pbs(Queue):
    template = "pbs.sh.j2"

    def submit(self, plan: LaunchPlan, script: str) -> str:
        answer = call(["qsub"], script)
        return job_id_in(next(iter(answer.split()[-1:]), None), "qsub", answer)

    def states(self, job_ids: Sequence[str]) -> dict[str, JobState]:
        # The long form, since the table cuts ids short. qstat fails, naming the job, if any has left the queue.
        listing = call(["qstat", "-f", *job_ids], harmless=" Job ")
        found = re.findall(r"(?s)Job Id: (\S+).*?job_state = (\w)", listing)
        return {
            job: JobState("queued" if code in "QHWT" else "running", code) for job, code in found if code not in "FCX"
        }

    def cancel(self, job_id: str) -> None:
        call(["qdel", job_id], harmless=" Job ")
