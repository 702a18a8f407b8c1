"""Waiting for the run that `after` names: in this process, or on behalf of jobs that are on hold in a queue."""

import contextlib
import logging
import time
from collections.abc import Sequence

from launcher.errors import LaunchError
from launcher.launch.plan import LaunchPlan
from launcher.runs import sweeps
from launcher.runs.chains import Hold, has_finished, note_hold
from launcher.runs.events import Ended, RunState, Submitted, events_size, read_events
from launcher.runs.paths import RunPaths
from launcher.runs.record import Submission
from launcher.runs.stop import StopMonitor
from launcher.schedulers.background import spawn
from launcher.schedulers.commands import call
from launcher.schedulers.registry import scheduler_named
from launcher.schedulers.states import describe_wait, observe_run

logger = logging.getLogger(__name__)

TICK_S = 0.5
# The pause between two looks grows with the wait: a hundredth of it, within these bounds.
SHORTEST_GAP_S, LONGEST_GAP_S = 1, 30
QUERY_GAP_S = 600


def await_predecessor(plan: LaunchPlan) -> bool:
    """Shows the run as queued meanwhile. Returns False if it is stopped first. It needs the main thread."""
    paths, predecessor = plan.paths, plan.predecessor
    assert predecessor
    note_hold(paths, predecessor)
    stop, size, said = StopMonitor(None), -1, ""
    with stop.catching_signals(), sweeps.waiting([paths]):
        while sweeps.is_waiting(paths):
            if stop.poll():
                Ended(outcome=RunState.STOPPED, stop=stop.reason).append_to(paths.events)
                return False
            if size != (size := events_size(predecessor)):
                if has_finished(predecessor):
                    paths.submission.unlink(missing_ok=True)
                    Submitted(scheduler=plan.scheduler.name).append_to(paths.events)  # Queued, until it has its lock.
                    return True
                if said != (said := describe_wait(observe_run(predecessor))):
                    logger.info(f"Run {plan.run_id}: {said}.")
            time.sleep(TICK_S)
    return False  # `fmlaunch stop` has recorded that.


def start_watcher(plans: Sequence[LaunchPlan]) -> None:
    """Has another process do `release_in_time` for those that have just been submitted on hold."""
    held = [plan.paths.absolute() for plan in plans if plan.predecessor]
    if held:
        spawn(["release", "--", held[0].work_dir, *(paths.run_id for paths in held)], held[0].job_log)


def release_in_time(runs: Sequence[RunPaths]) -> None:
    """Until each job has been released, or has left its queue. The predecessor's own script may get there first."""
    jobs = {paths: Submission.read(paths.submission) for paths in runs}
    began = asked_at = time.monotonic()
    while jobs:
        asks = time.monotonic() - asked_at > QUERY_GAP_S
        asked_at = time.monotonic() if asks else asked_at
        for paths, job in list(jobs.items()):
            with contextlib.suppress(LaunchError):  # The next look tries again.
                if not job or _is_settled(paths, job) or (asks and observe_run(paths).state is not RunState.QUEUED):
                    del jobs[paths]
        time.sleep(min(LONGEST_GAP_S, max(SHORTEST_GAP_S, (time.monotonic() - began) / 100)) if jobs else 0)


def _is_settled(paths: RunPaths, job: Submission) -> bool:
    """Releases the job if its time has come."""
    hold, events = Hold.read(paths.hold), read_events(paths)
    if not (hold and events and isinstance(events[-1], Submitted) and Submission.read(paths.submission) == job):
        return True
    if not has_finished(RunPaths(paths.work_dir, hold.after)):
        return False
    scheduler = scheduler_named(job.scheduler)
    status = scheduler.job_statuses([job.address]).get(job.address)
    if status and status.is_held:
        call(scheduler.release_command(job.address))
    return True
