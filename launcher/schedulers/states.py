"""The true state of runs, from their events, their locks and their schedulers."""

import contextlib
import glob
import logging
import os
import signal
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from launcher.errors import EXIT_STOPPED, FailureKind, LaunchError
from launcher.launch.command import shell_line
from launcher.runs.chains import Hold
from launcher.runs.checkpoints import UNFINISHED
from launcher.runs.events import (
    Diagnosis,
    Ended,
    RunEvent,
    RunState,
    Started,
    Submitted,
    age_of_last_event,
    events_size,
    read_events,
)
from launcher.runs.goodput import begins_wait_in_queue
from launcher.runs.lease import LeaseHolder, run_holder
from launcher.runs.paths import RunPaths
from launcher.runs.record import Submission
from launcher.runs.stop import StopReason, requested_reason
from launcher.runs.sweeps import is_waiting
from launcher.schedulers.base import JobStatus
from launcher.schedulers.registry import scheduler_named
from launcher.storage import read_range

logger = logging.getLogger(__name__)

# How long after its event a submission may still be waiting for its job's id.
SUBMITTING_S = 150
UNREADABLE = "unreadable"
STOPPED_STATUSES = (EXIT_STOPPED, 128 + signal.SIGUSR1, 128 + signal.SIGTERM)


@dataclass(frozen=True)
class Evidence:
    """All that is known of a run at one moment."""

    events: list[RunEvent]
    submission: Submission | None = None
    """Its job in a queue, while that is the latest launch."""
    scheduler_answered: bool = False
    job: JobStatus | None = None
    """What the scheduler said. None also where it no longer knows the job."""
    holder: LeaseHolder | None = None
    waits_in_sweep: bool = False
    script_status: int | None = None
    """With which the job's script has exited."""
    has_record: bool = True
    idle_s: float = 0
    """The age of the last event, where that is a wait for the queue."""
    has_unfinished_save: bool = False
    events_are_garbled: bool = False
    nodes_are_unseen: bool = False
    """Whether its nodes may be writing to a folder that this machine does not have."""
    never_began: bool = False
    """Whether the job has left the queue with no sign that its script ran. Only where the scheduler cannot say."""
    was_warned: bool = False
    """Whether the job has left the queue after a request to stop. Likewise."""


@dataclass(frozen=True)
class ObservedRun:
    paths: RunPaths
    evidence: Evidence
    state: RunState
    detail: str = ""
    diagnosis: Diagnosis | None = None

    @property
    def events(self) -> list[RunEvent]:
        return self.evidence.events

    @property
    def submission(self) -> Submission | None:
        return self.evidence.submission


def observe_run(paths: RunPaths) -> ObservedRun:
    """Raises LaunchError if its files cannot be read."""
    return _with_reason_for_hold(_observe([paths], lenient=False)[0])


def observe_runs(runs: Sequence[RunPaths]) -> list[ObservedRun]:
    """A run whose files cannot be read is marked, and hides no other."""
    return list(map(_with_reason_for_hold, _observe(runs, lenient=True)))


def unreadable_run(paths: RunPaths, error: LaunchError) -> ObservedRun:
    diagnosis = Diagnosis(error.kind, error.message, error.hint, log=str(paths.logs))
    return ObservedRun(paths, Evidence(events=[], has_record=False), RunState.LOST, UNREADABLE, diagnosis)


