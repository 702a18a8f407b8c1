"""The settings that say where and how a job runs. None of them changes what is learned."""

from typing import Literal

from launcher.config.fields import Frozen, Group

RUN = Group("Run", "launcher")
MACHINES = Group("Machines", "launcher")
SCHEDULER = Group("Scheduler", "launcher")
RECOVERY = Group("Recovery", "launcher")

Scheduler = Literal["local", "ssh", "slurm", "pbs", "lsf", "sge", "kubernetes"]
Lines = tuple[str, ...]


class LaunchSettings(Frozen):
    entry: str = RUN("", "A script to run in place of the bundled entry point.")
    pass_settings: bool = RUN(True, "Give `entry` the wrapper's arguments. If off, only what follows `--`.")
    work_dir: str = RUN("./data", "Root of checkpoints, logs and TensorBoard events.")
    cache_dir: str = RUN("", "Token and compiler caches. Default: `cache` in work_dir.")
    skip_checks: bool = RUN(False, "Launch even if a check before the launch fails.")

    n_gpus: int | None = MACHINES(None, "Processes a node. Default: the visible GPUs, or 1 on a CPU.", ge=1, le=1024)
    device: Literal["auto", "cuda", "cpu"] = MACHINES(
        "auto", "`auto` takes the CPU only where there is no NVIDIA driver or the mask is empty."
    )
    nnodes: int | None = MACHINES(None, "Nodes. Default: the scheduler's, or 1.", ge=1, le=100_000)
    node_rank: int | None = MACHINES(None, "This node's number, when nodes are started by hand.", ge=0)
    master_addr: str = MACHINES("", "Name or address of node 0.")
    master_port: int | None = MACHINES(None, "Port on node 0. Default: a free one, or one from the ID.", ge=1, le=65535)
    rdzv_backend: Literal["static", "c10d"] = MACHINES(
        "static", "torchrun's rendezvous. `static` keeps rank 0 on node 0; `c10d` orders nodes by name."
    )

    scheduler: Scheduler = SCHEDULER("local", "What starts the nodes.")
    hosts: str = SCHEDULER("", "For ssh: a list such as `g[01-04],h7`, or a hostfile.")
    ssh_config: str = SCHEDULER("", "For ssh: a configuration file in place of ~/.ssh/config.")
    forward_env: Lines = SCHEDULER((), "For ssh: variables to forward besides NCCL_*. Takes patterns.")
    partition: str = SCHEDULER("", "Partition or queue; on Kubernetes, the namespace.")
    account: str = SCHEDULER("", "Account or project to charge.")
    qos: str = SCHEDULER("", "Slurm quality of service.")
    time: str = SCHEDULER("", "Time limit: minutes, `HH:MM:SS`, `D-HH:MM:SS`, or such as `36h`.")
    cpus_per_task: int | None = SCHEDULER(None, "Cores a node.", ge=1)
    mem: str = SCHEDULER("", "Memory a node, such as `500G`.")
    gpu_type: str = SCHEDULER("", "Slurm's name for the kind of GPU.")
    constraint: str = SCHEDULER("", "Slurm node features.")
    nodelist: str = SCHEDULER("", "Slurm nodes to use.")
    exclude: str = SCHEDULER("", "Slurm nodes to avoid.")
    dependency: str = SCHEDULER("", "Jobs to wait for, in the scheduler's own syntax.")
    parallel_env: str = SCHEDULER("mpi", "Grid Engine parallel environment.")
    directives: Lines = SCHEDULER((), "A further directive, such as `--exclusive`. May be repeated.")
    setup: Lines = SCHEDULER((), "A shell line to run first: modules, conda. May be repeated.")
    container: str = SCHEDULER("", "Words to put before each node's command, such as `apptainer exec --nv x.sif`.")
    image: str = SCHEDULER("", "Kubernetes image, with fmlaunch installed.")
    volume: str = SCHEDULER("", "Kubernetes volume claim, as `NAME` or `NAME:/mount/path`.")
    template: str = SCHEDULER("", "A job template in place of the bundled one.")

    max_restarts: int = RECOVERY(3, "Restarts without progress. 0 for another entry point, unless you set it.", ge=0)
    hang_timeout: float = RECOVERY(600, "Seconds without progress after which a job is restarted; 0 for never.", ge=0)
    start_timeout: float = RECOVERY(3600, "The same while starting, compiling, preparing data or evaluating.", gt=0)
    save_timeout: float = RECOVERY(1800, "The same while saving.", gt=0)
    stop_grace: int = RECOVERY(300, "Seconds before a time limit at which the job saves and stops.", ge=1, le=65535)
    allow_faults: bool = RECOVERY(False, "Let `fmlaunch drill` kill and freeze this run's processes.")
    on_event: str = RECOVERY("", "A command to run on finish, failure, stop and restart. It reads JSON on stdin.")
