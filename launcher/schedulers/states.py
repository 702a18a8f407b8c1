"""The true state of runs, from their events, their locks and their schedulers."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.console import warn
from launcher.errors import EXIT_STOPPED, LaunchError
from launcher.runs.events import Diagnosis
from launcher.runs.lease import run_holder
from launcher.runs.paths import RunPaths
from launcher.runs.record import read_events
from launcher.schedulers.base import JobState, Queue
from launcher.schedulers.kubernetes import Kubernetes
from launcher.schedulers.lsf import Lsf
from launcher.schedulers.pbs import Pbs
from launcher.schedulers.sge import GridEngine
from launcher.schedulers.slurm import Slurm
from launcher.storage import Json, read_json

QUEUES: dict[str, Queue] = {
    "slurm": Slurm(),
    "pbs": Pbs(),
    "lsf": Lsf(),
    "sge": GridEngine(),
    "kubernetes": Kubernetes(),
}
ACTIVE = ("queued", "running")
# How long after its event a submission may still be waiting for its job's id.
SUBMITTING_S = 150
SIGNALLED = (EXIT_STOPPED, 138, 143)


@dataclass(frozen=True)
class RunState:
    paths: RunPaths
    state: str
    events: list[Json]
    submission: Json | None = None
    """The scheduler and the job's id, while the latest launch is that job."""
    detail: str = ""
    diagnosis: Diagnosis | None = None

    @property
    def restarts(self) -> int:
        return sum(bool(event.get("next")) for event in self.events)


def run_states(runs: Sequence[RunPaths]) -> list[RunState]:
    """One query to each scheduler, and only about runs whose own record leaves doubt."""
    records = [(paths, events := read_events(paths), _current_submission(paths, events)) for paths in runs]
    doubtful = defaultdict(list)
    for _, events, submission in records:
        # After a TERM, the scheduler may have requeued the job by itself.
        if submission and (not _has_ended(events) or events[-1].get("stop") == "TERM"):
            doubtful[submission["scheduler"]].append(submission["job"])
    answers: dict[str, dict[str, JobState]] = {}
    for scheduler, jobs in doubtful.items():
        try:
            answers[scheduler] = QUEUES[scheduler].states(jobs)
        except LaunchError as error:
            warn(f"{error.message} The state of {scheduler} jobs is as they last recorded it.")
    return [
        _state(paths, events, one, answers.get(one["scheduler"]) if one else None) for paths, events, one in records
    ]


def run_state(paths: RunPaths) -> RunState:
    return run_states([paths])[0]


def _has_ended(events: list[Json]) -> bool:
    return bool(events) and events[-1]["event"] == "ended" and not events[-1].get("next")


def _current_submission(paths: RunPaths, events: list[Json]) -> Json | None:
    if not any(event["event"] == "submitted" for event in events):
        return None
    submission, last = read_json(paths.submission), events[-1]
    is_current = submission and (
        last["event"] == "submitted" or last.get("job") in (None, submission["job"].split("/")[-1])
    )
    return submission if is_current else None


def _state(paths: RunPaths, events: list[Json], submission: Json | None, known: dict[str, JobState] | None) -> RunState:
    def result(state: str, detail: str = "", diagnosis: Diagnosis | None = None) -> RunState:
        return RunState(paths, state, events, submission, detail, diagnosis)

    last: Json = events[-1] if events else {"event": "", "time": 0}
    job = known.get(submission["job"]) if known and submission else None
    if job and job.state in ACTIVE and not (_has_ended(events) and job.state == "running"):
        return result(job.state, job.detail if job.state == "queued" else "")
    # A lock outlives its holder by up to a minute, so the scheduler's word comes first.
    holder = run_holder(paths.control) if known is None else None
    if holder and not (_has_ended(events) and holder.get("job") == last.get("job")):
        return result("running")
    if _has_ended(events):
        return result(last["outcome"], diagnosis=Diagnosis(**last["diagnosis"]) if last.get("diagnosis") else None)
    if (latest := read_events(paths)) != events:  # It ended while we asked.
        return _state(paths, latest, submission, known)
    waiting = last["event"] == "submitted" or last.get("next") == "requeue"
    if waiting and known is None and (submission or time.time() - last["time"] < SUBMITTING_S):
        return result("queued")
    status = None
    with contextlib.suppress(OSError, ValueError):
        status = int(paths.script_exit.read_text()) if submission else None
    if last.get("next") == "requeue" or status in SIGNALLED or (job and job.state == "stopped"):
        return result("stopped", job.detail if job else "")
    log = str(paths.job_log) if submission else str(paths.logs)
    if last["event"] == "submitted" and (status is not None or job):
        cause = f"its script ended ({status if status is not None else job and job.detail}) before fmlaunch started."
        return result("failed", diagnosis=Diagnosis("script", cause, "Check the setup lines.", log=log))
    cause = f"it vanished without a word{f' ({job.detail})' if job else ''}."
    return result(
        "lost",
        diagnosis=Diagnosis("lost", cause, "`fmlaunch resume` goes on from its last checkpoint.", log=log),
    )
