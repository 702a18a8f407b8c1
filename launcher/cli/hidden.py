"""The commands that job scripts, SSH sessions and fmlaunch itself run. Queued jobs call them, so they must stay."""

import contextlib
import json
import logging
import os
from pathlib import Path
from typing import Any

import click

from launcher.api.launching import run_in_foreground, thaw_plan
from launcher.cli.messages import show_plan
from launcher.cli.options import Command
from launcher.cli.starting import show_exit
from launcher.launch.frozen_job import FrozenJob
from launcher.runs.paths import RunPaths
from launcher.schedulers.pool import run_pool
from launcher.schedulers.registry import scheduler_named
from launcher.schedulers.waiting import release_in_time
from launcher.supervisor import agent

logger = logging.getLogger(__name__)

job_argument = click.argument("job_file", type=click.Path(path_type=Path))


@click.command("node", cls=Command, hidden=True)
@job_argument
@click.option("--job", "job_id", required=True)
@click.option("--start", required=True)
@click.option("--node_rank", type=int)
@click.option("--master_addr", default="")
@click.option("--hosts", default="")
@click.option("--can_requeue", is_flag=True)
@click.option("--on_line", is_flag=True)
@click.option("--lost_host", default="")
def node_command(job_file: Path, **options: Any) -> int:
    """Supervise this node's part of a job."""
    arguments = agent.NodeArguments(**options)
    if arguments.on_line:
        agent.receive_variables()
    job = FrozenJob.load(job_file)
    os.chdir(job.directory)
    scheduler = scheduler_named(job.requested.scheduler.name)
    plan = agent.plan_node(job, scheduler, arguments)
    if plan.topology.node_rank == 0 and scheduler.capabilities.queues:
        show_plan(plan)  # For the job's log. Without a queue, the user is looking at the head's.
    else:
        for warning in plan.warnings:
            if warning.about_this_node:
                logger.warning(f"node {plan.topology.node_rank}: {warning.text}")
    return agent.run_node(plan, scheduler, arguments)


@click.command("probe", cls=Command, hidden=True)
@click.argument("device")
@job_argument
def probe_command(device: str, job_file: Path) -> None:
    """Say whether this host could take part in a job."""
    agent.receive_variables()
    click.echo(agent.PROBE_MARK + json.dumps(agent.probe_host(device != "cpu", job_file).to_json()))


@click.command("detached", cls=Command, hidden=True)
@job_argument
def detached_command(job_file: Path) -> int:
    """Run a job whose checks have passed, in the foreground."""
    plan = thaw_plan(job_file)
    return show_exit(plan, run_in_foreground(plan))


@click.command("pool", cls=Command, hidden=True)
@click.argument("job_files", nargs=-1, type=click.Path(path_type=Path))
@click.option("--ready_fd", type=int, required=True, help="Gets a byte once the runs show as queued.")
@click.option("--parallel", type=int, required=True, help="0 for as many as fit.")
def pool_command(job_files: tuple[Path, ...], ready_fd: int, parallel: int) -> int:
    """Run the jobs of a sweep, whose checks have passed, in turn."""

    def say_ready() -> None:
        # The program that started the sweep may be gone already, which is no reason to give up.
        with contextlib.suppress(OSError), open(ready_fd, "wb") as pipe:
            pipe.write(b".")

    return run_pool([thaw_plan(path) for path in job_files], parallel or None, say_ready)


@click.command("release", cls=Command, hidden=True)
@click.argument("work_dir")
@click.argument("run_ids", nargs=-1)
def release_command(work_dir: str, run_ids: tuple[str, ...]) -> None:
    """Release the jobs of these runs once the runs that they wait for have finished."""
    release_in_time([RunPaths(work_dir, run_id) for run_id in run_ids])
