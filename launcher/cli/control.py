"""`fmlaunch logs` and `fmlaunch stop`."""

import contextlib
import sys
import time
from collections.abc import Callable
from pathlib import Path

import click

from launcher.cli.messages import command_for, show_end
from launcher.cli.options import Command, json_option, named_run, print_json, run_argument, work_dir_option, work_folder
from launcher.console import columns, say
from launcher.errors import InputError
from launcher.runs import stopping
from launcher.runs.events import exit_status
from launcher.runs.paths import RunPaths
from launcher.runs.record import add_event, read_events, read_record
from launcher.runs.sweeps import read_sweep
from launcher.schedulers.states import ACTIVE, QUEUES, RunState, run_state, run_states

LONGEST_QUERY_GAP_S = 30
CANCEL_AFTER_S = 5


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
    paths = named_run(work_dir, run_id)
    if (rank is not None) + (node is not None) + job > 1:
        raise InputError("--rank, --node and --job each choose what to show.", "Give one of them.")

    def files() -> list[Path]:
        if node is not None:
            ranks = read_record(paths)["settings"]["n_gpus"]["value"] or 1
            return [paths.node_log(node), *(paths.rank_log(node * ranks + local) for local in range(ranks))]
        never_started = rank is None and not follow and not paths.rank_log(0).exists() and paths.job_log.exists()
        return [paths.job_log if job or never_started else paths.rank_log(rank or 0)]

    tail = Tail(files, to_stdout=True)
    if follow:
        await_end(paths, tail.show)
    tail.show()
    if not any(path.exists() for path in files()):
        if rank or node:
            raise InputError(f"Run {paths.run_id} has no {files()[0].name}.", f"Its logs are in {paths.logs}.")
        say(f"Run {paths.run_id} has no output yet.")


class Tail:
    def __init__(self, files: Callable[[], list[Path]], to_stdout: bool) -> None:
        self.files, self.stream = files, sys.stdout if to_stdout else sys.stderr
        self.offsets: dict[Path, int] = {}

    def show(self) -> None:
        files = self.files()
        for path in files:
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                file.seek(self.offsets.get(path, 0))
                label = f"[{path.stem}] " if len(files) > 1 else ""
                self.stream.writelines(label + line.decode(errors="replace") for line in file)
                self.offsets[path] = file.tell()
        self.stream.flush()


def await_end(paths: RunPaths, meanwhile: Callable[[], None] = lambda: None, timeout: float | None = None) -> RunState:
    """The run's own events are watched closely; its scheduler is asked ever more rarely."""
    began, gap = time.monotonic(), 0.5
    while (state := run_state(paths)).state in ACTIVE and not (timeout and time.monotonic() - began > timeout):
        gap = min(1.5 * gap, LONGEST_QUERY_GAP_S if state.submission else 1, timeout or LONGEST_QUERY_GAP_S)
        ask_at = time.monotonic() + gap
        while time.monotonic() < ask_at and read_events(paths) == state.events:
            meanwhile()
            time.sleep(0.2)
    return state


def follow_job(paths: RunPaths) -> int:
    tail = Tail(lambda: [paths.job_log], to_stdout=False)
    tail.offsets[paths.job_log] = paths.job_log.stat().st_size if paths.job_log.exists() else 0
    try:
        state = await_end(paths, tail.show)
    except KeyboardInterrupt:
        say(f"No longer following; the job goes on. To end it: {command_for('stop', paths)}")
        raise
    tail.show()
    if state.diagnosis and state.events[-1]["event"] != "ended":
        say(state.diagnosis.describe())
    show_end(paths, state.state)
    return exit_status(state.state, state.diagnosis)


@click.command("stop", cls=Command)
@run_argument()
@click.option("--now", is_flag=True, help="End it at once, without a save.")
@json_option
@work_dir_option
def stop_command(run_id: str, now: bool, as_json: bool, work_dir: str | None) -> None:
    """Have a run, or each of a sweep's, save; and end it."""
    if sweep := read_sweep(folder := work_folder(work_dir), run_id):
        runs = [RunPaths(folder, name) for name in sweep["runs"]]
        # Those that wait go first, or they would start in the place of the others.
        order = sorted(run_states(runs), key=lambda one: one.state != "queued")
        states = {one.paths.run_id: stop_run(one.paths, now) for one in order if one.state in ACTIVE}
        listing = [{"run_id": name, "state": state} for name, state in states.items()]
        print_json(listing) if as_json else click.echo(columns(list(states.items())))
        return
    paths = named_run(work_dir, run_id)
    state = stop_run(paths, now)
    if as_json:
        print_json({"run_id": paths.run_id, "state": state})
    else:
        show_end(paths, state)


def stop_run(paths: RunPaths, now: bool) -> str:
    state = run_state(paths)
    if state.state not in ACTIVE:
        say(f"Run {paths.run_id} is not running.")
        return state.state
    job = state.submission
    has_started = bool(state.events) and state.events[-1]["event"] == "started"
    stopping.request_stop(paths, stopping.NOW if now else stopping.USER)
    if not job or (has_started and state.state == "running"):
        say("Ending the run." if now else "Waiting for the run to save. Ctrl-C stops only the waiting.")
        # Asked again and again: a supervisor that was just starting takes an earlier request for an old one.
        while (state := await_end(paths, timeout=CANCEL_AFTER_S)).state in ACTIVE and not (
            job and (now or state.state == "queued")
        ):
            stopping.request_stop(paths, stopping.NOW if now else stopping.USER)
    if job and (state.state in ACTIVE or job["scheduler"] == "kubernetes"):
        QUEUES[job["scheduler"]].cancel(job["job"])
        if state.state in ACTIVE:
            add_event(paths, "ended", outcome="stopped", stop=stopping.USER)
            return "stopped"
    return state.state
