"""Running a sweep without a queue: each run starts when it can have GPUs that no other holds."""

import logging
import os
import subprocess
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from launcher.errors import EXIT_FAILED, EXIT_STOPPED, LaunchError
from launcher.launch.frozen_job import FrozenJob
from launcher.launch.plan import LaunchPlan
from launcher.runs import sweeps
from launcher.runs.chains import has_finished, note_hold
from launcher.runs.events import events_size
from launcher.runs.stop import StopMonitor, StopReason, request_stop
from launcher.schedulers.background import spawn, spawn_run

logger = logging.getLogger(__name__)

TICK_S = 0.1
HELD_TICK_S = 0.5


def start_pool(plans: Sequence[LaunchPlan], parallel: int | None) -> None:
    """Has another process do `run_pool`, and returns once the runs show as queued."""
    log = sweeps.sweeps_folder(plans[0].paths.work_dir) / "pool.log"
    job_files = [str(FrozenJob.of(plan).save()) for plan in plans]
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as ready:
        try:
            options = ["--ready_fd", str(write_end), "--parallel", str(parallel or 0)]
            spawn(["pool", *options, *job_files], log, pass_fds=[write_end])
        finally:
            os.close(write_end)
        if not ready.read(1):
            raise LaunchError("The process that was to run the sweep ended at once.", f"See {log}.")


def run_pool(plans: Sequence[LaunchPlan], parallel: int | None, on_ready: Callable[[], None] = lambda: None) -> int:
    """Returns the exit status, once all runs have ended or one was stopped. It needs the main thread."""
    if not plans:
        return 0
    stop = StopMonitor(None)
    with stop.catching_signals(), sweeps.waiting([plan.paths for plan in plans]):
        for plan in plans:
            note_hold(plan.paths, plan.predecessor)
        on_ready()
        return _Pool(plans, parallel).run(stop)


@dataclass
class _Member:
    plan: LaunchPlan
    process: "subprocess.Popen[bytes]"
    gpus: list[str]
    events_before: int
    has_started: bool = False
    """Whether it has recorded its start. Until then it still shows as waiting."""


class _Pool:
    def __init__(self, plans: Sequence[LaunchPlan], parallel: int | None) -> None:
        self.queue = deque(plans)
        self.free_gpus = [gpu.uuid or str(gpu.index) for gpu in plans[0].topology.devices.gpus]
        # Without GPUs to share out, runs would only slow each other down.
        self.limit = min(parallel or (len(plans) if self.free_gpus else 1), len(plans))
        self.running: list[_Member] = []
        self.statuses: list[int] = []

    def run(self, stop: StopMonitor) -> int:
        passed_on = None
        while self.running or self.queue:
            reason = stop.poll()
            if reason and reason is not passed_on:
                passed_on = reason
                self._stop_all(reason)
            self._start_next()
            for member in list(self.running):
                self._look_at(member)
            time.sleep(TICK_S)
        if passed_on or EXIT_STOPPED in self.statuses:
            return EXIT_STOPPED
        return EXIT_FAILED if any(self.statuses) else 0

    def _start_next(self) -> None:
        if not self.queue or len(self.running) >= self.limit:
            return
        plan = self.queue[0]
        if plan.predecessor and sweeps.is_waiting(plan.paths) and not has_finished(plan.predecessor):
            self.queue.rotate(-1)
            time.sleep(HELD_TICK_S)
            return
        needed = plan.topology.nproc_per_node if plan.topology.devices.gpus else 0
        if needed > len(self.free_gpus) and self.running:
            return
        self.queue.popleft()
        if not sweeps.is_waiting(plan.paths):  # It was stopped before its turn.
            self.statuses.append(EXIT_STOPPED)
            return
        gpus, self.free_gpus = self.free_gpus[:needed], self.free_gpus[needed:]
        events_before = events_size(plan.paths)
        self.running.append(_Member(plan, spawn_run(plan, self._variables(plan, gpus)), gpus, events_before))
        logger.info(f"{plan.run_id} started; its output is in {plan.paths.job_log}")

    def _variables(self, plan: LaunchPlan, gpus: list[str]) -> dict[str, str]:
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}
        if "OMP_NUM_THREADS" not in os.environ and not plan.topology.is_remote:
            # The runs share the cores, as the ranks of one do.
            at_once = min(self.limit, len(plan.topology.devices.gpus) // len(gpus)) if gpus else self.limit
            variables["OMP_NUM_THREADS"] = str(max(1, int(plan.env["OMP_NUM_THREADS"]) // at_once))
        return variables

    def _look_at(self, member: _Member) -> None:
        paths, status = member.plan.paths, member.process.poll()
        if not member.has_started:
            if status is not None or events_size(paths) != member.events_before:
                member.has_started = True
                sweeps.stop_waiting(paths)
            elif not sweeps.is_waiting(paths):  # It was stopped while its process was starting.
                member.has_started = True
                member.process.terminate()
        if status is None:
            return
        self.running.remove(member)
        self.free_gpus += member.gpus
        self.statuses.append(status)
        logger.info(f"{member.plan.run_id} ended with status {status}")
        if status == EXIT_STOPPED:
            self._drop_queue()  # Someone is stopping the sweep; the same command goes on with the rest.

    def _stop_all(self, reason: StopReason) -> None:
        self._drop_queue()
        for member in self.running:
            member.process.terminate()  # One that is only starting would take the file for an old request.
            request_stop(member.plan.paths, reason)

    def _drop_queue(self) -> None:
        while self.queue:
            sweeps.stop_waiting(self.queue.pop().paths)
