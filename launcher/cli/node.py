"""The commands that job scripts and SSH sessions run on each node. They are not for people."""

import json
import os
from dataclasses import replace
from pathlib import Path

import click

import launcher
from launcher.cli.messages import show_plan
from launcher.cli.options import Command
from launcher.cli.starting import enforce_checks, run_attached
from launcher.console import warn
from launcher.errors import EXIT_FAILED, EXIT_STOPPED, InputError, LaunchError
from launcher.hardware.gpus import detect_gpus
from launcher.launch.allocation import Allocation, read_allocation
from launcher.launch.checks import check_plan
from launcher.launch.job import Job
from launcher.launch.plan import make_plan
from launcher.runs import stopping
from launcher.runs.lease import node_lease
from launcher.schedulers.ssh import PROBE_MARK, receive_greeting, watch_line
from launcher.supervisor.node import JobContext, supervise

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
def node_command(
    job_file: Path,
    job_id: str,
    start: str,
    node_rank: int | None,
    master_addr: str,
    hosts: str,
    can_requeue: bool,
    on_line: bool,
) -> int:
    """Supervise this node's part of a job."""
    if on_line:
        receive_greeting()
    job = Job.read(job_file)
    os.chdir(job.directory)
    settings, scheduler = job.settings, job.settings.launch.scheduler
    if node_rank is not None:
        names = hosts.split(",") if hosts else []
        place = Allocation(scheduler, job_id, settings.launch.nnodes or 1, node_rank, master_addr, hosts=names)
    elif found := read_allocation(os.environ):
        place = replace(found, needs_srun=False)
    else:
        raise InputError("This node has no rank.", "Start it through srun, or pass --node_rank.")
    if scheduler not in ("local", "ssh") and settings.launch.device == "auto":
        settings = settings.derive("the job asked for GPUs", device="cuda")
    plan = replace(check_plan(make_plan(settings, os.environ, place, job.thaw_configs())), requested=job.settings)

    def end_at_once() -> None:
        node_lease(plan.paths.control, plan.node_rank).abandon()
        os._exit(EXIT_FAILED)  # The guardian then ends the workers.

    if on_line:
        watch_line(end_at_once)
    if plan.node_rank == 0 and scheduler not in ("local", "ssh"):
        show_plan(plan)
    else:
        for text in plan.warnings:
            if "GPU" in text or "cores" in text:
                warn(f"node {plan.node_rank}: {text}")
    is_pod = scheduler == "kubernetes"
    status = supervise(plan, JobContext(job_id, start, not is_pod, can_requeue), lambda: enforce_checks(plan))
    # Kubernetes starts a stopped pod again, unless it succeeded.
    by_user = stopping.read_request(plan.paths).partition(" ")[0] in (stopping.USER, stopping.NOW)
    return 0 if is_pod and status == EXIT_STOPPED and by_user else status


@click.command("probe", cls=Command, hidden=True)
@click.argument("device")
@job_argument
def probe_command(device: str, job_file: Path) -> None:
    """Say whether this host could take part in a job."""
    receive_greeting()
    gpus, fault = 0, None
    try:
        gpus = 0 if device == "cpu" else len(detect_gpus(os.environ).gpus)
    except LaunchError as error:
        fault = error.message
    # The address at which the head reached this host is one that needs no name service.
    address = next(iter(os.environ.get("SSH_CONNECTION", "").split()[2:3]), None)
    answer = {
        "version": launcher.__version__,
        "sees_job": job_file.is_file(),
        "gpus": gpus,
        "fault": fault,
        "address": address,
    }
    click.echo(PROBE_MARK + json.dumps(answer))


@click.command("detached", cls=Command, hidden=True)
@job_argument
def detached_command(job_file: Path) -> int:
    """Run a job whose checks have passed, in the foreground."""
    job = Job.read(job_file)
    return run_attached(make_plan(job.settings, os.environ, frozen=job.thaw_configs()))