def _observe(runs: Sequence[RunPaths], lenient: bool) -> list[ObservedRun]:
    """One query to each scheduler, and only about runs whose own record leaves doubt."""
    observed: dict[RunPaths, ObservedRun] = {}

    @contextlib.contextmanager
    def reading(paths: RunPaths) -> Iterator[None]:
        try:
            yield
        except LaunchError as error:
            if not lenient:
                raise
            observed[paths] = unreadable_run(paths, error)

    records = []
    doubtful = defaultdict(list)
    for paths in runs:
        with reading(paths):
            events = read_events(paths)
            submission = _current_submission(paths, events)
            end = _final_end(events)
            records.append((paths, submission, end))
            # After a TERM, the scheduler may have requeued the job by itself.
            if submission and (end is None or end.stop is StopReason.TERM):
                doubtful[submission.scheduler].append(submission.address)
    answers = {}
    for name, job_ids in doubtful.items():
        try:
            answers[name] = scheduler_named(name).job_statuses(job_ids)
        except LaunchError as error:
            logger.warning(f"{error.message} The state of {name} jobs is as they last recorded it.")
    for paths, submission, end in records:
        jobs = answers.get(submission.scheduler) if submission else None
        with reading(paths):
            observed[paths] = judge(paths, _gather_evidence(paths, submission, jobs, watch=jobs is None and not end))
    return [observed[paths] for paths in runs]


def _with_reason_for_hold(run: ObservedRun) -> ObservedRun:
    job = run.evidence.job
    is_held = run.state is RunState.QUEUED and (job.is_held if job else run.evidence.waits_in_sweep)
    hold = Hold.peek(run.paths.hold) if is_held else None
    if not hold:
        return run
    predecessor = _observe([RunPaths(run.paths.work_dir, hold.after)], lenient=True)[0]
    if predecessor.state is not RunState.FINISHED:
        return replace(run, detail=describe_wait(predecessor))
    if not run.submission:
        return run
    release = shell_line(scheduler_named(run.submission.scheduler).release_command(run.submission.address))
    return replace(run, detail=f"{hold.after} has finished; if this job stays held: {release}")


def describe_wait(predecessor: ObservedRun) -> str:
    name, state = predecessor.paths.run_id, predecessor.state
    if state.is_active:
        return f"waits for {name}, which is {state}"
    cause = f": {predecessor.diagnosis.cause.rstrip('.')}" if predecessor.diagnosis else ""
    ending = "was lost" if state is RunState.LOST else f"has {state}"
    return f"held until {name} is resumed and finishes; it {ending}{cause}"


def _gather_evidence(
    paths: RunPaths, submission: Submission | None, jobs: dict[str, JobStatus] | None, watch: bool
) -> Evidence:
    """`watch` is for a run of which only its lock can tell whether it is alive."""
    # A run leaves these in this order, having taken the next. Read in the same order, it cannot slip through.
    waits_in_sweep = is_waiting(paths)
    holder = run_holder(paths.control, watch)
    events = read_events(paths)
    last = events[-1] if events else None
    job = jobs.get(submission.address) if jobs and submission else None
    never_began = was_warned = False
    is_gone = jobs is not None and job is None
    if submission and is_gone and scheduler_named(submission.scheduler).capabilities.forgets_ended_jobs:
        never_began = isinstance(last, Submitted) and read_range(paths.begun, 0, 100).strip() != submission.job.encode()
        was_warned = requested_reason(paths) is not None
    return Evidence(
        events=events,
        submission=submission,
        scheduler_answered=jobs is not None,
        job=job,
        never_began=never_began,
        was_warned=was_warned,
        holder=holder,
        waits_in_sweep=waits_in_sweep,
        script_status=_script_status(paths) if submission else None,
        has_record=bool(events) or paths.record.exists(),
        idle_s=age_of_last_event(paths) if last and begins_wait_in_queue(last) and not submission else 0,
        has_unfinished_save=isinstance(last, Started) and bool(glob.glob(f"{UNFINISHED}*", root_dir=paths.checkpoints)),
        nodes_are_unseen=submission is not None and not scheduler_named(submission.scheduler).capabilities.shares_files,
        events_are_garbled=not events and (events_size(paths) > 0 or os.path.exists(paths.metrics)),
    )


