"""A sweep's runs, in the order of merit."""

import math

from launcher.api.status import RunSummary, latest_eval_loss, summary_or_mark
from launcher.errors import InputError, LaunchError
from launcher.runs.events import RunState, Started
from launcher.runs.paths import RunPaths
from launcher.runs.reported import latest_numbers, read_reported
from launcher.runs.sweeps import SweepRecord, VariedSettings
from launcher.schedulers.states import ObservedRun, observe_runs


class SweepEntry(RunSummary):
    """The fields of each run in `fmlaunch status SWEEP --json`."""

    settings: VariedSettings
    eval_loss: float | None
    metrics: dict[str, float | None]


def rank_sweep(work_dir: str, sweep: SweepRecord, name: str | None = None, highest: bool = False) -> list[SweepEntry]:
    """The best first, by the lowest or the `highest` of the number `name`.

    Runs that failed or were lost come after all others, however good their last number was.
    """
    entries = []
    for run in observe_runs([RunPaths(work_dir, run_id) for run_id in sweep.runs]):
        metrics, varied = _reported(run, name or "eval_loss"), sweep.runs[run.paths.run_id]
        summary, eval_loss = summary_or_mark(run), latest_eval_loss(run.paths, metrics)
        entries.append(SweepEntry(**dict(summary), settings=varied, eval_loss=eval_loss, metrics=metrics))
    known = sorted({key for entry in entries for key, value in _numbers_of(entry).items() if value is not None})
    if name and known and name not in known:
        raise InputError(f"No run of {sweep.name} has reported {name}.", f"They have: {', '.join(known)}.")
    if highest and not name:
        raise InputError("highest needs the name of a number.", "Give it with --rank_by.")
    broken = [entry for entry in entries if entry.state in (RunState.FAILED, RunState.LOST)]
    sound = [entry for entry in entries if entry.state not in (RunState.FAILED, RunState.LOST)]
    return [*_by_merit(sound, name, highest), *_by_merit(broken, name, highest)]


def _by_merit(entries: list[SweepEntry], name: str | None, highest: bool) -> list[SweepEntry]:
    """With no name: by the evaluation's loss if every run that has trained has one, else by the last step's."""
    by_evaluation = all(entry.eval_loss is not None for entry in entries if entry.loss is not None)

    def merit(entry: SweepEntry) -> float:
        value = _numbers_of(entry).get(name or ("eval_loss" if by_evaluation else "loss"))
        if value is None or math.isnan(value):
            return math.inf
        return -value if highest else value

    return sorted(entries, key=merit)


def _numbers_of(entry: SweepEntry) -> dict[str, float | None]:
    return {**entry.metrics, "loss": entry.loss, "eval_loss": entry.eval_loss, "tokens_per_s": entry.tokens_per_s}


def _reported(run: ObservedRun, wanted: str) -> dict[str, float | None]:
    try:
        latest = latest_numbers(run.paths)
        has_restarted = sum(isinstance(event, Started) for event in run.events) > 1
        if latest and wanted not in latest and has_restarted:  # The heartbeat has only this attempt's.
            return latest_numbers(run.paths, read_reported(run.paths))
        return latest
    except LaunchError:
        return {}
