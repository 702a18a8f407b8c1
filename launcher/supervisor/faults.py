"""The faults of a drill. A node's supervisor deals them to its own processes, so they work under any scheduler."""

import contextlib
import os
import signal
import time

import psutil

from launcher import progress
from launcher.launch.plan import LaunchPlan
from launcher.runs.checkpoints import UNFINISHED
from launcher.runs.paths import RunPaths
from launcher.storage import Json, read_json, write_json
from launcher.supervisor.heartbeats import Heartbeats

KILL_RANK, KILL_TORCHRUN, KILL_IN_SAVE = "killed rank", "killed torchrun", "kill during a save"
FREEZE, PREEMPT = "frozen rank", "preemption"
FAULTS = (KILL_RANK, KILL_TORCHRUN, KILL_IN_SAVE, FREEZE, PREEMPT)
SAVE_WATCH_S = 1


def request_fault(paths: RunPaths, kind: str, rank: int, step: int) -> None:
    """It is dealt once `rank` has reached `step`."""
    write_json(paths.fault_request, {"kind": kind, "rank": rank, "step": step}, durable=False)


def dealt_fault(paths: RunPaths) -> Json | None:
    request = read_json(paths.fault_request)
    return request if request and "time" in request else None


def inject_fault(plan: LaunchPlan, heartbeats: Heartbeats) -> None:
    request = read_json(plan.paths.fault_request)
    if not request or "time" in request or request["rank"] // plan.n_gpus != plan.node_rank:
        return
    local_rank = request["rank"] % plan.n_gpus
    beat = heartbeats.beats.get(local_rank, {})
    if beat.get("phase") not in (progress.TRAINING, progress.SAVING) or beat["step"] < request["step"]:
        return
    if request["kind"] == KILL_IN_SAVE and not _await_save(plan.paths):
        return
    with contextlib.suppress(psutil.Error):
        worker = heartbeats.processes[local_rank]
        if request["kind"] == PREEMPT:
            os.kill(os.getpid(), signal.SIGUSR1)
        elif request["kind"] == KILL_TORCHRUN:
            psutil.Process(worker.ppid()).kill()
        else:
            worker.send_signal(signal.SIGSTOP if request["kind"] == FREEZE else signal.SIGKILL)
        write_json(plan.paths.fault_request, request | {"time": time.time()}, durable=False)


def _await_save(paths: RunPaths) -> bool:
    """A small model's save is over between two of the supervisor's usual looks."""
    deadline = time.monotonic() + SAVE_WATCH_S
    while time.monotonic() < deadline:
        if any(paths.checkpoints.glob(f"{UNFINISHED}[0-9]*")):
            return True
        time.sleep(0.002)
    return False