def judge(paths: RunPaths, evidence: Evidence) -> ObservedRun:
    """The state that the evidence adds up to. `paths` only names the logs in a diagnosis."""
    job, holder, end = evidence.job, evidence.holder, _final_end(evidence.events)
    last = evidence.events[-1] if evidence.events else None

    def result(state: RunState, detail: str = "", diagnosis: Diagnosis | None = None) -> ObservedRun:
        return ObservedRun(paths, evidence, state, detail, diagnosis)

    if job and job.state is RunState.QUEUED:
        return result(RunState.QUEUED, job.detail)
    if job and job.state is RunState.RUNNING and (not end or job.is_rerun):
        return result(RunState.RUNNING)
    # A lock outlives its holder by up to a minute, so the scheduler's word comes first.
    if holder and not evidence.scheduler_answered and not (end and end.job == holder.job):
        return result(RunState.RUNNING)
    if evidence.waits_in_sweep:
        return result(RunState.QUEUED)
    # A pod that fails makes Kubernetes end the others, which take that for a request to stop.
    if job and job.failure and (isinstance(last, Submitted) or (end and end.stop is StopReason.TERM)):
        return result(RunState.FAILED, diagnosis=job.failure)
    if job and job.state is RunState.FINISHED and isinstance(last, Submitted) and evidence.nodes_are_unseen:
        return result(RunState.FINISHED)
    if end:
        return result(end.outcome, diagnosis=end.diagnosis)
    if not evidence.has_record:
        return result(RunState.STOPPED, "never started")

    is_due = last is not None and begins_wait_in_queue(last)
    if last and is_due and not evidence.scheduler_answered:
        is_being_submitted = evidence.idle_s < SUBMITTING_S
        if evidence.submission or is_being_submitted:
            return result(RunState.QUEUED)
    log = str(paths.job_log if evidence.submission else paths.logs)
    hint = "`fmlaunch resume` goes on from its last checkpoint."
    if evidence.events_are_garbled:
        cause = f"{paths.events} is empty or garbled, so how the run ended is not known."
        return result(RunState.LOST, UNREADABLE, Diagnosis(FailureKind.DAMAGE, cause, hint, log=log))
    if is_due and isinstance(last, Ended) and last.outcome is RunState.FAILED:  # Its requeue has not happened.
        return result(RunState.FAILED, diagnosis=last.diagnosis)
    was_not_requeued = is_due and isinstance(last, Ended)
    if evidence.never_began and evidence.script_status is None:
        return result(RunState.STOPPED, "left the queue before it began")
    was_ended = job.state is RunState.STOPPED if job else evidence.was_warned and evidence.script_status is None
    if was_not_requeued or evidence.script_status in STOPPED_STATUSES or was_ended:
        if evidence.has_unfinished_save:
            cause = "it was ended in the middle of a save."
            hint += " To give a save more time before a time limit, raise --stop_grace."
            return result(RunState.FAILED, job.detail if job else "", Diagnosis(FailureKind.SAVE, cause, hint, log=log))
        return result(RunState.STOPPED, job.detail if job else "")

    how_script_ended = job.detail if job and evidence.script_status is None else evidence.script_status
    if isinstance(last, Submitted) and how_script_ended is not None:
        cause = f"its script ended ({how_script_ended}) before fmlaunch started."
        hint = "Read the end of that log, and check the setup lines."
        return result(RunState.FAILED, diagnosis=Diagnosis(FailureKind.SCRIPT, cause, hint, log=log))
    cause = f"it vanished without a word ({job.detail})." if job else "it vanished without a word."
    return result(RunState.LOST, diagnosis=Diagnosis(FailureKind.LOST, cause, hint, log=log))


def _final_end(events: list[RunEvent]) -> Ended | None:
    """The last event, if it says that nothing follows."""
    last = events[-1] if events else None
    return last if isinstance(last, Ended) and last.next is None else None


def _current_submission(paths: RunPaths, events: list[RunEvent]) -> Submission | None:
    if not any(isinstance(event, Submitted) for event in events):
        return None
    submission, last = Submission.read(paths.submission), events[-1]
    if not submission or isinstance(last, Submitted):
        return submission
    # An id may begin with a namespace, which the nodes do not know.
    return submission if last.job in (None, submission.job.rpartition("/")[2]) else None


def _script_status(paths: RunPaths) -> int | None:
    try:
        return int(read_range(paths.script_exit, 0, 100))
    except ValueError:
        return None
