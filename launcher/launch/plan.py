"""Settings and environment in, a LaunchPlan out. A dry run prints the plan; a launch carries it out."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

from launcher.config.fm9g.arguments import wrapper_args
from launcher.config.job import TrainJob
from launcher.config.launching import RecoverySettings, SchedulerSettings
from launcher.config.model import brings_own_config, load_model_spec
from launcher.config.parallel import BatchLayout, ParallelDims, batch_layout
from launcher.config.positions import DEFAULT_MAX_LENGTH, with_max_length
from launcher.config.settings import Layer, Settings
from launcher.config.splitting import counts_to_divide
from launcher.config.trainer_args import render_trainer_args, with_arguments
from launcher.errors import InputError
from launcher.hardware.host import usable_threads
from launcher.launch.allocation import Allocation, read_allocation
from launcher.launch.capabilities import Capabilities
from launcher.launch.command import EntryPoint, choose_entry_point, launch_variables, torchrun_command
from launcher.launch.devices import devices_to_request, local_devices
from launcher.launch.entry import check_entry
from launcher.launch.findings import Findings, PlanWarning, Problem
from launcher.launch.finished import is_finished, unused_changes_warnings
from launcher.launch.length import lowered_default
from launcher.launch.nodes import Nodes, check_master_addr, nodes_to_request, port_of_run, running_nodes
from launcher.launch.resolve import resolve_job, with_implied_values
from launcher.launch.topology import Rendezvous, Topology
from launcher.launch.warnings import idle_settings, likely_slips, run_length_slips
from launcher.runs.chains import find_predecessor, find_whole_name, has_finished
from launcher.runs.ids import check_run_names, new_run_id
from launcher.runs.paths import RunPaths
from launcher.runs.record import Code, DryRun, ReportedGpu, RunFolders, record_launch
from launcher.runs.resume import Start, changes_since, check_unsaved_start, choose_start
from launcher.units import parse_time_limit

OF_SRUN = frozenset({"setup", "container", "template", "forward_env"})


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
    code: Code | None = None
    """The user's code, once the launch has frozen it."""
    predecessor: RunPaths | None = None
    """The run that `after` names, if that has yet to finish."""
    is_unchecked: bool = False
    """Whether some of its checks have to wait for that."""
    unmet_after: InputError | None = None
    """Why a config's `after` is ignored. A warning says so; a caller who is shown no warnings gets this raised."""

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
    def time_limit_s(self) -> int | None:
        return parse_time_limit(self.scheduler.time) if self.scheduler.time else None

    @property
    def grace_s(self) -> int:
        """How long before its time limit the job is asked to stop."""
        limit, grace = self.time_limit_s, self.recovery.stop_grace
        return max(1, min(grace, limit // 4)) if limit else grace

    @property
    def skips_checks(self) -> bool:
        return self.requested.entry.skip_checks

    @property
    def blocking_problems(self) -> list[Problem]:
        return [] if self.skips_checks else list(self.problems)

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

    def insist_on_after(self) -> None:
        """For a launch whose warnings nobody may see."""
        if self.unmet_after:
            hint = f'{self.unmet_after.hint} With after="" it waits for none.'
            raise InputError(f"The config's after cannot be met. {self.unmet_after.message}", hint)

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

    def record(self, script: str | None = None) -> None:
        """Makes this the run's latest launch."""
        record_launch(self.paths, self.requested, self.report(script), self.code)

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
    code: Code | None = None,
) -> LaunchPlan:
    """Reads files and NVML; writes nothing. `capabilities` are those of the scheduler that `requested` names.

    On a node of a job that was started elsewhere, `place` is this machine's place in it, and `frozen_configs` are
    the job's own copies of its configs, and `code` is its snapshot.
    """
    findings = Findings()
    unmet_after = _unmet_after(requested) if place is None else None
    if unmet_after:
        reason = f"this run starts at once. {unmet_after.message} {unmet_after.hint.rstrip('.')}"
        requested = requested.ignoring("after", reason)
    settings = with_implied_values(requested)
    findings.warn(*settings.warnings)

    if capabilities.starts_nodes and place is None:
        nodes = nodes_to_request(settings, capabilities, findings)
    else:
        nodes = running_nodes(settings, place or _allocation(settings, environ), findings)
    if not settings.names.model_unique:
        run_id, reason = new_run_id(settings, environ, nodes.shared_job)
        requested = requested.derive(reason, model_unique=run_id)
        settings = settings.derive(reason, model_unique=run_id)
    check_run_names(settings)
    paths = RunPaths.of(settings)
    predecessor = None
    if settings.entry.after and place is None:
        predecessor = find_predecessor(paths, settings.entry.after)
        requested = requested.derive("the run that it names", after=predecessor.run_id)
        settings = settings.derive("the run that it names", after=predecessor.run_id)
        if has_finished(predecessor):
            predecessor = None
        elif awaits_model(settings) and not settings.chosen("max_length"):
            # Marked as derived, it is worked out again once the model is there.
            requested = requested.derive("until the model exists", max_length=DEFAULT_MAX_LENGTH)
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
        findings.warn(*run_length_slips(job, start), *unused_changes_warnings(job, start))
    if not (settings.bundled or code):
        check_entry(settings, findings)
    entry_point = choose_entry_point(settings.entry, _entry_args(settings, rendered), environ)
    # Inside an allocation, Slurm's job script starts the nodes.
    acting = (
        replace(capabilities, settings=OF_SRUN) if nodes.is_remote and not capabilities.starts_nodes else capabilities
    )
    findings.warn(*idle_settings(settings, job, acting, topology.devices.kind, environ), *likely_slips(requested))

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
        code=code,
        predecessor=predecessor,
        unmet_after=unmet_after,
    )


