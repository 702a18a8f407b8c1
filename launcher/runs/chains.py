"""Runs that wait for another to finish: the setting `after`."""

import contextlib

from launcher import formats
from launcher.errors import FailureKind, InputError, LaunchError
from launcher.runs.events import Ended, RunState, Started, read_events
from launcher.runs.ids import find_run
from launcher.runs.paths import RunPaths
from launcher.runs.record import Submission
from launcher.runs.sweeps import is_waiting
from launcher.storage import RecordFile


class Hold(RecordFile):
    """hold.json: the run's latest launch was to wait for another run."""

    FORMAT = formats.HOLD

    after: str


def find_predecessor(paths: RunPaths, name: str) -> RunPaths:
    """Raises InputError if there is no such run, or if the run at `paths` would end up waiting for itself."""
    try:
        first = find_whole_name(paths.work_dir, name)
    except InputError as error:
        raise InputError(f"after: {error.message}", f"{error.hint} With --after '' it waits for none.") from None
    chain, link = [paths.run_id], first
    while link.run_id not in chain:
        chain.append(link.run_id)
        hold = None if has_finished(link) or has_trained(link) else Hold.read(link.hold)
        if not hold:
            return first
        link = RunPaths(paths.work_dir, hold.after)
    circle = " after ".join([*chain, link.run_id])
    raise InputError(f"A run cannot wait for itself: {circle}.", "Name another run with --after.")


def find_whole_name(work_dir: str, name: str) -> RunPaths:
    """A prefix will not do: `stage1`, not launched yet, would be taken for `stage10`."""
    run = find_run(work_dir, name)
    if name not in (run.run_id, "last"):
        raise InputError(f"No run {name!r} in {work_dir}.", f"Did you mean {run.run_id}?")
    return run


def has_finished(paths: RunPaths) -> bool:
    """And has not been launched again since. An attempt that is restarted or requeued has finished nothing."""
    if is_waiting(paths):
        return False
    events = read_events(paths)
    return bool(events) and isinstance(events[-1], Ended) and events[-1].outcome is RunState.FINISHED


def has_trained(paths: RunPaths) -> bool:
    return any(isinstance(event, Ended) and event.step for event in read_events(paths))


def note_hold(paths: RunPaths, predecessor: RunPaths | None) -> None:
    if predecessor:
        paths.logs.mkdir(parents=True, exist_ok=True)
        Hold(after=predecessor.run_id).write(paths.hold)
    else:
        paths.hold.unlink(missing_ok=True)


def add_successor(predecessor: RunPaths, job: Submission) -> None:
    """For the predecessor's job script, which can release a job of its own queue."""
    if not job.cluster and "/" not in job.job:
        with contextlib.suppress(OSError):  # The folder may be another user's. The watcher releases the job anyway.
            predecessor.successors.mkdir(parents=True, exist_ok=True)
            (predecessor.successors / f"{job.scheduler}-{job.job}").touch()


def check_turn(paths: RunPaths, after: str, job: str) -> None:
    """On node 0. Raises LaunchError if the job has been started too early, as by a release by hand."""
    if not after or any(isinstance(event, Started) and event.job == job for event in read_events(paths)):
        return
    if not has_finished(RunPaths(paths.work_dir, after)):
        message = f"it was started before run {after} had finished."
        raise LaunchError(
            message, "`fmlaunch resume` makes it wait again; with --after '' it does not.", FailureKind.CHECK
        )
