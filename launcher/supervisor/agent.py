"""What a job's script or an SSH session starts on each node: it plans its own part of the job, and supervises it."""

import contextlib
import json
import os
import select
import threading
from dataclasses import dataclass, replace
from pathlib import Path

import launcher
from launcher.config.launching import MachineSettings
from launcher.errors import EXIT_FAILED, EXIT_STOPPED, EXIT_TIME_LIMIT, InputError, LaunchError
from launcher.hardware.gpus import detect_gpus, mask_of_idlest
from launcher.launch.allocation import Allocation, read_allocation
from launcher.launch.checks import check_plan, enforce_checks
from launcher.launch.frozen_job import FrozenJob
from launcher.launch.plan import LaunchPlan, make_plan
from launcher.runs.chains import check_turn
from launcher.runs.events import Ended, exit_status, read_events
from launcher.runs.lease import node_lease
from launcher.runs.stop import StopReason, requested_reason
from launcher.storage import Record
from launcher.supervisor.hooks import JobContext, SchedulerHooks
from launcher.supervisor.supervise import supervise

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
    lost_host: str = ""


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
    if not scheduler.capabilities.masks_gpus:
        _choose_gpus(requested.machines)
    plan = make_plan(requested, scheduler.capabilities, os.environ, place, job.thaw_configs(), job.code)
    return check_plan(plan)


def _choose_gpus(machines: MachineSettings) -> None:
    """Other jobs may be using the first ones."""
    if machines.device != "cpu" and machines.n_gpus and "CUDA_VISIBLE_DEVICES" not in os.environ:
        with contextlib.suppress(LaunchError):  # The plan reports it.
            if mask := mask_of_idlest(machines.n_gpus):
                os.environ["CUDA_VISIBLE_DEVICES"] = mask


def run_node(plan: LaunchPlan, scheduler: SchedulerHooks, arguments: NodeArguments) -> int:
    """Returns the exit status."""
    if arguments.on_line:
        threading.Thread(target=_end_with_session, args=[plan], daemon=True).start()
    restarts_nodes = scheduler.capabilities.restarts_nodes
    context = JobContext(
        scheduler,
        arguments.job_id,
        arguments.start,
        scripted=not restarts_nodes,
        can_requeue=arguments.can_requeue,
        lost_host=arguments.lost_host,
    )

    def check() -> None:
        if plan.topology.node_rank == 0:
            check_turn(plan.paths, plan.requested.entry.after, arguments.job_id)
        enforce_checks(plan)

    if not restarts_nodes:
        return supervise(plan, context, check)
    with contextlib.suppress(OSError):
        (
            plan.paths.control / f"tries-{arguments.job_id}-{plan.topology.node_rank}"
        ).unlink()  # The pod's script counts.
    # A pod that was lost just as its job ended is replaced all the same.
    end = next(iter(read_events(plan.paths)[-1:]), None)
    if isinstance(end, Ended) and end.job == arguments.job_id and not end.next and end.stop is not StopReason.TERM:
        return _status_for_scheduler(exit_status(end.outcome, end.diagnosis), end.stop)
    return _status_for_scheduler(supervise(plan, context, check), requested_reason(plan.paths))


def _status_for_scheduler(status: int, stop: StopReason | None) -> int:
    """It would start a node again that has merely stopped."""
    if status != EXIT_STOPPED:
        return status
    if stop is StopReason.USR1:
        return EXIT_TIME_LIMIT
    return 0 if stop in (StopReason.USER, StopReason.NOW) else status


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
