"""Waiting for a run, and stopping it."""

import logging
import math
import time
from collections.abc import Callable

from launcher.runs.events import Diagnosis, Ended, RunState, Started, events_size
from launcher.runs.lease import run_holder
from launcher.runs.paths import RunPaths
from launcher.runs.stop import StopReason, request_stop
from launcher.runs.sweeps import SweepRecord, stop_waiting
from launcher.schedulers.registry import scheduler_named
from launcher.schedulers.states import ObservedRun, observe_run, observe_runs

logger = logging.getLogger(__name__)

TICK_S = 0.2
FIRST_QUERY_GAP_S = 0.75
# Between two looks at a run's lock, and two questions to a scheduler.
LONGEST_LOCK_GAP_S = 1
LONGEST_QUERY_GAP_S = 30
REPEAT_STOP_S = 5
LOCK_RELEASE_WAIT_S = 10


def await_end(
    paths: RunPaths, meanwhile: Callable[[], None] = lambda: None, timeout: float | None = None
) -> ObservedRun:
    """Until the run is not active, or `timeout` has passed. `meanwhile` is called a few times a second.

    The run's own events are watched closely; its scheduler is asked ever more rarely.
    """
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    gap = FIRST_QUERY_GAP_S
    while True:
        size = events_size(paths)
        run = observe_run(paths)
        if not run.state.is_active:
            _await_lock_release(run)
            return run
        if time.monotonic() >= deadline:
            return run
        ask_at = min(time.monotonic() + gap, deadline)
        while time.monotonic() < ask_at and events_size(paths) == size:
            meanwhile()
            time.sleep(TICK_S)
        gap = min(1.5 * gap, LONGEST_QUERY_GAP_S if run.submission else LONGEST_LOCK_GAP_S)


def _await_lock_release(run: ObservedRun) -> None:
    """A supervisor records the end a moment before it lets go, and a resume in between would be refused."""
    last = run.events[-1] if run.events else None
    deadline = time.monotonic() + LOCK_RELEASE_WAIT_S
    while isinstance(last, Ended) and time.monotonic() < deadline:
        holder = run_holder(run.paths.control)
        if not holder or holder.job != last.job:
            return
        time.sleep(0.02)


def stop_run(paths: RunPaths, now: bool) -> RunState:
    """Has the run save, unless `now`, and waits for its end. Returns the state that it ends in."""
    run = observe_run(paths)
    if run.evidence.waits_in_sweep:
        stop_waiting(paths)
        if paths.hold.exists() and paths.record.exists():
            Ended(outcome=RunState.STOPPED, stop=StopReason.USER).append_to(paths.events)
            return RunState.STOPPED
        run = observe_run(paths)
    if not run.state.is_active:
        logger.info(f"Run {paths.run_id} is not running.")
        return run.state
    reason, job = StopReason.NOW if now else StopReason.USER, run.submission
    request_stop(paths, reason)
    has_supervisor = run.state is RunState.RUNNING and bool(run.events) and isinstance(run.events[-1], Started)
    if has_supervisor or not job:
        logger.info("Ending the run." if now else "Waiting for the run to save. Ctrl-C stops only the waiting.")
        while True:
            run = await_end(paths, timeout=REPEAT_STOP_S)
            can_be_cancelled = job is not None and (now or run.state is RunState.QUEUED)
            if not run.state.is_active or can_be_cancelled:
                break
            request_stop(paths, reason)  # A supervisor that was just starting took the last for an old one.
    if not job:
        return run.state
    scheduler = scheduler_named(job.scheduler)
    if run.state.is_active or scheduler.capabilities.keeps_ended_jobs:
        scheduler.cancel(job.address)
    if not run.state.is_active:
        return run.state
    Ended(outcome=RunState.STOPPED, stop=StopReason.USER).append_to(paths.events)
    return RunState.STOPPED


def stop_and_diagnose(paths: RunPaths, now: bool) -> tuple[RunState, Diagnosis | None]:
    """As `stop_run`, with the diagnosis if the stop has failed. A failure from before is none of the stop's."""
    was_active = observe_run(paths).state.is_active
    state = stop_run(paths, now)
    return state, observe_run(paths).diagnosis if was_active and state is RunState.FAILED else None


def stop_sweep(work_dir: str, sweep: SweepRecord, now: bool) -> dict[str, RunState]:
    """Returns, by ID, the state of each run that had been started or submitted and was still active."""
    runs = [RunPaths(work_dir, run_id) for run_id in sweep.runs]
    # Those that wait go first, or they would start in the place of the others.
    for paths in runs:
        stop_waiting(paths)
    active = [run for run in observe_runs(runs) if run.state.is_active]
    active.sort(key=lambda run: run.state is not RunState.QUEUED)
    return {run.paths.run_id: stop_run(run.paths, now) for run in active}
