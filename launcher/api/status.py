"""What `fmlaunch status` knows: of every run in brief, and of one in full."""

import itertools
import math
from collections.abc import Iterator

from pydantic import Field

from launcher.config.settings import SPECS, ReportedValue
from launcher.errors import LaunchError
from launcher.runs.checkpoints import list_checkpoints, read_checkpoint
from launcher.runs.events import Diagnosis, Ended, NextAction, RunEvent, RunState, Software, Started, age_of_last_event
from launcher.runs.goodput import TimeAccount, account_for_time, in_order, seconds_between
from launcher.runs.heartbeat import Heartbeat, Phase, last_sign_of_life
from launcher.runs.history import StepHistory, read_history
from launcher.runs.ids import list_runs
from launcher.runs.manifest import RowRange
from launcher.runs.metrics import (
    Committed,
    Diverged,
    Recovered,
    RolledBack,
    SlowRank,
    TrainerEvent,
    TrainingStarted,
    latest_evaluation,
    latest_step,
    read_trainer_events,
)
from launcher.runs.paths import RunPaths
from launcher.runs.record import SubmittedJob, read_record
from launcher.runs.reported import latest_numbers
from launcher.runs.retention import rankings, scores_of
from launcher.runs.sources import SourcesReport, SourceUse
from launcher.schedulers.states import UNREADABLE, ObservedRun, observe_run, observe_runs
from launcher.shared_fs import changed_at
from launcher.snapshots.changes import describe_changes
from launcher.storage import Record
from launcher.tracking.state import TrackerStatus, tracker_statuses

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

    @property
    def is_unreadable(self) -> bool:
        return self.detail == UNREADABLE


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
    seconds: float | None = None
    software: Software | None = None
    changes: list[str] = Field(default_factory=list)
    """How its code and packages differ from those of the attempt before."""


class SavedStep(Record):
    step: int
    path: str
    damage: str | None
    sound: bool = True
    """False for one from the midst of a spike, or whose weights were not looked at."""
    eval_loss: float | None = None
    is_best: bool = False
    """Whether `--step best` means it."""


class BadHost(Record):
    host: str
    cause: str
    taken_out: bool
    """Whether the launch went on without it."""


class Divergence(Record):
    step: int
    cause: str
    checkpoint: int | None
    """The step of the last from before it, which is kept."""
    recovered: int | None = None
    """The step by which the run had, by itself."""
    skipped_rows: RowRange | None = None
    """If it was rolled back: the first, and the one after the last."""

    def describe(self) -> str:
        if self.skipped_rows:
            first, end = self.skipped_rows
            return (
                f"Spike: {self.cause}. Rolled back to step {self.checkpoint}, skipping rows {first:,} to {end - 1:,}."
            )
        sequel = f"It had recovered by step {self.recovered}." if self.recovered else "It has not recovered."
        kept = (
            "There is no checkpoint from before."
            if self.checkpoint is None
            else f"Checkpoint {self.checkpoint} is from before."
        )
        return f"Spike: {self.cause}. {sequel} {kept}"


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
    bad_hosts: list[BadHost]
    divergences: list[Divergence]
    metrics: dict[str, float | None]
    """The last of each number that a script of the user's own has reported."""
    sources: list[SourceUse]
    """With those that were dropped."""
    trackers: list[TrackerStatus]


def summarise_runs(work_dir: str) -> list[RunSummary]:
    """The one with the latest event comes last."""
    observed = observe_runs([RunPaths(work_dir, name) for name in list_runs(work_dir)])
    return [summary_or_mark(run) for run in sorted(observed, key=_time_of_last_event)]


def _time_of_last_event(run: ObservedRun) -> float:
    """By the file system's clock, since each run may have had another host."""
    return (run.events[-1].fs_time or changed_at(run.paths.events)) if run.events else 0


def summary_or_mark(run: ObservedRun) -> RunSummary:
    try:
        return run_summary(run)
    except LaunchError:
        unknown = dict.fromkeys(("total", "loss", "tokens_per_s", "seconds_left", "job", "time"))
        return RunSummary(run_id=run.paths.run_id, state=run.state, detail=UNREADABLE, step=0, restarts=0, **unknown)


def run_summary(run: ObservedRun) -> RunSummary:
    # Only the bundled entry point has such lines. Any script may report.
    beat, metrics = Heartbeat.read(run.paths.progress), latest_step(run.paths.metrics)
    latest = metrics or beat
    if run.state is RunState.FINISHED and beat and metrics and beat.step > metrics.step:
        latest = beat  # The last lines could not be written.
    step = latest.step if latest else 0
    loss = latest.loss if latest else None
    total = beat.total if beat else None
    detail, seconds_left = run.detail, None
    if run.state is RunState.RUNNING:
        if not detail and beat and beat.phase not in (Phase.DONE, Phase.FAILED):
            detail = str(beat.phase)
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
    return _status_and_history(run)[0]


