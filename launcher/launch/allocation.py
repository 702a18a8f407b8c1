"""The job that this process was started in, as its scheduler describes it in the environment."""

import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from launcher.config.reader import read_text
from launcher.errors import InputError
from launcher.launch.hostlist import expand_hosts, parse_hostfile

Environ = Mapping[str, str]
# Step ids from here up are Slurm's own: the batch script, and salloc's shell.
FIRST_SPECIAL_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class Allocation:
    """A node's place in a running job."""

    scheduler: str
    """Who gave it, for messages."""
    job_id: str
    nnodes: int
    node_rank: int | None
    master_addr: str
    master_port: int | None = None
    hosts: list[str] = field(default_factory=list)
    needs_srun: bool = False
    """Slurm gave us nodes, but has started us only once."""
    start: str = ""
    """Differs between two lives of one job."""
    is_requeued: bool = False
    gpus_per_node: int | None = None
    """Where Slurm was asked for GPUs by the task, what that comes to."""
    restarts_pods: bool = False
    """Whether this process may be the replacement of one that was killed a moment ago."""


def read_allocation(environ: Environ) -> Allocation | None:
    """None outside any job."""
    for reader in (_slurm, _pbs, _lsf, _grid_engine, _platform):
        allocation = reader(environ)
        if allocation:
            return allocation
    return None


def _number(environ: Environ, *names: str) -> int | None:
    """The first of these variables that is set."""
    for name in names:
        text = environ.get(name, "").strip()
        if text and not (text.isascii() and text.isdigit()):
            raise InputError(f"${name} cannot be {text!r}.", "Make it a whole number, or unset it.")
        if text:
            return int(text)
    return None


def _slurm(environ: Environ) -> Allocation | None:
    step = _number(environ, "SLURM_STEP_ID", "SLURM_STEPID")
    in_step = "SLURM_STEP_NODELIST" in environ if step is None else step < FIRST_SPECIAL_STEP
    if "SLURM_PTY_PORT" in environ and _task_is_a_prompt(environ):
        in_step = False  # The shells of the other tasks have no terminal, and ended at once.
    job_hosts = environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST", "")
    step_hosts = environ.get("SLURM_STEP_NODELIST") if in_step else None
    hosts = expand_hosts(step_hosts or job_hosts)
    if not hosts:
        return None
    tasks = _number(environ, "SLURM_STEP_NUM_TASKS") or 0
    if in_step and tasks > len(hosts):
        raise InputError(
            f"srun started {tasks} tasks on {len(hosts)} nodes, but fmlaunch starts a node's processes itself.",
            "Use srun --ntasks-per-node=1.",
        )
    job_id = environ.get("SLURM_JOB_ID") or environ.get("SLURM_JOBID", "")
    if environ.get("SLURM_ARRAY_JOB_ID") and environ.get("SLURM_ARRAY_TASK_ID"):
        job_id = f"{environ['SLURM_ARRAY_JOB_ID']}_{environ['SLURM_ARRAY_TASK_ID']}"
    node_rank = _number(environ, "SLURM_NODEID") or 0
    return Allocation(
        scheduler="slurm",
        job_id=job_id,
        nnodes=len(hosts),
        node_rank=node_rank,
        master_addr=hosts[0],
        hosts=hosts,
        needs_srun=not in_step and node_rank == 0 and len(hosts) > 1,
        start=f"{environ.get('SLURM_RESTART_COUNT', 0)}.{step}",
        is_requeued=bool(_number(environ, "SLURM_RESTART_COUNT")),
        gpus_per_node=_gpus_of_tasks(environ),
    )


def _task_is_a_prompt(environ: Environ) -> bool:
    """Whether `srun --pty` was given a bare shell, as opposed to a command that all of its tasks run."""
    task = _number(environ, "SLURM_TASK_PID")
    try:
        words = psutil.Process(task).cmdline()[1:] if task else []
    except psutil.Error:
        return True
    return all(word.startswith("-") and not re.fullmatch(r"-\w*c\w*", word) for word in words)


def _gpus_of_tasks(environ: Environ) -> int | None:
    """On the node with the fewest tasks. The variables read like `h100:1`, `cpu=8,gres/gpu=1` and `8(x2),4`."""
    per_task = re.search(r"(\d+)$", environ.get("SLURM_GPUS_PER_TASK", "")) or re.search(
        r"gpu[^,]*[=:](\d+)(,|$)", environ.get("SLURM_TRES_PER_TASK", "")
    )
    tasks = re.findall(r"(?:^|,)(\d+)", environ.get("SLURM_TASKS_PER_NODE", ""))
    return int(per_task[1]) * min(map(int, tasks)) if per_task and tasks else None


def _pbs(environ: Environ) -> Allocation | None:
    return _by_hosts("pbs", environ.get("PBS_JOBID", ""), _hosts_in_file(environ.get("PBS_NODEFILE")))


def _lsf(environ: Environ) -> Allocation | None:
    # LSB_HOSTS is left unset when it would be too long; LSB_MCPU_HOSTS alternates names and counts.
    hosts = environ.get("LSB_MCPU_HOSTS", "").split()[::2] or environ.get("LSB_HOSTS", "").split()
    job_id, task = environ.get("LSB_JOBID", ""), environ.get("LSB_JOBINDEX", "0")
    if task != "0":
        job_id += f"[{task}]"
    return _by_hosts("lsf", job_id, list(dict.fromkeys(hosts)))


def _grid_engine(environ: Environ) -> Allocation | None:
    job_id, task = environ.get("JOB_ID", ""), environ.get("SGE_TASK_ID", "undefined")
    if task != "undefined":
        job_id += f".{task}"
    return _by_hosts("sge", job_id, _hosts_in_file(environ.get("PE_HOSTFILE")))


def _hosts_in_file(path: str | None) -> list[str]:
    if not path or not Path(path).is_file():
        return []
    content, _ = read_text(Path(path))
    return list(parse_hostfile(content))


def _by_hosts(scheduler: str, job_id: str, hosts: list[str]) -> Allocation | None:
    """For schedulers that give only a list of hosts. A node's rank is its place in it."""
    if not hosts:
        return None
    own = socket.gethostname().split(".")[0]
    short_names = [host.split(".")[0] for host in hosts]
    node_rank = None
    if own in short_names:
        node_rank = short_names.index(own)
    elif len(hosts) == 1:
        node_rank = 0
    return Allocation(scheduler, job_id, len(hosts), node_rank, master_addr=hosts[0], hosts=hosts)


def _platform(environ: Environ) -> Allocation | None:
    """Kubernetes operators and training platforms. Their WORLD_SIZE and RANK count pods."""
    master = environ.get("MASTER_ADDR") or environ.get("PET_MASTER_ADDR")
    nodes = _number(environ, "PET_NNODES", "NNODES", "WORLD_SIZE") if master else None
    if not master or not nodes:
        return None
    rank = _number(environ, "PET_NODE_RANK", "NODE_RANK", "RANK", "JOB_COMPLETION_INDEX")
    port = _number(environ, "MASTER_PORT", "PET_MASTER_PORT")
    return Allocation(
        "platform",
        job_id=master,
        nnodes=nodes,
        node_rank=rank,
        master_addr=master,
        master_port=port,
        restarts_pods=True,
    )
