"""Slurm."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from launcher.config.locate import BUNDLED
from launcher.errors import LaunchError
from launcher.launch.capabilities import Capabilities
from launcher.launch.hostlist import expand_hosts
from launcher.launch.plan import LaunchPlan
from launcher.runs.events import NextAction, RunState
from launcher.runs.ids import slug
from launcher.schedulers.base import JobStatus
from launcher.schedulers.batch import SCRIPT_SETTINGS, BatchScheduler, record_job_id, record_refusal, record_submission
from launcher.schedulers.commands import call, job_id_in
from launcher.schedulers.rendering import Variables, render
from launcher.schedulers.slurm_limits import check_limits, fields_of, max_array_size
from launcher.schedulers.variables import without_parent_job
from launcher.storage import write_text
from launcher.supervisor.hooks import JobEnd

# Any other counts as running.
STATES = {
    "PENDING": RunState.QUEUED,
    "CONFIGURING": RunState.QUEUED,
    "REQUEUED": RunState.QUEUED,
    "REQUEUE_HOLD": RunState.QUEUED,
    "REQUEUE_FED": RunState.QUEUED,
    "RESV_DEL_HOLD": RunState.QUEUED,
    "SPECIAL_EXIT": RunState.QUEUED,
    "EXPEDITING": RunState.QUEUED,
    "REVOKED": RunState.STOPPED,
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
# By option: the variables SBATCH_... that would beat that directive, or clash with it.
GPU_VARIABLES = ("GRES", "GPUS", "GPUS_PER_NODE", "GPUS_PER_TASK", "GPUS_PER_SOCKET")
MEMORY_VARIABLES = ("MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU")
GPU_OPTIONS = ("--gpus", "-G", "--gpus-per-node", "--gpus-per-task", "--gpus-per-socket")
OVERRIDING_VARIABLES = {
    **dict.fromkeys(["--gres", *GPU_OPTIONS], GPU_VARIABLES),
    **dict.fromkeys(["--mem", "--mem-per-cpu", "--mem-per-gpu"], MEMORY_VARIABLES),
    **dict.fromkeys(["--requeue", "--no-requeue"], ("REQUEUE", "NO_REQUEUE")),
    "--time": ("TIMELIMIT",),
}
# These would take the job's output elsewhere, or make sbatch do something else.
ALWAYS_CLEARED = ("OUTPUT", "ERROR", "WAIT", "ARRAY_INX")
PREEMPTION_TEST = BUNDLED / "templates" / "slurm_preempted.sh"


class Slurm(BatchScheduler):
    template = "slurm.sh.j2"
    capabilities = Capabilities(
        settings=SCRIPT_SETTINGS | {"qos", "gpu_type", "constraint", "nodelist", "exclude"},
        # Its node names need not be in DNS. The job's script runs srun on node 0, whose address srun passes on.
        node0_address_variable="SLURM_LAUNCH_NODE_IPADDR",
    )

    releaser = ("scontrol", "release")

    def own_variables(self, plan: LaunchPlan, shared: Variables) -> Variables:
        allocation, directives = plan.topology.nodes.allocation, plan.scheduler.directives
        asks_for_gpus = _options_in(directives) & {*GPU_OPTIONS} or re.search("--gres[= ].*gpu", " ".join(directives))
        return {"directive_has_gpus": bool(asks_for_gpus), "gpus_of_tasks": allocation and allocation.gpus_per_node}

    def check(self, plan: LaunchPlan, script: str) -> None:
        options = _options_in(_directives(script))
        is_elsewhere = options & {"--clusters", "-M"} or os.environ.keys() & {"SBATCH_CLUSTERS", "SLURM_CLUSTERS"}
        if not is_elsewhere:
            check_limits(plan, options)
        call(["sbatch", "--test-only"], script, env=_sbatch_environment(script))

    def submit(self, plan: LaunchPlan, script: str) -> str:
        return _sbatch(plan, script, plan.paths.absolute().job_log)

    def start_all(self, plans: Sequence[LaunchPlan], parallel: int | None) -> list[str]:
        """As one array for each kind of request, since the tasks of an array share their directives."""
        arrays: dict[tuple[bool, tuple[str, ...]], list[tuple[LaunchPlan, str]]] = defaultdict(list)
        for plan in plans:
            script = self.script(plan)
            shared = tuple(line for line in _directives(script) if not line.startswith("--job-name"))
            arrays[bool(plan.predecessor), shared].append((plan, script))
        most = max_array_size()
        return [
            _submit_array(directives, tasks[first : first + most], parallel)
            for (_, directives), tasks in arrays.items()
            for first in range(0, len(tasks), most)
        ]

    def job_statuses(self, job_ids: Sequence[str]) -> dict[str, JobStatus]:
        by_cluster = defaultdict(set)
        for address in job_ids:
            job, _, cluster = address.partition(";")
            by_cluster[cluster].add(job.partition("_")[0])
        # The user's own SQUEUE_* would filter the answer.
        env = {name: value for name, value in without_parent_job(os.environ).items() if not name.startswith("SQUEUE_")}
        statuses = {}
        for cluster, jobs in by_cluster.items():
            command = ["squeue", "--noheader", "--array", "--states=all", "--format=%i|%T|%r", *_at(cluster)]
            listing = call([*command, f"--jobs={','.join(sorted(jobs))}"], harmless="Invalid job id", env=env)
            for job, code, reason in re.findall(r"(?m)^([^|\n]*)\|([^|\n]*)\|(.*)", listing):
                statuses[f"{job};{cluster}" if cluster else job] = JobStatus(
                    STATES.get(code, RunState.RUNNING),
                    reason if code == "PENDING" else code,
                    is_held=reason.startswith("JobHeld"),
                )
        return statuses

    def cancel(self, job_id: str) -> None:
        job, _, cluster = job_id.partition(";")
        call(["scancel", *_at(cluster), job])

    def release_command(self, job_id: str) -> list[str]:
        job, _, cluster = job_id.partition(";")
        return ["scontrol", *_at(cluster), "release", job]

    def is_being_preempted(self, job_id: str) -> bool:
        """Up to 23.11, Slurm does not requeue a job that ends by itself in its grace time.

        Later ones do, but hold it after MaxBatchRequeue times. A requeue that the job asks for does not count.
        """
        try:
            call(["bash", "-c", f'{PREEMPTION_TEST.read_text()}is_preempted "$0"', job_id])
        except LaunchError:
            return False
        return True

    def replace_hosts(self, plan: LaunchPlan, job_id: str, hosts: list[str]) -> NextAction | None:
        """Slurm changes a job's exclusions only while it waits, so the job's script does that after its requeue."""
        excluded = expand_hosts(plan.scheduler.exclude) if plan.scheduler.exclude else []
        with contextlib.suppress(LaunchError):  # A container may have no scontrol.
            job = fields_of(call(["scontrol", "--oneliner", "show", "job", job_id]))
            partition = fields_of(call(["scontrol", "--oneliner", "show", "partition", job["Partition"]]))
            excluded = _hosts_in(job, "ExcNodeList")
            left = set(_hosts_in(partition, "Nodes")) - {*excluded, *hosts}
            if len(left) < plan.topology.nnodes or set(hosts) & set(_hosts_in(job, "ReqNodeList")):
                return None  # It would wait for ever.
        write_text(plan.paths.exclusion, ",".join(dict.fromkeys([*excluded, *hosts])), durable=False)
        return NextAction.REQUEUE

    def read_job_log(self, text: str) -> JobEnd:
        lost = re.search(
            r"(?m)Node failure on (\S+)$|srun: error: ([\w.-]+): tasks? \S+: (?:Killed|Out Of Memory)", text
        )
        if lost:
            return JobEnd(lost_host=lost[2] or expand_hosts(lost[1])[0], out_of_memory=lost[0].endswith("Memory"))
        return JobEnd(on_purpose=bool(re.search(r"DUE TO (PREEMPTION|JOB REQUEUE|TIME LIMIT)", text)))


def _at(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def _hosts_in(fields: dict[str, str], key: str) -> list[str]:
    return [] if fields.get(key, "(null)") == "(null)" else expand_hosts(fields[key])


def _sbatch(plan: LaunchPlan, script: str, log: Path, *options: str) -> str:
    # What Slurm itself has to say then lands in the job's log. It would drop a backslash from the name.
    output = os.devnull if "\\" in str(log) or not str(log).isprintable() else str(log).replace("%", "%%")
    command = ["sbatch", "--parsable", f"--output={output}", *options, *(["--hold"] if plan.predecessor else [])]
    # The id has `;CLUSTER` after it if the job went to a cluster that was named.
    return job_id_in(call(command, script, env=_sbatch_environment(script)), r"(?m)^(\d+(;\S+)?)$", "sbatch")


def _sbatch_environment(script: str) -> dict[str, str]:
    """sbatch lets its variables beat a script's directives."""
    cleared = list(ALWAYS_CLEARED)
    for option in _options_in(_directives(script)):
        cleared += OVERRIDING_VARIABLES.get(option, [option.lstrip("-").upper().replace("-", "_")])
    beaten = {f"SBATCH_{name}" for name in cleared}
    return {name: value for name, value in without_parent_job(os.environ).items() if name not in beaten}