def status_and_history(paths: RunPaths) -> tuple[RunStatus, StepHistory]:
    return _status_and_history(observe_run(paths))


def _status_and_history(run: ObservedRun) -> tuple[RunStatus, StepHistory]:
    paths = run.paths
    trainer_events = read_trainer_events(paths)
    history = read_history(paths, trainer_events)
    idle_s = age_of_last_event(paths) if run.state.is_active else 0
    account = account_for_time(run.events, history, trainer_events, run.state, idle_s, last_sign_of_life(paths))
    starts = [event for event in trainer_events if isinstance(event, TrainingStarted)]
    given = read_record(paths).given.given if run.evidence.has_record else {}
    metrics = latest_numbers(paths, history.reported)
    sources = SourcesReport.read(paths.sources)
    status = RunStatus(
        **dict(run_summary(run)),
        goodput=account.goodput,
        seconds=account,
        diagnosis=run.diagnosis,
        eval_loss=latest_eval_loss(paths, metrics),
        metrics=metrics,
        lr=starts[-1].lr if starts else None,
        settings={
            key: ReportedValue(value=one.value, source=one.source)
            for key, one in given.items()
            if key != "model_unique" and (key not in SPECS or one.value != SPECS[key].default)
        },
        checkpoints=list(_saved_steps(paths)),
        attempts=_attempts(paths, run.events),
        slow_ranks=[event for event in trainer_events if isinstance(event, SlowRank)][-SLOW_RANKS_SHOWN:],
        bad_hosts=_bad_hosts(run.events),
        divergences=_divergences(trainer_events),
        sources=sources.sources if sources else [],
        trackers=tracker_statuses(paths),
    )
    return status, history


def _saved_steps(paths: RunPaths) -> Iterator[SavedStep]:
    found = [(one, one.damage() or one.noted_damage()) for one in list_checkpoints(paths.checkpoints)]
    whole = [checkpoint for checkpoint, damage in found if not damage]
    scores = scores_of(whole)
    best = [ranking[0].step for ranking in rankings(whole, scores)[:1]]
    for checkpoint, damage in found:
        score = scores.get(checkpoint.step)
        if not damage or read_checkpoint(checkpoint.path):  # Otherwise it has just been pruned.
            yield SavedStep(
                step=checkpoint.step,
                path=str(checkpoint.path),
                damage=damage,
                sound=checkpoint.manifest.sound,
                eval_loss=score.eval_loss if score and math.isfinite(score.eval_loss) else None,
                is_best=checkpoint.step in best,
            )


def _bad_hosts(events: list[RunEvent]) -> list[BadHost]:
    hosts = {}
    for event in events:
        if isinstance(event, Ended) and event.is_bad_host and event.suspect and event.diagnosis:
            hosts[event.suspect] = BadHost(
                host=event.suspect, cause=event.diagnosis.cause, taken_out=event.is_taken_out
            )
    return list(hosts.values())


def _divergences(events: list[TrainerEvent]) -> list[Divergence]:
    """Those that the present weights have been through. A restart that goes through a spike again adds none."""
    found: list[Divergence] = []
    saved: list[Divergence] = []
    for event in events:
        if isinstance(event, Committed):
            saved = list(found)
        elif isinstance(event, TrainingStarted):
            found = [one for one in found if (one in saved if one.skipped_rows else one.step <= event.step + 1)]
        if not isinstance(event, Diverged | Recovered | RolledBack):
            continue
        spike = event.spike
        found = [one for one in found if one.step != spike.step or one.skipped_rows]
        found.append(
            Divergence(
                step=spike.step,
                cause=spike.describe(),
                checkpoint=spike.kept,
                recovered=spike.ended if isinstance(event, Recovered) else None,
                skipped_rows=event.rows if isinstance(event, RolledBack) else None,
            )
        )
    return found


def latest_eval_loss(paths: RunPaths, reported: dict[str, float | None]) -> float | None:
    try:
        evaluation = latest_evaluation(paths.metrics)
    except LaunchError:
        return None
    return evaluation.eval_loss if evaluation else reported.get("eval_loss")


def _attempts(paths: RunPaths, events: list[RunEvent]) -> list[Attempt]:
    attempts: list[Attempt] = []
    for before, event in itertools.pairwise([*events[:1], *in_order(events)]):
        if isinstance(event, Started):
            changes = describe_changes(paths, attempts[-1].software if attempts else None, event.software)
            attempts.append(
                Attempt(
                    started=event.time, host=event.host, nnodes=event.nnodes, software=event.software, changes=changes
                )
            )
        elif isinstance(event, Ended) and attempts and attempts[-1].outcome is None:
            end = {"outcome": event.outcome, "next": event.next, "step": event.step, "diagnosis": event.diagnosis}
            times = {"ended": event.time, "seconds": seconds_between(before, event)}
            attempts[-1] = attempts[-1].model_copy(update={**end, **times})
    return attempts
