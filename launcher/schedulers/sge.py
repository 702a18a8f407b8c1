"""Grid Engine."""

import re
from collections.abc import Sequence

from launcher.launch.plan import LaunchPlan
from launcher.schedulers.base import JobState, Queue, call, job_id_in


class GridEngine(Queue):
    template = "sge.sh.j2"

    def submit(self, plan: LaunchPlan, script: str) -> str:
        answer = call(["qsub", "-terse"], script)
        found = re.search(r"(?m)^\d+", answer)
        return job_id_in(found[0] if found else None, "qsub", answer)

    def states(self, job_ids: Sequence[str]) -> dict[str, JobState]:
        # Columns: id, priority, name, user, state.
        rows = re.findall(r"(?m)^ *(\d+) +\S+ +\S+ +\S+ +(\w+)", call(["qstat", "-u", "*"]))
        return {
            job: JobState("failed" if "E" in code else "queued" if "q" in code else "running", code)
            for job, code in rows
        }

    def cancel(self, job_id: str) -> None:
        call(["qdel", job_id], harmless="does not exist")
