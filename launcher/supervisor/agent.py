"""What a job's script or an SSH session starts on each node: it plans its own part of the job, and supervises it."""

import json
import os
import select
import threading
from dataclasses import dataclass, replace
from pathlib import Path

import launcher
from launcher.errors import EXIT_FAILED, EXIT_STOPPED, InputError, LaunchError
from launcher.hardware.gpus import detect_gpus
from launcher.launch.allocation import Allocation, read_allocation
from launcher.launch.checks import check_plan, enforce_checks
from launcher.launch.frozen_job import FrozenJob
from launcher.launch.plan import LaunchPlan, make_plan
from launcher.runs.lease import node_lease
from launcher.runs.stop import StopReason, requested_reason
from launcher.storage import Record
from launcher.supervisor.hooks import JobContext, SchedulerHooks
from launcher.supervisor.node import supervise

SESSION_TIMEOUT_S = 15
STDIN = 0
PROBE_MARK = "fmlaunch-probe "
"""Begins the line of a probe's answer, since a login script may print anything before it."""


@dataclass(frozen=True)
class NodeArguments:
    """Those of the hidden `node` command. Queued scripts and sites' templates pass them, so none may go."""

    job_id: str
    start: str
    """Differs each time that the script starts the nodes."""
    node_rank: int | None
    """None where the scheduler's environment has it."""
    master_addr: str
    hosts: str
    """All nodes' names with commas between them, on node 0."""
    can_requeue: bool
    on_line: bool
    """Whether stdin is an SSH session that the head keeps alive."""


class HostProbe(Record):
    """What a host says of itself before a job over SSH starts."""

    version: str
    sees_job: bool
    gpus: int
    fault: str | None
    address: str | None
    """The one at which the head reached it, which needs no name service."""


def plan_node(job: FrozenJob, scheduler: SchedulerHooks, arguments: NodeArguments) -> LaunchPlan:
    """From the job's frozen settings and this machine's hardware. The working directory must be the job's."""
    requested = job.requested
    if arguments.node_rank is not None:
        place = Allocation(
            scheduler=requested.scheduler.name,
            job_id=arguments.job_id,
            nnodes=requested.machines.nnodes or 1,
            node_rank=arguments.node_rank,
            master_addr=arguments.master_addr,
            hosts=arguments.hosts.split(",") if arguments.hosts else [],
        )
    else:
        allocation = read_allocation(os.environ)
        if not allocation:
            raise InputError("This node has no rank.", "Start it through srun, or pass --node_rank.")
        place = replace(allocation, needs_srun=False)
    return check_plan(make_plan(requested, scheduler.capabilities, os.environ, place, job.thaw_configs()))


def run_node(plan: LaunchPlan, scheduler: SchedulerHooks, arguments: NodeArguments) -> int:
    """Returns the exit status."""
    if arguments.on_line:
        threading.Thread(target=_end_with_session, args=[plan], daemon=True).start()
    restarts_nodes = scheduler.capabilities.restarts_nodes
    context = JobContext(
        scheduler, arguments.job_id, arguments.start, scripted=not restarts_nodes, can_requeue=arguments.can_requeue
    )
    status = supervise(plan, context, check=lambda: enforce_checks(plan))
    by_user = requested_reason(plan.paths) in (StopReason.USER, StopReason.NOW)
    if restarts_nodes and status == EXIT_STOPPED and by_user:
        return 0  # Otherwise the scheduler would start it again.
    return status


def probe_host(wants_gpus: bool, job_file: Path) -> HostProbe:
    gpus, fault = 0, None
    if wants_gpus:
        try:
            gpus = len(detect_gpus(os.environ).gpus)
        except LaunchError as error:
            fault = error.message
    # The client's address and port, then the server's.
    connection = os.environ.get("SSH_CONNECTION", "").split()
    return HostProbe(
        version=launcher.__version__,
        sees_job=job_file.is_file(),
        gpus=gpus,
        fault=fault,
        address=connection[2] if len(connection) > 2 else None,
    )


def receive_variables() -> None:
    """Takes the head's variables from the first line of stdin. Read by the byte, so that the rest stays in the pipe."""
    line = b""
    while not line.endswith(b"\n"):
        byte = os.read(STDIN, 1)
        if not byte:
            break
        line += byte
    os.environ.update(json.loads(line.strip() or "{}"))


def _end_with_session(plan: LaunchPlan) -> None:
    """sshd would leave us running for hours after a cut link, so silence counts as a hang-up."""
    while select.select([STDIN], [], [], SESSION_TIMEOUT_S)[0] and os.read(STDIN, 4096):
        pass
    node_lease(plan.paths.control, plan.topology.node_rank).abandon()
    os._exit(EXIT_FAILED)  # The reaper then ends the workers.