def _unmet_after(requested: Settings) -> InputError | None:
    """Not raised, since a config may have had a key of that name, for another program, before it was a setting."""
    if requested.entry.after and requested.layer("after") < Layer.FLAGS and "after" not in requested.derived:
        try:
            find_whole_name(RunPaths.of(requested).work_dir, requested.entry.after)
        except InputError as error:
            return InputError(error.message, f"{error.hint} For this run to wait, launch that one first.")
    return None


def awaits_model(settings: Settings) -> bool:
    """Whether `pretrained_model` has yet to be written, so that nothing is known of its config."""
    pretrained = os.path.expanduser(settings.text("pretrained_model"))
    return bool(pretrained) and not os.path.exists(pretrained) and not brings_own_config(pretrained)


def _allocation(settings: Settings, environ: Mapping[str, str]) -> Allocation | None:
    try:
        return read_allocation(environ)
    except InputError:
        if settings.machines.nnodes == 1:  # That needs nothing of the environment.
            return None
        raise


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
        timeout_s=settings.recovery.start_timeout,
    )
    if nodes.is_remote:
        return Topology(nodes, devices_to_request(settings, nodes, capabilities, findings), rendezvous)
    topology = Topology(nodes, local_devices(settings, capabilities, environ, findings), rendezvous)
    if topology.nproc_per_node > usable_threads():
        text = f"{topology.nproc_per_node} ranks share {usable_threads()} cores; ask for more."
        findings.warn(text, about_this_node=True)
    return topology


def _entry_args(settings: Settings, job: TrainJob) -> list[str]:
    if settings.bundled:
        return [*render_trainer_args(job), *settings.extra_args]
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
        if not folder:
            check_unsaved_start(job.checkpoint, paths.checkpoints)
        start = choose_start(job.checkpoint, job.model.pretrained_model, folder)
    if topology.devices.per_node is not None:
        # With the number of processes given, no other machine would make the sums work.
        with findings.collecting(certain=size_is_given):
            dims = ParallelDims.of(job.parallel, topology.world_size, _counts_of_model(job))
            layout = batch_layout(job.batch, dims, start.stored_batch if start else None)
    if layout:
        for key in ("batch_size", "grad_accum", "global_batch_size"):
            if getattr(layout, key) != getattr(job.batch, key):
                findings.derive("global batch", **{key: getattr(layout, key)})
    return start, layout


def _counts_of_model(job: TrainJob) -> dict[str, int]:
    if max(job.parallel.tp_size, job.parallel.cp_size, job.parallel.ep_size) > 1:
        with contextlib.suppress(InputError):  # The checks report it.
            return counts_to_divide(load_model_spec(job.model.config_path).text_config, job.parallel.tp_size)
    return {}
