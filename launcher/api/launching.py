"""Carrying out a plan: in this process, in the background, or in a queue."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from launcher.api.elsewhere import call_in_directory
from launcher.api.planning import plan_launch, scheduler_of, unchecked_plan
from launcher.api.preview import preview_data, preview_model
from launcher.api.records import recorded_launch
from launcher.api.snapshots import with_snapshot
from launcher.config.layers import Flags
from launcher.config.settings import Settings
from launcher.errors import EXIT_STOPPED, InputError, LaunchError
from launcher.launch.checks import check_plan, enforce_checks
from launcher.launch.command import command_for
from launcher.launch.finished import unused_changes_warnings
from launcher.launch.frozen_job import FrozenJob
from launcher.launch.plan import LaunchPlan
from launcher.runs.chains import note_hold
from launcher.runs.events import Diagnosis, Ended, RunState
from launcher.runs.lease import already_running, launch_lease, node_lease, run_holder
from launcher.runs.paths import RunPaths
from launcher.runs.record import make_folders
from launcher.schedulers.direct import DirectScheduler
from launcher.schedulers.states import observe_run
from launcher.schedulers.waiting import await_predecessor, start_watcher

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AlreadyFinished:
    """Nothing was started."""


@dataclass(frozen=True)
class RanHere:
    exit_status: int


@dataclass(frozen=True)
class InBackground:
    job_id: str | None
    """None without a queue."""


def carry_out(
    plan: LaunchPlan, detach: bool, on_admitted: Callable[[], None]
) -> AlreadyFinished | RanHere | InBackground:
    """The whole of a command's launch. Without a queue, and unless `detach`, this process supervises it to its end."""
    is_watched = not (detach or plan.capabilities.queues)
    if not admit(plan, is_watched):
        return AlreadyFinished()
    on_admitted()
    plan = with_snapshot(plan)
    if is_watched:
        return RanHere(run_in_foreground(plan))
    job_id = start_in_background(plan)
    if detach and observe_run(plan.paths).state is RunState.FAILED:
        raise LaunchError(f"Run {plan.run_id} ended at once.", f"See {plan.paths.job_log}.")
    return InBackground(job_id)


def admit(plan: LaunchPlan, is_watched: bool = False) -> bool:
    """Raises if a checked plan must not be carried out. Returns False if it need not be, since the run is finished.

    A launch that `is_watched` starts at once and in the foreground, where its workers tell what they find in the data.
    """
    _refuse_if_active(plan)
    if not plan.is_finished:
        enforce_checks(plan)
        preview_model(plan, is_watched)
        preview_data(plan, is_watched)
        scheduler_of(plan).check_all([plan])
        return True
    logger.info(f"Run {plan.run_id} is already finished; nothing more is trained unless train_iters or epochs grows.")
    for warning in unused_changes_warnings(plan.job, plan.start):
        logger.warning(warning)
    keeps_record = plan.topology.node_rank == 0 and plan.paths.events.exists()
    if keeps_record and observe_run(plan.paths).state is not RunState.FINISHED:
        # A later launch had failed before it trained.
        Ended(outcome=RunState.FINISHED).append_to(plan.paths.events)
    return False


def run_in_foreground(plan: LaunchPlan) -> int:
    """For a scheduler without a queue. Returns the exit status; it needs the main thread."""
    scheduler = scheduler_of(plan)
    assert isinstance(scheduler, DirectScheduler)
    if plan.requested.entry.after:
        job = FrozenJob.of(plan)
        make_folders(plan.paths)
        plan.record()
        if plan.predecessor and not await_predecessor(plan):
            return EXIT_STOPPED
        plan = _checked_after_wait(job)
    note_hold(plan.paths, None)
    return scheduler.run(plan)


def _checked_after_wait(job: FrozenJob) -> LaunchPlan:
    try:
        plan = check_plan(_plan_of(job))
        enforce_checks(plan)
    except LaunchError as error:
        Ended(outcome=RunState.FAILED, diagnosis=Diagnosis.of(error)).append_to(job.paths.events)
        raise
    return plan


def start_in_background(plan: LaunchPlan) -> str | None:
    """Returns once the run is started or queued; in a queue, with the job's id."""
    scheduler = scheduler_of(plan)
    if plan.capabilities.queues:
        job_id = scheduler.start(plan)
        start_watcher([plan])
        return job_id
    # The new process takes the run's own lock only once it is up. Until then a second launch would be admitted too,
    # and would take the start of the first for its own.
    make_folders(plan.paths)
    lease = launch_lease(plan.paths.control, plan.topology.node_rank)
    if not lease.acquire():
        raise already_running(plan.run_id, lease.holder())
    try:
        _refuse_if_active(plan)
        return scheduler.start(plan)
    finally:
        lease.release()


def launch_in_background(requested: Settings) -> RunPaths:
    """The whole of a launch that nobody watches. The paths are absolute."""
    plan = plan_launch(requested)
    plan.insist_on_after()
    if admit(plan):
        for warning in plan.warnings:
            logger.warning(warning.text)
        start_in_background(with_snapshot(plan))
    return plan.paths.absolute()


def resume_in_background(paths: RunPaths, flags: Flags, extra_args: Sequence[str] | None) -> None:
    recorded = recorded_launch(paths, flags, extra_args)
    call_in_directory(recorded.directory, launch_in_background, recorded.settings)


def thaw_plan(job_file: Path) -> LaunchPlan:
    """The plan of a job whose checks passed before it was handed to this process."""
    return _plan_of(FrozenJob.load(job_file))


def _plan_of(job: FrozenJob) -> LaunchPlan:
    return unchecked_plan(job.requested, job.thaw_configs(), job.code)


def _refuse_if_active(plan: LaunchPlan) -> None:
    paths, topology = plan.paths, plan.topology
    if topology.nnodes > 1 and not topology.is_remote:
        # Of nodes that are started one by one, each answers only for itself.
        holder = node_lease(paths.control, topology.node_rank).holder()
    else:
        holder = run_holder(paths.control)
        _refuse_if_in_queue(paths)
    allocation = topology.nodes.allocation
    if holder and allocation and allocation.restarts_pods:
        logger.info(
            f"Run {plan.run_id} is locked by {holder.host}. If that pod has died, its lock expires in a minute."
        )
        holder = node_lease(paths.control, topology.node_rank).await_expiry()
    is_earlier_life = holder and allocation and allocation.start and holder.job == allocation.job_id
    if holder and not is_earlier_life:
        raise already_running(plan.run_id, holder)


def _refuse_if_in_queue(paths: RunPaths) -> None:
    run = observe_run(paths)
    if run.submission and run.state.is_active:
        where = f"as {run.submission.scheduler} job {run.submission.job}"
    elif run.state is RunState.QUEUED and run.evidence.waits_in_sweep:
        where = f"and {run.detail}" if run.detail else "in a sweep"
    else:
        return
    raise InputError(f"Run {paths.run_id} is already {run.state}, {where}.", f"To end it: {command_for('stop', paths)}")
