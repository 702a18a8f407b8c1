"""What is shown while a plan is carried out."""

import logging

import click

from launcher.api.control import await_end
from launcher.api.launching import InBackground, RanHere, carry_out
from launcher.api.logs import LogTail
from launcher.api.own_process import LaunchOptions
from launcher.cli.messages import show_end, show_plan
from launcher.cli.options import print_json
from launcher.console import columns
from launcher.launch.command import command_for
from launcher.launch.plan import LaunchPlan
from launcher.runs.events import Ended, RunState, exit_status, outcome_of
from launcher.runs.paths import RunPaths

logger = logging.getLogger(__name__)


def start(plan: LaunchPlan, options: LaunchOptions, all_settings: bool) -> int:
    """Returns the command's exit status."""
    result = carry_out(plan, options.detach, on_admitted=lambda: show_plan(plan, all_settings))
    if isinstance(result, RanHere):
        return show_exit(plan, result.exit_status)
    job_id = result.job_id if isinstance(result, InBackground) else None
    if options.as_json:
        print_json({"run_id": plan.run_id, "job_id": job_id})
    elif isinstance(result, InBackground):
        _announce(plan, job_id)
    else:
        show_end(plan.paths, RunState.FINISHED)
    return _follow_job(plan.paths) if options.follow and isinstance(result, InBackground) else 0


def show_exit(plan: LaunchPlan, status: int) -> int:
    """Of a run in the foreground. Returns `status`."""
    if plan.topology.node_rank == 0:
        show_end(plan.paths, outcome_of(status))
    return status


def _announce(plan: LaunchPlan, job_id: str | None) -> None:
    where = f"is submitted as {plan.scheduler.name} job {job_id}" if job_id else "goes on in the background"
    if plan.predecessor:
        where += f", and starts once {plan.predecessor.run_id} has finished"
    hints = [
        ("follow", command_for("logs", plan.paths, "-f")),
        ("state", command_for("status", plan.paths)),
        ("stop", command_for("stop", plan.paths)),
    ]
    click.echo(f"Run {plan.run_id} {where}.\n{columns(hints, indent='  ')}")


def _follow_job(paths: RunPaths) -> int:
    tail = LogTail()
    tail.skip_to_end(paths.job_log)

    def show_new_lines() -> None:
        for line in tail.new_lines([paths.job_log]):
            click.echo(line, nl=False, err=True, color=True)

    try:
        run = await_end(paths, show_new_lines)
    except KeyboardInterrupt:
        logger.info(f"No longer following; the job goes on. To end it: {command_for('stop', paths)}")
        raise
    show_new_lines()
    # Where a supervisor recorded the end, the log has its diagnosis already.
    if run.diagnosis and not isinstance(run.events[-1], Ended):
        logger.info(run.diagnosis.describe())
    show_end(paths, run.state)
    return exit_status(run.state, run.diagnosis)
