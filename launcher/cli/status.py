"""`fmlaunch status`."""

import logging
import time

import click

from launcher.api.records import find_named_run, work_folder
from launcher.api.status import (
    Attempt,
    Divergence,
    RunStatus,
    RunSummary,
    SweepEntry,
    rank_sweep,
    status_and_history,
    summarise_runs,
)
from launcher.cli.curves import draw_curves
from launcher.cli.messages import value_text
from launcher.cli.options import Command, json_option, print_json, run_argument, work_dir_option
from launcher.console import columns, printable
from launcher.errors import InputError
from launcher.launch.command import command_for
from launcher.runs.events import RunState
from launcher.runs.history import StepHistory
from launcher.runs.paths import RunPaths
from launcher.runs.sweeps import read_sweep
from launcher.units import duration

logger = logging.getLogger(__name__)

NUMBERS_SHOWN = 3
ATTEMPTS_SHOWN = 8
CHECKPOINTS_SHOWN = 20
DIVERGENCES_SHOWN = 8


@click.command("status", cls=Command)
@run_argument(required=False)
@click.option("--rank_by", metavar="NAME", help="For a sweep: the reported number to rank it by. [eval_loss, or loss]")
@click.option("--highest", is_flag=True, help="The best run has the highest of that number, and not the lowest.")
@json_option
@work_dir_option
def status_command(run_id: str | None, rank_by: str | None, highest: bool, as_json: bool, work_dir: str | None) -> None:
    """List the runs, describe one, or rank a sweep."""
    folder = work_folder(work_dir)
    sweep = read_sweep(folder, run_id) if run_id else None
    if sweep:
        show_sweep(rank_sweep(folder, sweep, rank_by, highest), as_json, rank_by)
        return
    if rank_by or highest:
        raise InputError("--rank_by and --highest are for a sweep.", "Name one: fmlaunch status SWEEP.")
    if not run_id:
        _show_runs(summarise_runs(folder), folder, as_json)
        return
    paths = find_named_run(folder, run_id)
    status, history = status_and_history(paths)
    if as_json:
        print_json(status)
    else:
        click.echo(_describe(status, history, paths))


def _figures(run: RunSummary) -> dict[str, str]:
    """By heading. Those that are not known are empty."""
    return {
        "step": f"{run.step}/{run.total}" if run.total else str(run.step),
        "loss": "" if run.loss is None else f"{run.loss:.4f}",
        "tokens/s": f"{run.tokens_per_s:,.0f}" if run.tokens_per_s else "",
        "left": duration(run.seconds_left) if run.seconds_left else "",
    }


def _state_of(run: RunSummary) -> str:
    return f"{run.state} ({run.detail})" if run.is_unreadable else run.state


def _show_runs(runs: list[RunSummary], folder: str, as_json: bool) -> None:
    if as_json:
        print_json(runs)
    elif runs:
        rows = [(run.run_id, _state_of(run), *_figures(run).values()) for run in runs]
        click.echo(columns([("run", "state", *_figures(runs[0])), *rows]))
    else:
        logger.info(f"No runs in {folder}.")


def show_sweep(entries: list[SweepEntry], as_json: bool, rank_by: str | None = None) -> None:
    if as_json:
        print_json(entries)
        return
    keys = list(dict.fromkeys(key for entry in entries for key in entry.settings))
    reported = dict.fromkeys(name for entry in entries for name in entry.metrics if name not in ("loss", "eval_loss"))
    names = sorted(reported, key=lambda name: name != rank_by)[:NUMBERS_SHOWN]
    table = [(*keys, "state", "step", "loss", "eval loss", *names, "run")]
    for entry in entries:
        values = [value_text(entry.settings.get(key)) for key in keys]
        figures = _figures(entry)
        eval_loss = f"{entry.eval_loss:.4f}" if entry.eval_loss else ""
        numbers = ["" if entry.metrics.get(name) is None else f"{entry.metrics[name]:.6g}" for name in names]
        table.append((*values, entry.state, figures["step"], figures["loss"], eval_loss, *numbers, entry.run_id))
    click.echo(columns(table))


