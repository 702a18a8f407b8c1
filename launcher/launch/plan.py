"""Settings and environment in, a LaunchPlan out. A dry run prints the plan; a launch carries it out."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

from launcher.config.fm9g.arguments import wrapper_args
from launcher.config.job import TrainJob
from launcher.config.launching import RecoverySettings, SchedulerSettings
from launcher.config.parallel import BatchLayout, ParallelDims, batch_layout
from launcher.config.positions import with_max_length
from launcher.config.settings import Settings
from launcher.config.trainer_args import render_trainer_args, with_arguments
from launcher.errors import InputError
from launcher.hardware.host import usable_threads
from launcher.launch.allocation import Allocation, read_allocation
from launcher.launch.capabilities import Capabilities
from launcher.launch.command import EntryPoint, choose_entry_point, launch_variables, torchrun_command
from launcher.launch.devices import devices_to_request, local_devices
from launcher.launch.findings import Findings, PlanWarning, Problem
from launcher.launch.length import lowered_default
from launcher.launch.nodes import Nodes, check_master_addr, nodes_to_request, port_of_run, running_nodes
from launcher.launch.resolve import resolve_job, with_implied_values
from launcher.launch.topology import Rendezvous, Topology
from launcher.launch.warnings import idle_settings, likely_slips, run_length_slips
from launcher.runs.ids import check_run_names, new_run_id
from launcher.runs.paths import RunPaths
from launcher.runs.record import DryRun, ReportedGpu, RunFolders
from launcher.runs.resume import Start, changes_since, choose_start, is_finished


@dataclass(frozen=True)
class LaunchPlan:
    requested: Settings
    """What the user asked for, with the run's ID: all that a resume or another node needs."""
    settings: Settings
    """The same, with all that was derived on this machine. It is for showing; act on the typed parts below."""
    paths: RunPaths
    job: TrainJob
    entry_point: EntryPoint
    topology: Topology
    capabilities: Capabilities
    scheduler: SchedulerSettings
    recovery: RecoverySettings
    env: Mapping[str, str]
    start: Start | None
    """None for another entry point, and where a problem says why."""
    batch: BatchLayout | None
    """The same; and None where the number of processes is not known yet."""
    warnings: tuple[PlanWarning, ...]
    problems: tuple[Problem, ...]

    @property
    def run_id(self) -> str:
        return self.paths.run_id

    @property
    def command(self) -> list[str]:
        return torchrun_command(self.entry_point, self.topology, self.run_id)

    @property
    def is_finished(self) -> bool:
        """Whether it would have nothing left to train."""
        return self.start is not None and is_finished(self.job, self.start)

    @property
    def skips_checks(self) -> bool:
        return self.requested.entry.skip_checks

    @property
    def blocking_problems(self) -> list[Problem]:
        return [problem for problem in self.problems if not (self.skips_checks and problem.skippable)]

    @property
    def changes(self) -> list[str]:
        """How this launch differs from the run that it resumes."""
        stored = self.start.stored if self.start else None
        if not stored:
            return []
        changes = changes_since(stored, self.job)
        if self.batch and stored.world_size != self.topology.world_size:
            changes.append(f"processes {stored.world_size} -> {self.topology.world_size}")
        if self.batch and stored.global_batch_size != self.batch.global_batch_size:
            changes.append(f"rows per step {stored.global_batch_size} -> {self.batch.global_batch_size}")
        return changes

    def with_findings(self, findings: Findings) -> "LaunchPlan":
        """With the warnings and problems of a later check."""
        return replace(
            self, warnings=(*self.warnings, *findings.warnings), problems=(*self.problems, *findings.problems)
        )

    def without_restart_data(self) -> "LaunchPlan":
        """For a restart, once the run has gone on with the new data: a further change is no longer allowed for."""
        args = (*self.entry_point.args, "--restart_data", "False")  # Of two, the later holds.
        return replace(self, entry_point=replace(self.entry_point, args=args))

    def meeting_at(self, address: str | None = None, port: int | None = None) -> "LaunchPlan":
        """With the endpoint that the node itself has found to work."""
        before = self.topology.rendezvous
        rendezvous = replace(before, address=address or before.address, port=port or before.port)
        return replace(self, topology=replace(self.topology, rendezvous=rendezvous))

    def report(self, script: str | None = None) -> DryRun:
        paths = self.paths.absolute()
        problems = [f"{problem.error.message} {problem.error.hint}" for problem in self.problems]
        return DryRun(
            run_id=self.run_id,
            settings=self.settings.report(),
            command=self.command,
            entry_args=list(self.entry_point.args),
            env=dict(self.env),
            paths=RunFolders(
                checkpoints=str(paths.checkpoints), logs=str(paths.logs), tensorboard=str(paths.tensorboard)
            ),
            gpus=[ReportedGpu.model_validate(gpu, from_attributes=True) for gpu in self.topology.devices.gpus],
            start=self.start.describe() if self.start else None,
            warnings=[warning.text for warning in self.warnings] + problems,
            script=script,
        )