def _directives(script: str) -> list[str]:
    """They are read as sbatch reads them, since a site's template may add its own."""
    directives = []
    for line in script.split("\n"):
        if line.strip() and not line.lstrip().startswith("#"):
            break  # sbatch stops at the first command.
        if line.startswith("#SBATCH"):
            directives.append(line.removeprefix("#SBATCH").strip())
    return directives


def _options_in(directives: Iterable[str]) -> set[str]:
    return {option for line in directives for option in re.findall(r"(?:^| )(--[\w-]+|-\w)", line)}


def _submit_array(directives: tuple[str, ...], tasks: list[tuple[LaunchPlan, str]], parallel: int | None) -> str:
    plans = [plan for plan, _ in tasks]
    scripts = [plan.paths.absolute().job_script for plan in plans]
    array_script = render("slurm_array.sh.j2", {"directives": list(directives), "scripts": scripts})
    indexes = f"0-{len(plans) - 1}%{parallel}" if parallel else f"0-{len(plans) - 1}"
    options = [f"--array={indexes}", f"--job-name=fm-{slug(plans[0].paths.exp_group)}"]
    for plan, script in tasks:
        record_submission(plan, script)
    try:
        address = _sbatch(plans[0], array_script, Path(os.devnull), *options)
    except LaunchError as error:
        for plan in plans:
            record_refusal(plan, error)
        raise
    job_id, semicolon, cluster = address.partition(";")
    for index, plan in enumerate(plans):
        record_job_id(plan, f"{job_id}_{index}{semicolon}{cluster}")
    return job_id
