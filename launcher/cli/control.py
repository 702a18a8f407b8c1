"""`fmlaunch logs` and `fmlaunch stop`."""

import logging
import sys
from pathlib import Path

import click

from launcher.api.control import await_end, stop_and_diagnose, stop_sweep
from launcher.api.logs import LogTail, main_log, node_logs
from launcher.api.records import find_named_run, work_folder
from launcher.cli.messages import show_end
from launcher.cli.options import Command, json_option, print_json, run_argument, work_dir_option
from launcher.console import columns
from launcher.errors import EXIT_FAILED, InputError
from launcher.runs.events import RunState
from launcher.runs.sweeps import read_sweep

logger = logging.getLogger(__name__)


@click.command("logs", cls=Command)
@run_argument()
@click.option("-f", "--follow", is_flag=True, help="Keep showing new lines until the run ends.")
@click.option("--rank", type=click.IntRange(0), help="This rank's output. [0]")
@click.option("--node", type=click.IntRange(0), help="The output of this node's ranks and of its torchrun.")
@click.option("--job", is_flag=True, help="The output of the job's script, or of a detached run.")
@work_dir_option
def logs_command(
    run_id: str, follow: bool, rank: int | None, node: int | None, job: bool, work_dir: str | None
) -> None:
    """Show a run's output."""
    paths = find_named_run(work_dir, run_id)
    if [rank is not None, node is not None, job].count(True) > 1:
        raise InputError("--rank, --node and --job each choose what to show.", "Give one of them.")

    def files() -> list[Path]:
        """Asked again and again, since a job that waits does not know its number of ranks yet."""
        if node is not None:
            return node_logs(paths, node)
        if job:
            return [paths.job_log]
        return [main_log(paths) if rank is None and not follow else paths.rank_log(rank or 0)]

    tail = LogTail()

    def show_new_lines() -> None:
        sys.stdout.writelines(tail.new_lines(files()))
        sys.stdout.flush()

    if follow:
        await_end(paths, show_new_lines)
    show_new_lines()
    if not any(path.exists() for path in files()):
        if rank or node:
            raise InputError(f"Run {paths.run_id} has no {files()[0].name}.", f"Its logs are in {paths.logs}.")
        logger.info(f"Run {paths.run_id} has no output yet.")


@click.command("stop", cls=Command)
@run_argument()
@click.option("--now", is_flag=True, help="End it at once, without a save.")
@json_option
@work_dir_option
def stop_command(run_id: str, now: bool, as_json: bool, work_dir: str | None) -> int:
    """Have a run, or each of a sweep's, save; and end it. The exit status is 1 if that fails."""
    folder = work_folder(work_dir)
    sweep = read_sweep(folder, run_id)
    if sweep:
        states = stop_sweep(folder, sweep, now)
        if as_json:
            print_json([{"run_id": name, "state": state} for name, state in states.items()])
        else:
            click.echo(columns(list(states.items())))
        return EXIT_FAILED if RunState.FAILED in states.values() else 0
    paths = find_named_run(folder, run_id)
    state, failure = stop_and_diagnose(paths, now)
    if failure:
        logger.info(failure.describe())
    if as_json:
        print_json({"run_id": paths.run_id, "state": state})
    else:
        show_end(paths, state)
    return EXIT_FAILED if failure else 0
