"""PBS Professional and OpenPBS."""

import os
import re
from collections.abc import Sequence

from launcher.config.launching import SchedulerSettings
from launcher.launch.capabilities import Capabilities
from launcher.launch.plan import LaunchPlan
from launcher.runs.events import RunState
from launcher.schedulers.base import JobStatus
from launcher.schedulers.batch import SCRIPT_SETTINGS, BatchScheduler
from launcher.schedulers.commands import call, job_id_in
from launcher.schedulers.rendering import Variables
from launcher.schedulers.variables import for_qsub

WAITING_CODES = ("Q", "H", "W", "T")
ENDED_CODES = ("F", "C", "X")
# qstat and qdel fail for a job that has left the queue.
HAS_LEFT = "Unknown Job Id|Job has finished"


class Pbs(BatchScheduler):
    template = "pbs.sh.j2"
    capabilities = Capabilities(settings=SCRIPT_SETTINGS, ends_survivors=False)
    releaser = ("qrls",)

    def warnings(self, settings: SchedulerSettings) -> list[str]:
        return for_qsub(settings, os.environ)[1]

    def own_variables(self, plan: LaunchPlan, shared: Variables) -> Variables:
        """PBS sets OMP_NUM_THREADS to `ompthreads`, whatever the submitter's was."""
        own = for_qsub(plan.scheduler, os.environ)[0].get("OMP_NUM_THREADS", "")
        share = max(1, (plan.scheduler.cpus_per_task or 1) // plan.topology.nproc_per_node)
        return {"threads": int(own) if re.fullmatch("[0-9]+", own) else share}

    def submit(self, plan: LaunchPlan, script: str) -> str:
        command = ["qsub", "-V", "-h"] if plan.predecessor else ["qsub", "-V"]
        return job_id_in(call(command, script, env=for_qsub(plan.scheduler, os.environ)[0]), r"(\S+)\s*\Z", "qsub")

    def job_statuses(self, job_ids: Sequence[str]) -> dict[str, JobStatus]:
        # The long form, since the table cuts ids short. It goes on with a long line after a tab.
        listing = call(["qstat", "-f", *job_ids], harmless=HAS_LEFT).replace("\n\t", "")
        statuses = {}
        for block in re.split(r"(?m)^Job Id: ", listing)[1:]:
            fields = dict(re.findall(r"(?m)^ +(\w+) = (.*)", block))
            job, code = block.split()[0], fields.get("job_state", "")
            if code in WAITING_CODES:
                statuses[job] = JobStatus(RunState.QUEUED, fields.get("comment", code), is_held=code == "H")
            elif code not in ENDED_CODES:
                statuses[job] = JobStatus(RunState.RUNNING, code)
        return statuses

    def cancel(self, job_id: str) -> None:
        call(["qdel", job_id], harmless=HAS_LEFT)
