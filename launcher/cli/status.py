"""`fmlaunch status`."""

import logging
import string
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import click

from launcher.api.comparison import ComparedRun, differing_settings, figure_rows
from launcher.api.ranking import SweepEntry, rank_sweep
from launcher.api.records import find_named_runs, work_folder
from launcher.api.status import RunSummary, status_and_history, summarise_runs
from launcher.cli.curves import draw_together
from launcher.cli.messages import value_text
from launcher.cli.options import Command, json_option, json_text, runs_argument, work_dir_option
from launcher.cli.run_description import describe_run, figures_of
from launcher.console import columns
from launcher.errors import InputError
from launcher.runs.paths import RunPaths
from launcher.runs.sweeps import read_sweep

logger = logging.getLogger(__name__)

NUMBERS_SHOWN = 3
WATCH_S = 2
WATCH_QUEUE_S = 10
"""Each look may ask the scheduler, which the whole cluster shares."""


@dataclass(frozen=True)
class View:
    """One look at some runs."""

    runs: Sequence[RunSummary]
    text: Callable[[], str]
    is_list: bool = True

    def shown(self, as_json: bool, indent: int | None = 2) -> str:
        return json_text(self.runs if self.is_list else self.runs[0], indent) if as_json else self.text()


@click.command("status", cls=Command)
@runs_argument()
@click.option("--watch", is_flag=True, help="Show it again and again, until none of the runs is queued or running.")
@click.option("--rank_by", metavar="NAME", help="For a sweep: the reported number to rank it by. [eval_loss, or loss]")
@click.option("--highest", is_flag=True, help="The best run has the highest of that number, and not the lowest.")
@json_option
@work_dir_option
def status_command(
    run_ids: tuple[str, ...], watch: bool, rank_by: str | None, highest: bool, as_json: bool, work_dir: str | None
) -> None:
    """List the runs, describe one, compare several, or rank a sweep."""
    folder = work_folder(work_dir)
    sweep = read_sweep(folder, run_ids[0]) if len(run_ids) == 1 else None
    if (rank_by or highest) and not sweep:
        raise InputError("--rank_by and --highest are for a sweep.", "Name one: fmlaunch status SWEEP.")
    runs = [] if sweep else find_named_runs(folder, run_ids)

    def look() -> View:
        if sweep:
            return sweep_view(rank_sweep(folder, sweep, rank_by, highest), rank_by)
        if len(run_ids) > 1:
            return _comparison([ComparedRun.of(paths) for paths in runs])
        return _description(runs[0]) if runs else _listing(summarise_runs(folder))

    view = look()
    if not (view.runs or as_json):
        logger.info(f"No runs in {folder}.")
    elif watch:
        _watch(view, look, as_json)
    else:
        click.echo(view.shown(as_json))


def _watch(view: View, look: Callable[[], View], as_json: bool) -> None:
    """A terminal is redrawn. Anything else gets each new state after the last; JSON on one line."""
    last = None
    while True:
        text = view.shown(as_json, indent=None)
        if text != last:
            if sys.stdout.isatty() and not as_json:
                click.clear()
            elif last and not as_json:
                click.echo()
            click.echo(text)
            last = text
        active = [run for run in view.runs if run.state.is_active]
        if not active:
            return
        time.sleep(WATCH_QUEUE_S if any(run.job for run in active) else WATCH_S)
        view = look()


def _listing(runs: list[RunSummary]) -> View:
    def text() -> str:
        states = [f"{run.state} ({run.detail})" if run.is_unreadable else run.state for run in runs]
        rows = [(run.run_id, state, *figures_of(run).values()) for run, state in zip(runs, states, strict=True)]
        return columns([("run", "state", *figures_of(runs[0])), *rows]) if runs else ""

    return View(runs, text)


def _description(paths: RunPaths) -> View:
    status, history = status_and_history(paths)
    return View([status], lambda: describe_run(status, history, paths), is_list=False)


def _comparison(runs: list[ComparedRun]) -> View:
    def text() -> str:
        histories = dict(zip(string.ascii_letters.swapcase(), (run.history for run in runs), strict=False))
        letters = [*(f"{letter}: " for letter in histories), *[""] * len(runs)]
        table = [("", *(letter + run.status.run_id for letter, run in zip(letters, runs, strict=False)))]
        table += [(name, *cells) for name, cells in figure_rows(runs).items()]
        settings = [(key, *cells) for key, cells in differing_settings(runs).items()]
        blank = [""] * len(runs)
        table += [("", *blank), ("Settings that differ" if settings else "No setting differs", *blank), *settings]
        return "\n\n".join(filter(None, [columns(table), draw_together(histories)]))

    return View([run.status for run in runs], text)


def sweep_view(entries: list[SweepEntry], rank_by: str | None = None) -> View:
    return View(entries, lambda: _sweep_table(entries, rank_by))


def _sweep_table(entries: list[SweepEntry], rank_by: str | None) -> str:
    keys = list(dict.fromkeys(key for entry in entries for key in entry.settings))
    reported = dict.fromkeys(name for entry in entries for name in entry.metrics if name not in ("loss", "eval_loss"))
    names = sorted(reported, key=lambda name: name != rank_by)[:NUMBERS_SHOWN]
    table = [(*keys, "state", "step", "loss", "eval loss", *names, "run")]
    for entry in entries:
        values = [value_text(entry.settings.get(key)) for key in keys]
        figures = figures_of(entry)
        eval_loss = f"{entry.eval_loss:.4f}" if entry.eval_loss else ""
        numbers = ["" if entry.metrics.get(name) is None else f"{entry.metrics[name]:.6g}" for name in names]
        table.append((*values, entry.state, figures["step"], figures["loss"], eval_loss, *numbers, entry.run_id))
    return columns(table)
