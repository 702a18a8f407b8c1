"""Slurm."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from launcher.errors import InputError, LaunchError
from launcher.launch.plan import LaunchPlan
from launcher.schedulers.base import JobState, Queue, call, job_id_in, without_parent_job
from launcher.units import parse_time_limit

STATES = {
    **dict.fromkeys(["PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD"], "queued"),
    **dict.fromkeys(["CANCELLED", "PREEMPTED", "TIMEOUT", "DEADLINE"], "stopped"),
    **dict.fromkeys(["FAILED", "NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY"], "failed"),
    "COMPLETED": "finished",
}
# sbatch lets these variables beat the script's directives.
OVERRIDES = {
    "partition": "PARTITION",
    "account": "ACCOUNT",
    "qos": "QOS",
    "time": "TIMELIMIT",
    "constraint": "CONSTRAINT",
}


class Slurm(Queue):
    template = "slurm.sh.j2"

    def check(self, plan: LaunchPlan, script: str) -> None:
        self._check_limits(plan)
        call(["sbatch", "--test-only"], script, env=self._environment(plan))

    def submit(self, plan: LaunchPlan, script: str) -> str:
        return self.submit_to(plan, script, plan.paths.absolute().job_log)

    def submit_to(self, plan: LaunchPlan, script: str, log: Path, *options: str) -> str:
        # Slurm's own last words then land in the job's log. It would drop a backslash from the name.
        output = os.devnull if "\\" in str(log) or not str(log).isprintable() else str(log).replace("%", "%%")
        answer = call(["sbatch", "--parsable", f"--output={output}", *options], script, env=self._environment(plan))
        found = re.search(r"(?m)^(\d+)(;\S+)?$", answer)
        return job_id_in(found[1] if found else None, "sbatch", answer)

    def states(self, job_ids: Sequence[str]) -> dict[str, JobState]:
        jobs = ",".join(sorted({job.partition("_")[0] for job in job_ids}))
        env = {name: value for name, value in without_parent_job(os.environ).items() if not name.startswith("SQUEUE_")}
        command = ["squeue", "--noheader", "--array", "--states=all", f"--jobs={jobs}", "--format=%i|%T|%r"]
        rows = (
            line.split("|", 2) for line in call(command, harmless="Invalid job id", env=env).splitlines() if "|" in line
        )
        return {
            job: JobState(STATES.get(state, "running"), reason if state == "PENDING" else state)
            for job, state, reason in rows
        }

    def cancel(self, job_id: str) -> None:
        call(["scancel", job_id])

    @staticmethod
    def _environment(plan: LaunchPlan) -> dict[str, str]:
        beaten = {f"SBATCH_{name}" for key, name in OVERRIDES.items() if plan.settings[key].value}
        return {name: value for name, value in without_parent_job(os.environ).items() if name not in beaten}

    def _check_limits(self, plan: LaunchPlan) -> None:
        """sbatch accepts these, even with --test-only, and the job then waits for ever."""
        launch = plan.settings.launch
        lines = call(["scontrol", "--oneliner", "--all", "show", "partition"]).splitlines()
        partitions = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines if "PartitionName=" in line]
        names = (launch.partition or os.environ.get("SBATCH_PARTITION", "")).split(",")
        chosen = [
            one for one in partitions if one["PartitionName"] in names or (names == [""] and one["Default"] == "YES")
        ]
        if launch.partition and not chosen:
            known = ", ".join(one["PartitionName"] for one in partitions)
            raise InputError(f"There is no partition {launch.partition}.", f"This cluster has: {known}.")
        problems = [_over_limit(plan, partition) for partition in chosen]
        if problems and all(problems):
            hint = "Ask for less, or choose another --partition. If your QOS lifts the limit, pass --skip_checks."
            raise InputError(f"{problems[0]}, so the job would wait for ever.", hint)


def is_being_preempted(job_id: str) -> bool:
    """And on a partition that requeues. Slurm does not do so for a job that ends by itself in its grace time."""
    try:
        job = call(["scontrol", "--oneliner", "show", "job", job_id])
        partition = re.search(r" Partition=(\S+)", job)
        if not partition or not re.search(r" PreemptTime=\d", job):
            return False
        return bool(re.search(r"PreemptMode=\S*REQUEUE", call(["scontrol", "show", "partition", partition[1]])))
    except LaunchError:  # A container may have no scontrol.
        return False


def last_words(log: str) -> tuple[bool, str]:
    """What Slurm wrote into a job's log: whether it ended the job on purpose, and which node it lost."""
    lost = re.search(r"(?:Node failure on|srun: error:) ([\w.-]+)(?:$|: task \d+: Killed)", log, re.MULTILINE)
    return bool(re.search(r"DUE TO (PREEMPTION|JOB REQUEUE|TIME LIMIT)", log)) and not lost, lost[1] if lost else ""


def _over_limit(plan: LaunchPlan, partition: dict[str, str]) -> str | None:
    name, time, limit = partition["PartitionName"], plan.settings.launch.time, partition["MaxTime"]
    if time and limit[0].isdigit() and parse_time_limit(time) > parse_time_limit(limit):
        return f"time {time} is over partition {name}'s limit of {limit} (a longer run is requeued by itself)"
    most = min(int(partition[key]) for key in ("MaxNodes", "TotalNodes") if partition[key].isdigit())
    if not int(partition["MinNodes"]) <= plan.nnodes <= most:
        return f"nnodes {plan.nnodes} is outside partition {name}'s limits of {partition['MinNodes']} to {most}"
    return None
