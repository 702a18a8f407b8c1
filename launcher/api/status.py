"""What `fmlaunch status` knows: of every run in brief, of one in full, and of a sweep's in the order of merit."""

import math

from launcher import progress
from launcher.config.settings import SPECS, ReportedValue
from launcher.runs.checkpoints import list_checkpoints
from launcher.runs.events import Diagnosis, Ended, NextAction, RunEvent, RunState, Started
from launcher.runs.goodput import TimeAccount, account_for_time
from launcher.runs.heartbeat import Heartbeat
from launcher.runs.ids import list_runs
from launcher.runs.metrics import (
    SlowRank,
    TrainingStarted,
    latest_evaluation,
    latest_step,
    read_metrics,
    read_trainer_events,
)
from launcher.runs.paths import RunPaths
from launcher.runs.record import SubmittedJob, read_record
from launcher.runs.sweeps import SweepRecord, VariedSettings
from launcher.schedulers.states import ObservedRun, observe_runs
from launcher.storage import Record

SLOW_RANKS_SHOWN = 5


class RunSummary(Record):
    """The fields of each run in `fmlaunch status --json`."""

    run_id: str
    state: RunState
    detail: str
    """The phase of a run that is running, or the scheduler's reason for a wait."""
    step: int
    total: int | float | None
    loss: float | None
    tokens_per_s: float | None
    seconds_left: float | None
    restarts: int
    """Automatic ones and requeues, over the run's whole life."""
    job: SubmittedJob | None
    time: float | None
    """Of its latest event."""


class Attempt(Record):
    """One start of the workers. The fields from `outcome` on are None until it has ended."""

    started: float
    host: str
    nnodes: int
    outcome: RunState | None = None
    next: NextAction | None = None
    step: int | None = None
    diagnosis: Diagnosis | None = None
    ended: float | None = None


class SavedStep(Record):
    step: int
    path: str
    damage: str | None


class RunStatus(RunSummary):
    """The fields of `fmlaunch status ID --json`."""

    goodput: float | None
    seconds: TimeAccount
    diagnosis: Diagnosis | None
    eval_loss: float | None
    lr: float | None
    """The peak rate, also where the setting is `auto`."""
    settings: dict[str, ReportedValue]
    """Those that were asked for, and differ from their defaults."""
    checkpoints: list[SavedStep]
    """The latest first."""
    attempts: list[Attempt]
    slow_ranks: list[SlowRank]


class SweepEntry(RunSummary):
    """The fields of each run in `fmlaunch status SWEEP --json`."""

    settings: VariedSettings
    eval_loss: float | None


def summarise_runs(work_dir: str) -> list[RunSummary]:
    """The one with the latest event comes last."""
    observed = observe_runs([RunPaths(work_dir, name) for name in list_runs(work_dir)])
    return sorted(map(run_summary, observed), key=lambda summary: summary.time or 0)


def run_summary(run: ObservedRun) -> RunSummary:
    # Only the bundled entry point writes metrics. Any script may report.
    beat, metrics = Heartbeat.read(run.paths.progress), latest_step(run.paths)
    latest = metrics or beat
    step = latest.step if latest else 0
    loss = latest.loss if latest else None
    total = beat.total if beat else None
    detail, seconds_left = run.detail, None
    if run.state is RunState.RUNNING:
        if not detail and beat and beat.phase not in (progress.DONE, progress.FAILED):
            detail = beat.phase
        if total and metrics:
            seconds_left = max(0, total - step) * metrics.seconds
    return RunSummary(
        run_id=run.paths.run_id,
        state=run.state,
        detail=detail,
        step=step,
        total=total,
        loss=loss if loss is not None and math.isfinite(loss) else None,
        tokens_per_s=metrics.tokens_per_s if metrics else None,
        seconds_left=seconds_left,
        restarts=sum(1 for event in run.events if isinstance(event, Ended) and event.next),
        job=SubmittedJob(scheduler=run.submission.scheduler, job=run.submission.job) if run.submission else None,
        time=run.events[-1].time if run.events else None,
    )


def run_status(run: ObservedRun) -> RunStatus:
    paths = run.paths
    trainer_events = read_trainer_events(paths)
    account = account_for_time(run.events, read_metrics(paths), trainer_events, run.state)
    starts = [event for event in trainer_events if isinstance(event, TrainingStarted)]
    given = read_record(paths).given.given if run.evidence.has_record else {}
    return RunStatus(
        **dict(run_summary(run)),
        goodput=account.goodput,
        seconds=account,
        diagnosis=run.diagnosis,
        eval_loss=_eval_loss(paths),
        lr=starts[-1].lr if starts else None,
        settings={
            key: ReportedValue(value=one.value, source=one.source)
            for key, one in given.items()
            if key != "model_unique" and (key not in SPECS or one.value != SPECS[key].default)
        },
        checkpoints=[
            SavedStep(step=one.step, path=str(one.path), damage=one.damage())
            for one in list_checkpoints(paths.checkpoints)
        ],
        attempts=_attempts(run.events),
        slow_ranks=[event for event in trainer_events if isinstance(event, SlowRank)][-SLOW_RANKS_SHOWN:],
    )


def rank_sweep(work_dir: str, sweep: SweepRecord) -> list[SweepEntry]:
    """The best first: by the evaluation's loss if every run that has trained has one, else by the last step's."""
    entries = [
        SweepEntry(**dict(run_summary(run)), settings=sweep.runs[run.paths.run_id], eval_loss=_eval_loss(run.paths))
        for run in observe_runs([RunPaths(work_dir, run_id) for run_id in sweep.runs])
    ]
    by_evaluation = all(entry.eval_loss for entry in entries if entry.loss is not None)

    def merit(entry: SweepEntry) -> float:
        loss = entry.eval_loss if by_evaluation else entry.loss
        return math.inf if loss is None else loss

    return sorted(entries, key=merit)


def _eval_loss(paths: RunPaths) -> float | None:
    evaluation = latest_evaluation(paths)
    return evaluation.eval_loss if evaluation else None


def _attempts(events: list[RunEvent]) -> list[Attempt]:
    attempts: list[Attempt] = []
    for event in events:
        if isinstance(event, Started):
            attempts.append(Attempt(started=event.time, host=event.host, nnodes=event.nnodes))
        elif isinstance(event, Ended) and attempts and attempts[-1].outcome is None:
            begun = attempts.pop()
            attempts.append(
                Attempt(
                    started=begun.started,
                    host=begun.host,
                    nnodes=begun.nnodes,
                    outcome=event.outcome,
                    next=event.next,
                    step=event.step,
                    diagnosis=event.diagnosis,
                    ended=event.time,
                )
            )
    return attempts
