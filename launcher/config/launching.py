"""The settings that the launcher itself acts on: what a run is called, and where and how it runs.

None of them reaches the entry point. Still, n_gpus and nnodes multiply the batch unless global_batch_size is set.
"""

import re
from typing import Literal

from launcher.config.fields import SettingsGroup, setting

SchedulerName = Literal["local", "ssh", "slurm", "pbs", "lsf", "sge", "kubernetes"]
Device = Literal["auto", "cuda", "cpu"]
TRACKERS = ("wandb", "mlflow")
Lines = tuple[str, ...]


def is_module_name(text: str) -> bool:
    return bool(re.fullmatch(r"\w[\w-]*(\.[\w-]+)*", text)) and not text.endswith(".py")


class NameSettings(SettingsGroup):
    heading = "Run"

    config: str = setting("8b", "Train config: a name in train_configs/, or a path.", wrapper_flag="")
    model_unique: str = setting(
        "", "Run ID. Launching an existing ID continues it. Default: a new one.", wrapper_flag=""
    )
    exp_group: str = setting("", "Prefix of the TensorBoard folder, such as `ablation/`.", wrapper_flag="")


class EntrySettings(SettingsGroup):
    heading = "Run"

    script: str = setting("", "A script to run in place of the bundled entry point.", key="entry")
    module: str = setting("", "A module to run in place of `entry`, as `python -m` does.", added=True)
    pass_settings: bool = setting(True, "Give `entry` the wrapper's arguments. If off, only what follows `--`.")
    snapshot: bool = setting(True, "Freeze the code of `entry` or `module` at the launch.", added=True)
    after: str = setting("", "A run of this work folder that must have finished before this one starts.", added=True)
    work_dir: str = setting("./data", "Root of checkpoints, logs and TensorBoard events.")
    cache_dir: str = setting("", "Token and compiler caches. Default: `cache` in work_dir.")
    skip_checks: bool = setting(False, "Launch even if a check before the launch fails.")

    @property
    def target(self) -> str:
        """The user's script or module. Empty for the bundled entry point."""
        return self.module or self.script


class TrackingSettings(SettingsGroup):
    heading = "Logs and evaluation"

    # transformers' configs have the last two. TensorBoard's events are always written.
    report_to: tuple[Literal["wandb", "mlflow", "tensorboard", "none"], ...] = setting(
        (), "A tracker to send the metrics and settings to. May be repeated.", added=True
    )

    @property
    def trackers(self) -> list[str]:
        return [name for name in TRACKERS if name in self.report_to]


class MachineSettings(SettingsGroup):
    heading = "Machines"

    n_gpus: int | None = setting(None, "Processes per node. Default: the visible GPUs, or 1 on a CPU.", ge=1, le=1024)
    device: Device = setting("auto", "`auto` takes the CPU only where there is no NVIDIA driver or the mask is empty.")
    nnodes: int | None = setting(None, "Nodes. Default: the scheduler's, or 1.", ge=1, le=100_000)
    node_rank: int | None = setting(None, "This node's number, when nodes are started by hand.", ge=0)
    master_addr: str = setting("", "Name or address of node 0.")
    master_port: int | None = setting(None, "Port on node 0. Default: a free one, or one from the ID.", ge=1, le=65535)
    rdzv_backend: Literal["static", "c10d"] = setting(
        "static", "torchrun's rendezvous. `static` keeps rank 0 on node 0; `c10d` orders nodes by name."
    )


class SchedulerSettings(SettingsGroup):
    heading = "Scheduler"

    name: SchedulerName = setting("local", "What starts the nodes.", key="scheduler")
    hosts: str = setting("", "For ssh: a list such as `g[01-04],h7`, or a hostfile.")
    ssh_config: str = setting("", "For ssh: a configuration file in place of ~/.ssh/config.")
    forward_env: Lines = setting((), "Variables that the nodes must get, besides NCCL_*. Takes patterns.")
    partition: str = setting("", "Partition or queue; on Kubernetes, the namespace.")
    account: str = setting("", "Account or project to charge.")
    qos: str = setting("", "Slurm quality of service.")
    time: str = setting("", "Time limit: minutes, `HH:MM:SS`, `D-HH:MM:SS`, or such as `36h`.")
    cpus_per_task: int | None = setting(None, "Cores per node.", ge=1)
    mem: str = setting("", "Memory per node, such as `500G`.")
    gpu_type: str = setting("", "Slurm's name for the kind of GPU.")
    constraint: str = setting("", "Slurm node features.")
    nodelist: str = setting("", "Slurm nodes to use.")
    exclude: str = setting("", "Slurm nodes to avoid.")
    dependency: str = setting("", "Jobs to wait for, in the scheduler's own syntax.")
    parallel_env: str = setting("mpi", "Grid Engine parallel environment.")
    directives: Lines = setting((), "A further directive, such as `--exclusive`. May be repeated.")
    setup: Lines = setting((), "A shell line to run first: modules, conda. May be repeated.")
    container: str = setting("", "Words to put before each node's command, such as `apptainer exec --nv x.sif`.")
    image: str = setting("", "Kubernetes image, with fmlaunch installed.")
    volume: str = setting("", "Kubernetes volume claim, as `NAME` or `NAME:/mount/path`.")
    pod_env: Lines = setting((), "A variable of each pod, as `NAME=VALUE`. May be repeated.", added=True)
    pod_secret: Lines = setting(
        (), "A Secret whose keys become variables; or, as `NAME:/path`, files. May be repeated.", added=True
    )
    pod_volume: Lines = setting((), "A further claim, as `NAME:/path` or `NAME:/path:ro`. May be repeated.", added=True)
    pod_resource: Lines = setting((), "A further resource, such as `rdma/ib=1`. May be repeated.", added=True)
    pod_label: Lines = setting((), "A label of the Job and its pods, as `KEY=VALUE`. May be repeated.", added=True)
    pod_capability: Lines = setting((), "A Linux capability, such as `IPC_LOCK`. May be repeated.", added=True)
    template: str = setting("", "A job template in place of the bundled one.")


class RecoverySettings(SettingsGroup):
    heading = "Recovery"

    max_restarts: int = setting(3, "Restarts without progress. 0 for another entry point, unless you set it.", ge=0)
    hang_timeout: float = setting(600, "Seconds without progress after which a job is restarted; 0 for never.", ge=0)
    start_timeout: float = setting(3600, "The same while starting, compiling, preparing data or evaluating.", gt=0)
    save_timeout: float = setting(1800, "The same while saving.", gt=0)
    stop_grace: int = setting(300, "Seconds before a time limit at which the job saves and stops.", ge=1, le=65535)
    allow_faults: bool = setting(False, "Let `fmlaunch drill` deal faults to this run's processes and files.")
    on_event: str = setting("", "A command to run when an attempt ends or the loss diverges. It reads JSON on stdin.")
    node_check: str = setting(
        "", "A command that each node runs before each attempt; if it fails, the node is bad.", added=True
    )
