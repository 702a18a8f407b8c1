"""Settings and environment in, a LaunchPlan out. A dry run prints the plan; a launch carries it out."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from launcher.config.fm9g.arguments import wrapper_args
from launcher.config.job import TrainJob
from launcher.config.locate import MODEL, is_hub_name, missing_config
from launcher.config.model import ModelSpec, load_model_spec
from launcher.config.parallel import BatchLayout, ParallelDims, batch_layout
from launcher.config.settings import Settings
from launcher.config.trainer_args import render_trainer_args, with_arguments
from launcher.errors import FailureKind, InputError, LaunchError
from launcher.hardware.gpus import Detection, Gpu
from launcher.hardware.host import usable_cores, usable_threads
from launcher.launch import files, topology
from launcher.launch.allocation import Allocation, read_allocation
from launcher.launch.command import node_variables, run_variables, torchrun_command
from launcher.launch.topology import Findings
from launcher.launch.warnings import idle_settings, likely_slips
from launcher.runs.ids import derive_run_id
from launcher.runs.paths import RunPaths
from launcher.runs.resume import Start, changes_since, choose_start
from launcher.storage import Json

CERTAIN = FailureKind.CHECK
"""The kind of a problem that even a dry run refuses."""
NOAM_WARMUP = 100
"""ModelScope's, whose users ask for this schedule."""


@dataclass(frozen=True)
class LaunchPlan:
    requested: Settings
    """What the user asked for, with the run's ID: all that a resume or another node needs."""
    settings: Settings
    """The same, with all that was derived from it on this machine."""
    paths: RunPaths
    job: TrainJob
    entry_args: list[str]
    command: list[str]
    env: dict[str, str]
    gpus: list[Gpu]
    allocation: Allocation | None
    is_remote: bool
    """Whether the nodes are other machines, whose hardware is unknown here."""
    start: Start | None = None
    batch: BatchLayout | None = None
    warnings: list[str] = field(default_factory=list)
    problems: list[LaunchError] = field(default_factory=list)

    @property
    def run_id(self) -> str:
        return self.paths.run_id

    @property
    def nnodes(self) -> int:
        return self.settings.launch.nnodes or 1

    @property
    def node_rank(self) -> int:
        return self.settings.launch.node_rank or 0

    @property
    def n_gpus(self) -> int:
        return self.settings.launch.n_gpus or 1

    @property
    def changes(self) -> list[str]:
        """How this launch differs from the run that it resumes."""
        stored = self.start and self.start.stored
        if not stored:
            return []
        changes = changes_since(stored, self.job)
        if stored.world_size != self.nnodes * self.n_gpus and self.batch:
            changes.append(f"processes {stored.world_size} -> {self.nnodes * self.n_gpus}")
        if self.batch and stored.global_batch_size != self.batch.global_batch_size:
            changes.append(f"rows an update {stored.global_batch_size} -> {self.batch.global_batch_size}")
        return changes

    def to_json(self, script: str | None = None) -> Json:
        paths = self.paths.absolute()
        return {
            "run_id": self.run_id,
            "settings": {key: one.to_json() for key, one in self.settings.report().items()},
            "command": self.command,
            "entry_args": self.entry_args,
            "env": self.env,
            "paths": {name: str(getattr(paths, name)) for name in ("checkpoints", "logs", "tensorboard")},
            "gpus": [{key: getattr(gpu, key) for key in ("index", "uuid", "name", "memory_gib")} for gpu in self.gpus],
            "start": self.start and self.start.describe(),
            "warnings": self.warnings + [f"{problem.message} {problem.hint}" for problem in self.problems],
            "script": script,
        }


