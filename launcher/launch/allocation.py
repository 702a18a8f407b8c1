"""The job that this process was started in, as its scheduler describes it in the environment."""

import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from launcher.errors import InputError
from launcher.launch.hostlist import expand_hosts, read_hostfile

Environ = Mapping[str, str]
# Step ids from here up are Slurm's own: the batch script, and salloc's shell.
FIRST_SPECIAL_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class Allocation:
    scheduler: str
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


def read_allocation(environ: Environ) -> Allocation | None:
    readers = (_slurm, _pbs, _lsf, _grid_engine, _platform)
    return next(filter(None, (reader(environ) for reader in readers)), None)


def _number(environ: Environ, *names: str) -> int | None:
    for name in names:
        if text := environ.get(name, "").strip():
            if not (text.isascii() and text.isdigit()):
                raise InputError(f"${name} cannot be {text!r}.", "Make it a whole number, or unset it.")
            return int(text)
    return None


def _slurm(environ: Environ) -> Allocation | None:
    step = _number(environ, "SLURM_STEP_ID", "SLURM_STEPID")
    in_step = "SLURM_STEP_NODELIST" in environ if step is None else step < FIRST_SPECIAL_STEP
    names = ["SLURM_STEP_NODELIST"] * in_step + ["SLURM_JOB_NODELIST", "SLURM_NODELIST"]
    hosts = expand_hosts(next(filter(None, map(environ.get, names)), ""))
    if not hosts:
        return None
    tasks, rank = _number(environ, "SLURM_STEP_NUM_TASKS") or 0, _number(environ, "SLURM_NODEID")
    if in_step and tasks > len(hosts):
        raise InputError(
            f"srun started {tasks} tasks on {len(hosts)} nodes, but fmlaunch starts a node's processes itself.",
            "Use srun --ntasks-per-node=1.",
        )
    job, task = environ.get("SLURM_ARRAY_JOB_ID"), environ.get("SLURM_ARRAY_TASK_ID")
    return Allocation(
        "slurm",
        f"{job}_{task}" if job and task else environ.get("SLURM_JOB_ID") or environ.get("SLURM_JOBID", ""),
        len(hosts),
        rank or 0,
        hosts[0],
        hosts=hosts,
        needs_srun=not in_step and not rank and len(hosts) > 1,
        start=f"{environ.get('SLURM_RESTART_COUNT', 0)}.{step}",
    )


def _pbs(environ: Environ) -> Allocation | None:
    if not environ.get("PBS_NODEFILE") or not Path(environ["PBS_NODEFILE"]).is_file():
        return None
    return _by_hosts("pbs", environ.get("PBS_JOBID", ""), list(read_hostfile(Path(environ["PBS_NODEFILE"]))))


def _lsf(environ: Environ) -> Allocation | None:
    # LSB_HOSTS is left unset when it would be too long; LSB_MCPU_HOSTS alternates names and counts.
    hosts = environ.get("LSB_MCPU_HOSTS", "").split()[::2] or environ.get("LSB_HOSTS", "").split()
    task = environ.get("LSB_JOBINDEX", "0")
    job = environ.get("LSB_JOBID", "") + f"[{task}]" * (task != "0")
    return _by_hosts("lsf", job, list(dict.fromkeys(hosts)))


def _grid_engine(environ: Environ) -> Allocation | None:
    if not environ.get("PE_HOSTFILE") or not Path(environ["PE_HOSTFILE"]).is_file():
        return None
    task = environ.get("SGE_TASK_ID", "undefined")
    job = environ.get("JOB_ID", "") + f".{task}" * (task != "undefined")
    return _by_hosts("sge", job, list(read_hostfile(Path(environ["PE_HOSTFILE"]))))


def _by_hosts(scheduler: str, job_id: str, hosts: list[str]) -> Allocation | None:
    if not hosts:
        return None
    own, short = socket.gethostname().split(".")[0], [host.split(".")[0] for host in hosts]
    rank = short.index(own) if own in short else 0 if len(hosts) == 1 else None
    return Allocation(scheduler, job_id, len(hosts), rank, hosts[0], hosts=hosts)


def _platform(environ: Environ) -> Allocation | None:
    """Kubernetes operators and training platforms. Their WORLD_SIZE and RANK count pods."""
    master = environ.get("MASTER_ADDR") or environ.get("PET_MASTER_ADDR")
    nodes = _number(environ, "PET_NNODES", "NNODES", "WORLD_SIZE") if master else None
    if not master or not nodes:
        return None
    rank = _number(environ, "PET_NODE_RANK", "NODE_RANK", "RANK", "JOB_COMPLETION_INDEX")
    return Allocation("platform", master, nodes, rank, master, _number(environ, "MASTER_PORT", "PET_MASTER_PORT"))