def _describe(status: RunStatus, history: StepHistory, paths: RunPaths) -> str:
    blocks = [_headline(status)]
    if status.diagnosis:
        blocks.append(status.diagnosis.describe())
    for slow in status.slow_ranks:
        blocks.append(f"Rank {slow.rank} on {slow.host} was slow at step {slow.step}: it {slow.reason}.")
    for bad in status.bad_hosts:
        fate = "was taken out" if bad.taken_out else "looks bad; leave it out of the next launch"
        blocks.append(f"Host {bad.host} {fate}. Its last failure: {bad.cause}")
    if status.divergences:
        blocks.append("\n".join(map(_divergence_line, status.divergences[-DIVERGENCES_SHOWN:])))
    blocks += draw_curves(history)
    if status.sources:
        used = [(one.name, f"{one.tokens:,}", f"{one.epochs:.3g}", f"{one.share:.1%}") for one in status.sources]
        blocks.append(f"Data\n{columns([('source', 'tokens', 'epochs', 'share now'), *used], '  ')}")
    if status.settings:
        blocks.append(f"Settings\n{columns(_setting_rows(status), '  ')}")
    if status.checkpoints:
        saved = [f"{one.step} (damaged)" if one.damage else str(one.step) for one in status.checkpoints]
        if len(saved) > CHECKPOINTS_SHOWN:
            saved[CHECKPOINTS_SHOWN:] = ["..."]
        best = "".join(
            f"\n  The best is {one.step}, with eval loss {one.eval_loss:.4f}"
            for one in status.checkpoints
            if one.is_best
        )
        blocks.append(f"Checkpoints in {paths.checkpoints}, the latest first\n  {', '.join(saved)}{best}")
    if status.attempts:
        rows = [_attempt_row(number, attempt) for number, attempt in enumerate(status.attempts, 1)]
        blocks.append(f"Attempts (restarts: {status.restarts})\n{columns(rows[-ATTEMPTS_SHOWN:], '  ')}")
    changed = [(number, one.changes) for number, one in enumerate(status.attempts, 1) if one.changes]
    if changed:
        lines = [f"Changed before attempt {number}: {printable('; '.join(changes))}" for number, changes in changed]
        blocks.append("\n".join(lines[-ATTEMPTS_SHOWN:]))
    if status.goodput:
        spent = ", ".join(f"{part} {duration(seconds)}" for part, seconds in status.seconds)
        blocks.append(f"Time: {spent}\nGoodput: {status.goodput:.1%}")
    if status.state in (RunState.STOPPED, RunState.FAILED, RunState.LOST):
        blocks.append(f"To go on: {command_for('resume', paths)}")
    return "\n\n".join(blocks)


def _headline(status: RunStatus) -> str:
    first = f"Run {status.run_id}: {status.state}"
    if status.detail:
        first += f" ({status.detail})"
    if status.job:
        first += f", {status.job.scheduler} job {status.job.job}"
    figures = [f"{name} {text}" for name, text in _figures(status).items() if text]
    if status.eval_loss:
        figures.append(f"eval loss {status.eval_loss:.4f}")
    return f"{first}\n{', '.join(figures)}"


def _divergence_line(one: Divergence) -> str:
    if one.skipped_rows:
        first, end = one.skipped_rows
        return f"Spike: {one.cause}. Rolled back to step {one.checkpoint}, skipping rows {first:,} to {end - 1:,}."
    sequel = f"It had recovered by step {one.recovered}." if one.recovered else "It has not recovered."
    kept = (
        "There is no checkpoint from before."
        if one.checkpoint is None
        else f"Checkpoint {one.checkpoint} is from before."
    )
    return f"Spike: {one.cause}. {sequel} {kept}"


def _setting_rows(status: RunStatus) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [(key, value_text(one.value), one.source) for key, one in status.settings.items()]
    if status.lr and "lr" in status.settings and status.settings["lr"].value == "auto":
        rows.append(("lr", f"{status.lr:.3e}", "what auto came to"))
    return rows


def _attempt_row(number: int, attempt: Attempt) -> tuple[str, ...]:
    began = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(attempt.started))
    lasted = "" if attempt.seconds is None else duration(attempt.seconds)
    ending = str(attempt.outcome or "")
    if attempt.step:
        ending += f" at step {attempt.step}"
    cause = attempt.diagnosis.describe().splitlines()[0][:100] if attempt.diagnosis else ""
    return str(number), began, lasted, attempt.host, ending, cause
