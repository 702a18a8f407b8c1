"""Slurm."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from launcher.errors import InputError, LaunchError
from launcher.launch.capabilities import Capabilities
from launcher.launch.command import shell_line
from launcher.launch.hostlist import expand_hosts
from launcher.launch.plan import LaunchPlan
from launcher.runs.events import NextAction, RunState
from launcher.runs.ids import slug
from launcher.schedulers.base import JobStatus
from launcher.schedulers.batch import SCRIPT_SETTINGS, BatchScheduler, record_job_id, record_refusal, record_submission
from launcher.schedulers.commands import call, job_id_in, without_parent_job
from launcher.storage import write_text
from launcher.supervisor.hooks import JobEnd
from launcher.units import parse_time_limit

# Any other counts as running.
STATES = {
    "PENDING": RunState.QUEUED,
    "CONFIGURING": RunState.QUEUED,
    "REQUEUED": RunState.QUEUED,
    "REQUEUE_HOLD": RunState.QUEUED,
    "REQUEUE_FED": RunState.QUEUED,
    "RESV_DEL_HOLD": RunState.QUEUED,
    "CANCELLED": RunState.STOPPED,
    "PREEMPTED": RunState.STOPPED,
    "TIMEOUT": RunState.STOPPED,
    "DEADLINE": RunState.STOPPED,
    "FAILED": RunState.FAILED,
    "NODE_FAIL": RunState.FAILED,
    "BOOT_FAIL": RunState.FAILED,
    "OUT_OF_MEMORY": RunState.FAILED,
    "COMPLETED": RunState.FINISHED,
}
# sbatch lets these variables beat the script's directives.
OVERRIDING_VARIABLES = {
    "partition": "SBATCH_PARTITION",
    "account": "SBATCH_ACCOUNT",
    "qos": "SBATCH_QOS",
    "time": "SBATCH_TIMELIMIT",
    "constraint": "SBATCH_CONSTRAINT",
}

Partition = dict[str, str]
"""The fields that scontrol shows."""


class Slurm(BatchScheduler):
    template = "slurm.sh.j2"
    capabilities = Capabilities(
        settings=SCRIPT_SETTINGS | {"qos", "gpu_type", "constraint", "nodelist", "exclude"},
        # Its node names need not be in DNS. The job's script runs srun on node 0, whose address srun passes on.
        node0_address_variable="SLURM_LAUNCH_NODE_IPADDR",
    )

    def check(self, plan: LaunchPlan, script: str) -> None:
        _check_partition_limits(plan)
        call(["sbatch", "--test-only"], script, env=_sbatch_environment(plan))

    def submit(self, plan: LaunchPlan, script: str) -> str:
        return _sbatch(plan, script, plan.paths.absolute().job_log)

    def start_all(self, plans: Sequence[LaunchPlan], parallel: int | None) -> list[str]:
        """As one array for each kind of request, since the tasks of an array share their directives."""
        arrays: dict[tuple[str, ...], list[tuple[LaunchPlan, str]]] = defaultdict(list)
        for plan in plans:
            script = self.script(plan)
            arrays[_shared_directives(script)].append((plan, script))
        for tasks in arrays.values():
            plan, script = tasks[0]
            if not plan.skips_checks:
                self.check(plan, script)
        return [_submit_array(directives, tasks, parallel) for directives, tasks in arrays.items()]

    def job_statuses(self, job_ids: Sequence[str]) -> dict[str, JobStatus]:
        jobs = ",".join(sorted({job.partition("_")[0] for job in job_ids}))
        command = ["squeue", "--noheader", "--array", "--states=all", f"--jobs={jobs}", "--format=%i|%T|%r"]
        # The user's own SQUEUE_* would filter the answer.
        env = {name: value for name, value in without_parent_job(os.environ).items() if not name.startswith("SQUEUE_")}
        statuses = {}
        for line in call(command, harmless="Invalid job id", env=env).splitlines():
            if line.count("|") >= 2:
                job, code, reason = line.split("|", 2)
                statuses[job] = JobStatus(STATES.get(code, RunState.RUNNING), reason if code == "PENDING" else code)
        return statuses

    def cancel(self, job_id: str) -> None:
        call(["scancel", job_id])

    def is_being_preempted(self, job_id: str) -> bool:
        """And on a partition that requeues. Slurm does not do so for a job that ends by itself in its grace time."""
        try:
            job = call(["scontrol", "--oneliner", "show", "job", job_id])
            partition = re.search(r" Partition=(\S+)", job)
            if not partition or not re.search(r" PreemptTime=\d", job):
                return False
            return bool(re.search(r"PreemptMode=\S*REQUEUE", call(["scontrol", "show", "partition", partition[1]])))
        except LaunchError:  # A container may have no scontrol.
            return False

    def replace_hosts(self, plan: LaunchPlan, job_id: str, hosts: list[str]) -> NextAction | None:
        """Slurm changes a job's exclusions only while it waits, so the job's script does that after its requeue."""
        excluded = expand_hosts(plan.scheduler.exclude) if plan.scheduler.exclude else []
        with contextlib.suppress(LaunchError):  # A container may have no scontrol.
            job = _fields(call(["scontrol", "--oneliner", "show", "job", job_id]))
            partition = _fields(call(["scontrol", "--oneliner", "show", "partition", job["Partition"]]))
            excluded = _hosts_in(job, "ExcNodeList")
            left = set(_hosts_in(partition, "Nodes")) - {*excluded, *hosts}
            if len(left) < plan.topology.nnodes or set(hosts) & set(_hosts_in(job, "ReqNodeList")):
                return None  # It would wait for ever.
        write_text(plan.paths.exclusion, ",".join(dict.fromkeys([*excluded, *hosts])), durable=False)
        return NextAction.REQUEUE

    def read_job_log(self, text: str) -> JobEnd:
        lost = re.search(r"(?m)(?:Node failure on|srun: error:) ([\w.-]+)(?:$|: task \d+: Killed)", text)
        if lost:
            return JobEnd(lost_host=lost[1])
        return JobEnd(on_purpose=bool(re.search(r"DUE TO (PREEMPTION|JOB REQUEUE|TIME LIMIT)", text)))


def _fields(line: str) -> dict[str, str]:
    """Of a job or a partition, as scontrol shows it. A later match may stand in a comment or a path."""
    return dict(reversed(re.findall(r"(\w+)=(\S*)", line)))


def _hosts_in(fields: dict[str, str], key: str) -> list[str]:
    return [] if fields.get(key, "(null)") == "(null)" else expand_hosts(fields[key])


def _sbatch(plan: LaunchPlan, script: str, log: Path, *options: str) -> str:
    # What Slurm itself has to say then lands in the job's log. It would drop a backslash from the name.
    output = os.devnull if "\\" in str(log) or not str(log).isprintable() else str(log).replace("%", "%%")
    answer = call(["sbatch", "--parsable", f"--output={output}", *options], script, env=_sbatch_environment(plan))
    return job_id_in(answer, r"(?m)^(\d+)(;\S+)?$", "sbatch")


def _sbatch_environment(plan: LaunchPlan) -> dict[str, str]:
    beaten = {variable for key, variable in OVERRIDING_VARIABLES.items() if getattr(plan.scheduler, key)}
    return {name: value for name, value in without_parent_job(os.environ).items() if name not in beaten}


def _shared_directives(script: str) -> tuple[str, ...]:
    """All but the job's name. They are read as sbatch reads them, since a site's template may add its own."""
    directives = []
    for line in script.split("\n"):
        if line.strip() and not line.lstrip().startswith("#"):
            break  # sbatch stops at the first command.
        if line.startswith("#SBATCH") and not line.startswith("#SBATCH --job-name"):
            directives.append(line)
    return tuple(directives)


def _submit_array(directives: tuple[str, ...], tasks: list[tuple[LaunchPlan, str]], parallel: int | None) -> str:
    plans = [plan for plan, _ in tasks]
    scripts = shell_line(plan.paths.absolute().job_script for plan in plans)
    lines = ["#!/bin/bash", *directives, f"scripts=({scripts})", 'exec bash "${scripts[SLURM_ARRAY_TASK_ID]}"\n']
    indexes = f"0-{len(plans) - 1}%{parallel}" if parallel else f"0-{len(plans) - 1}"
    options = [f"--array={indexes}", f"--job-name=fm-{slug(plans[0].paths.exp_group)}"]
    for plan, script in tasks:
        record_submission(plan, script)
    try:
        job_id = _sbatch(plans[0], "\n".join(lines), Path(os.devnull), *options)
    except LaunchError as error:
        for plan in plans:
            record_refusal(plan, error)
        raise
    for index, plan in enumerate(plans):
        record_job_id(plan, f"{job_id}_{index}")
    return job_id


def _check_partition_limits(plan: LaunchPlan) -> None:
    """sbatch accepts a job beyond these, even with --test-only, and it then waits for ever."""
    lines = call(["scontrol", "--oneliner", "--all", "show", "partition"]).splitlines()
    partitions = [_fields(line) for line in lines if "PartitionName=" in line]
    wanted = plan.scheduler.partition or os.environ.get("SBATCH_PARTITION")
    if wanted:
        chosen = [one for one in partitions if one["PartitionName"] in wanted.split(",")]
    else:
        chosen = [one for one in partitions if one["Default"] == "YES"]
    if plan.scheduler.partition and not chosen:
        known = ", ".join(one["PartitionName"] for one in partitions)
        raise InputError(f"There is no partition {plan.scheduler.partition}.", f"This cluster has: {known}.")
    excesses = [_excess(partition, plan.scheduler.time, plan.topology.nnodes) for partition in chosen]
    if excesses and all(excesses):
        hint = "Ask for less, or choose another --partition. If your QOS lifts the limit, pass --skip_checks."
        raise InputError(f"{excesses[0]}, so the job would wait for ever.", hint)


def _excess(partition: Partition, time: str, nnodes: int) -> str | None:
    name, limit = partition["PartitionName"], partition["MaxTime"]
    if time and limit[0].isdigit() and parse_time_limit(time) > parse_time_limit(limit):
        return f"time {time} is over partition {name}'s limit of {limit} (a longer run is requeued by itself)"
    most = min(int(partition[key]) for key in ("MaxNodes", "TotalNodes") if partition[key].isdigit())
    if not int(partition["MinNodes"]) <= nnodes <= most:
        return f"nnodes {nnodes} is outside partition {name}'s limits of {partition['MinNodes']} to {most}"
    return None
