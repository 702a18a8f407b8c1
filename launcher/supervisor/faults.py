"""The faults of a drill. A node's supervisor deals them to its own processes, so they work under any scheduler."""

import contextlib
import os
import signal
import time

import psutil

from launcher import formats, progress
from launcher.launch.topology import Topology
from launcher.runs.checkpoints import UNFINISHED
from launcher.runs.paths import RunPaths
from launcher.storage import RecordFile
from launcher.strenum import StrEnum
from launcher.supervisor.heartbeats import Heartbeats

SAVE_WATCH_S = 1


class Fault(StrEnum):
    KILL_RANK = "killed rank"
    KILL_TORCHRUN = "killed torchrun"
    KILL_IN_SAVE = "kill during a save"
    FREEZE = "frozen rank"
    PREEMPT = "preemption"


class FaultRequest(RecordFile):
    """It is dealt once `rank` has reached `step`."""

    FORMAT = formats.FAULT_REQUEST

    kind: Fault
    rank: int
    step: int
    time: float | None = None
    """When it was dealt."""


def inject_fault(paths: RunPaths, topology: Topology, heartbeats: Heartbeats) -> None:
    """Deals the fault that is asked for, if it is this node's and its time has come."""
    request = FaultRequest.read(paths.fault_request)
    if not request or request.time is not None:
        return
    local_rank = topology.local_rank(request.rank)
    if local_rank is None or local_rank not in heartbeats.beats:
        return
    beat = heartbeats.beats[local_rank]
    if beat.phase not in (progress.TRAINING, progress.SAVING) or beat.step < request.step:
        return
    if request.kind is Fault.KILL_IN_SAVE and not _await_save(paths):
        return
    with contextlib.suppress(psutil.Error):
        _deal(request.kind, heartbeats.processes[local_rank])
        request.model_copy(update={"time": time.time()}).write(paths.fault_request, durable=False)


def _deal(fault: Fault, worker: psutil.Process) -> None:
    if fault is Fault.PREEMPT:
        os.kill(os.getpid(), signal.SIGUSR1)
    elif fault is Fault.KILL_TORCHRUN:
        psutil.Process(worker.ppid()).kill()
    elif fault is Fault.FREEZE:
        worker.suspend()
    else:
        worker.kill()


def _await_save(paths: RunPaths) -> bool:
    """A small model's save is over between two of the supervisor's usual looks."""
    deadline = time.monotonic() + SAVE_WATCH_S
    while time.monotonic() < deadline:
        if any(paths.checkpoints.glob(f"{UNFINISHED}[0-9]*")):
            return True
        time.sleep(0.002)
    return False