def make_plan(
    requested: Settings,
    environ: Mapping[str, str],
    node: Allocation | None = None,
    frozen: Mapping[str, str] | None = None,
) -> LaunchPlan:
    """Reads files and NVML; writes nothing. `node` is the place that a submitted job gave this machine."""
    findings = Findings(list(requested.warnings))
    scheduled = node is None and requested.launch.scheduler != "local"
    allocation = None if scheduled else node or read_allocation(environ)
    settings = _entry_defaults(files.adopt_pretrained(files.expand_home(requested)))
    settings = topology.place_request(settings) if scheduled else topology.place_nodes(settings, allocation, findings)
    fans_out = bool(allocation and allocation.needs_srun and settings.launch.nnodes != 1)
    is_remote = scheduled or (fans_out and node is None and requested.launch.node_rank is None)

    settings = topology.derive_port(derive_run_id(settings, environ, _shared_job(settings, allocation, scheduled)))
    requested = requested.derive(settings["model_unique"].where, model_unique=settings.train.model_unique)
    paths, detection = RunPaths.of(settings), Detection()
    if not is_remote:
        settings, detection = topology.choose_devices(settings, environ, findings)
    job = files.locate_files(settings, paths, frozen or {}, findings)
    entry_args = _entry_args(settings, job, findings)
    if settings.bundled:
        job = with_arguments(job, settings.extra_args)
    env = run_variables(settings, paths)
    if not is_remote:
        env |= node_variables(settings, detection, usable_cores(), environ)
        if (settings.launch.n_gpus or 1) > usable_threads():
            findings.warnings.append(f"{settings.launch.n_gpus} ranks share {usable_threads()} cores; ask for more.")
    findings.warnings += [*idle_settings(settings, environ), *likely_slips(requested)]

    start, batch = _start_and_batch(settings, job, paths, findings) if settings.bundled else (None, None)
    if batch:
        sizes = {
            "batch_size": batch.batch_size,
            "grad_accum": batch.grad_accum,
            "global_batch_size": batch.global_batch_size,
        }
        settings = settings.derive("global batch", **{k: v for k, v in sizes.items() if settings[k].value != v})
    # The nodes of a remote job fill in their own rank and node 0's address.
    first_node: Json = {"node_rank": 0, "master_addr": "NODE0", "n_gpus": "gpu"} if is_remote else {}
    shown = settings.derive("", **{k: v for k, v in first_node.items() if not settings[k].value})
    command = torchrun_command(shown, environ, entry_args)
    return LaunchPlan(
        requested, settings, paths, job, entry_args, command, env, detection.gpus, allocation, is_remote,
        start, batch, findings.warnings, findings.problems,
    )  # fmt: skip


def plan_for_advice(requested: Settings, environ: Mapping[str, str]) -> LaunchPlan:
    """The bundled entry point's plan for these settings, for commands that only look at a launch."""
    if not requested.bundled:
        requested = replace(requested.without("entry", "pass_settings"), extra_args=())
    if requested.launch.scheduler != "ssh" and not requested.launch.n_gpus:
        requested = requested.without("scheduler")
    return make_plan(requested, environ)


def model_of(plan: LaunchPlan) -> ModelSpec:
    name, train = plan.job.model.config_path, plan.settings.train
    if not os.path.exists(name) and not is_hub_name(name):
        raise missing_config(MODEL, train.model_config_ or train.config)
    return load_model_spec(name)


def _entry_defaults(settings: Settings) -> Settings:
    """The defaults that depend on which script runs."""
    if settings.bundled:
        if not settings.launch.pass_settings:
            raise InputError("pass_settings False needs another script.", "Name it with --entry.")
        derived: Json = {"stop_when_end": True}
        if settings.train.lr_scheduler == "noam":
            derived["warmup_iters"] = NOAM_WARMUP
    else:
        if settings.train.lr == "auto":
            raise InputError("lr auto needs the bundled entry point.", "Run `fmlaunch lr`, and pass its number.")
        derived = {"max_restarts": 0} | ({"offload": True} if settings.launch.pass_settings else {})
    reason = "bundled entry point" if settings.bundled else "another entry point"
    return settings.derive(reason, **{key: value for key, value in derived.items() if not settings.chosen(key)})


def _shared_job(settings: Settings, allocation: Allocation | None, scheduled: bool) -> str:
    launch = settings.launch
    by_hand = not scheduled and (launch.nnodes or 1) > 1
    return (allocation.job_id if allocation else "") or (launch.master_addr if by_hand else "")


def _entry_args(settings: Settings, job: TrainJob, findings: Findings) -> list[str]:
    if settings.bundled:
        return [*render_trainer_args(job), *settings.extra_args]
    if not os.path.isfile(settings.launch.entry):
        problem = InputError(f"{settings.describe('entry')} does not exist.", "Name a Python script.")
        findings.problems.append(problem)
    return [
        *(wrapper_args(job) if settings.launch.pass_settings else []),
        *settings.extra_args,
    ]


def _start_and_batch(
    settings: Settings, job: TrainJob, paths: RunPaths, findings: Findings
) -> tuple[Start | None, BatchLayout | None]:
    launch = settings.launch
    start = batch = None
    try:
        start = choose_start(
            job.checkpoint, job.model.pretrained_model, paths.checkpoints if job.checkpoint.save else None
        )
    except InputError as problem:
        findings.problems.append(problem)
    try:
        if launch.n_gpus:
            batch = batch_layout(
                job.batch,
                ParallelDims.of(job.parallel, launch.n_gpus * (launch.nnodes or 1)),
                start.stored_batch if start else None,
            )
    except InputError as problem:
        # With the number of processes given, no other machine would make the sums work.
        problem.kind = CERTAIN if settings.chosen("n_gpus") else problem.kind
        findings.problems.append(problem)
    return start, batch