def make_plan(
    requested: Settings,
    capabilities: Capabilities,
    environ: Mapping[str, str],
    place: Allocation | None = None,
    frozen_configs: Mapping[str, str] | None = None,
) -> LaunchPlan:
    """Reads files and NVML; writes nothing. `capabilities` are those of the scheduler that `requested` names.

    On a node of a job that was started elsewhere, `place` is this machine's place in it, and `frozen_configs` are
    the job's own copies of its configs.
    """
    findings = Findings(problems=[Problem(refusal, skippable=False) for refusal in requested.refusals])
    settings = with_implied_values(requested)
    findings.warn(*settings.warnings)

    if capabilities.starts_nodes and place is None:
        nodes = nodes_to_request(settings, capabilities, findings)
    else:
        nodes = running_nodes(settings, place or read_allocation(environ), findings)
    if not settings.names.model_unique:
        run_id, reason = new_run_id(settings, environ, nodes.shared_job)
        requested = requested.derive(reason, model_unique=run_id)
        settings = settings.derive(reason, model_unique=run_id)
    check_run_names(settings)
    paths = RunPaths.of(settings)
    topology = _topology(settings, nodes, capabilities, environ, findings)

    job = resolve_job(settings, paths, frozen_configs or {}, findings)
    env = launch_variables(settings, paths, topology, environ)
    rendered, start, batch = job, None, None
    if settings.bundled:
        job = with_arguments(job, settings.extra_args)
        start, batch = _start_and_batch(job, paths, topology, settings.chosen("n_gpus"), findings)
        lowered = lowered_default(requested, job, paths, start, is_frozen=frozen_configs is not None)
        if lowered:
            job, rendered = with_max_length(job, lowered.max_length), with_max_length(rendered, lowered.max_length)
            requested = requested.derive(lowered.reason, max_length=lowered.max_length)
            findings.derive(lowered.reason, max_length=lowered.max_length)
            env |= lowered.env
        findings.warn(*run_length_slips(job, start))
    entry_point = choose_entry_point(settings.entry.script, _entry_args(settings, rendered, findings), environ)
    findings.warn(*idle_settings(settings, job, capabilities, topology.devices.kind, environ), *likely_slips(requested))

    shown = settings
    for derivation in findings.derivations:
        shown = shown.derive(derivation.reason, **{derivation.key: derivation.value})
    return LaunchPlan(
        requested=requested,
        settings=shown,
        paths=paths,
        job=job,
        entry_point=entry_point,
        topology=topology,
        capabilities=capabilities,
        scheduler=shown.scheduler,
        recovery=shown.recovery,
        env=env,
        start=start,
        batch=batch,
        warnings=tuple(findings.warnings),
        problems=tuple(findings.problems),
    )


def _topology(
    settings: Settings, nodes: Nodes, capabilities: Capabilities, environ: Mapping[str, str], findings: Findings
) -> Topology:
    check_master_addr(nodes.master_addr)
    port = nodes.master_port
    if port is None:
        port = port_of_run(settings.names.model_unique)
        findings.derive("run ID", master_port=port)
    rendezvous = Rendezvous(
        backend=settings.machines.rdzv_backend,
        address=nodes.master_addr,
        port=port,
        address_is_given=bool(settings.machines.master_addr),
        port_is_given=settings.machines.master_port is not None,
    )
    if nodes.is_remote:
        return Topology(nodes, devices_to_request(settings, nodes, capabilities, findings), rendezvous)
    topology = Topology(nodes, local_devices(settings, capabilities, environ, findings), rendezvous)
    if topology.nproc_per_node > usable_threads():
        text = f"{topology.nproc_per_node} ranks share {usable_threads()} cores; ask for more."
        findings.warn(text, about_this_node=True)
    return topology


def _entry_args(settings: Settings, job: TrainJob, findings: Findings) -> list[str]:
    if settings.bundled:
        return [*render_trainer_args(job), *settings.extra_args]
    if not os.path.isfile(settings.entry.script):
        findings.block(InputError(f"{settings.describe('entry')} does not exist.", "Name a Python script."))
    if settings.entry.pass_settings:
        return [*wrapper_args(job), *settings.extra_args]
    return list(settings.extra_args)


def _start_and_batch(
    job: TrainJob, paths: RunPaths, topology: Topology, size_is_given: bool, findings: Findings
) -> tuple[Start | None, BatchLayout | None]:
    """What each rank of the bundled entry point will work out for itself, so that it can be checked and shown."""
    start = layout = None
    with findings.collecting():
        folder = paths.checkpoints if job.checkpoint.save else None
        start = choose_start(job.checkpoint, job.model.pretrained_model, folder)
    if topology.devices.per_node is not None:
        # With the number of processes given, no other machine would make the sums work.
        with findings.collecting(certain=size_is_given):
            dims = ParallelDims.of(job.parallel, topology.world_size)
            layout = batch_layout(job.batch, dims, start.stored_batch if start else None)
    if layout:
        for key in ("batch_size", "grad_accum", "global_batch_size"):
            if getattr(layout, key) != getattr(job.batch, key):
                findings.derive("global batch", **{key: getattr(layout, key)})
    return start, layout
