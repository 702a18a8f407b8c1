"""One life of torchrun on this node, watched until it ends."""

import contextlib
import math
import re
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from launcher import progress
from launcher.console import ProgressBar
from launcher.launch.plan import LaunchPlan
from launcher.runs.events import Diagnosis
from launcher.runs.heartbeat import Heartbeat
from launcher.runs.stop import StopMonitor, StopReason
from launcher.supervisor.coordinator import AbortReason, NodeReport
from launcher.supervisor.diagnosis import RankStack, main_thread_frames, read_failure
from launcher.supervisor.faults import inject_fault
from launcher.supervisor.heartbeats import Heartbeats
from launcher.supervisor.output import Output
from launcher.supervisor.torchrun import Torchrun

TICK_S = 0.1
PUBLISH_S = 2
EXIT_STATUS_WAIT_S = 1
FRAMES_KEPT = 6
NOTHING_TO_SAVE = {progress.STARTING, progress.PREPARING}
FORWARDED_SIGNALS = {StopReason.USR1: signal.SIGUSR1, StopReason.INT: signal.SIGINT}
TORCHRUN_FAILURE = re.compile(r"failed \(exitcode: (?P<status>-?\d+)\) local_rank: (?P<local_rank>\d+)")


def run_attempt(plan: LaunchPlan, stop: StopMonitor, abort_reason: Callable[[], AbortReason | None]) -> NodeReport:
    """Leaves no process behind. `abort_reason` says whether another node has ended the attempt."""
    # Heartbeats and raw output stay on the node, off the shared file system.
    with tempfile.TemporaryDirectory(prefix="fmlaunch-", ignore_cleanup_errors=True) as scratch:
        return _Attempt(plan, Path(scratch)).watch(stop, abort_reason)


class _Attempt:
    def __init__(self, plan: LaunchPlan, scratch: Path) -> None:
        self.plan = plan
        self.scratch = scratch
        self.host = socket.gethostname()
        self.bar = ProgressBar()
        self.output = Output(plan.paths, plan.topology, scratch, plan.entry_point.is_bundled, self.bar.drawn)
        self.heartbeats = Heartbeats(scratch, plan.topology.nproc_per_node, plan.recovery)
        self.failed_ranks: list[int] = []
        self.silence: float | None = None
        self.stacks: list[RankStack] = []
        self.stop_deadline: float | None = None
        self.published_at = 0.0
        self.has_trained = False
        self.torchrun = Torchrun(plan, scratch, self.output.torchrun_path, self.output.variables)

    def watch(self, stop: StopMonitor, abort_reason: Callable[[], AbortReason | None]) -> NodeReport:
        status = None
        try:
            while status is None and self._may_go_on(stop.poll(), abort_reason()):
                status = self.torchrun.wait(TICK_S)
        finally:
            self.torchrun.end()
            self.heartbeats.refresh()
            self.output.close()
            self._show_progress(last=True)
            self.bar.close()
        beats = self.heartbeats.beats.values()
        # A script that never reports cannot say whether it stopped early, so having been told to counts.
        stopped = any(beat.stopped for beat in beats) if beats else self.stop_deadline is not None
        return NodeReport(
            node=self.plan.topology.node_rank,
            host=self.host,
            clean=status == 0,
            stopped=stopped,
            step=max((beat.step for beat in beats), default=0),
            failures=[] if status == 0 else self._failures(status),
            silence=self.silence,
            stacks=self.stacks,
        )

    def _may_go_on(self, stop: StopReason | None, abort: AbortReason | None) -> bool:
        """One look at the ranks."""
        self.output.pump()
        self.heartbeats.refresh()
        self._show_progress()
        if self.plan.recovery.allow_faults:
            inject_fault(self.plan.paths, self.plan.topology, self.heartbeats)
        self.failed_ranks = self.heartbeats.failed_ranks()
        if self.failed_ranks:
            self._await_exit_statuses()
            return False
        self.silence = self.heartbeats.silence()
        if self.silence or abort is AbortReason.HANG:
            self._collect_stacks()
            return False
        if abort:
            return False
        return self._pass_on_stop(stop) if stop else True

    def _pass_on_stop(self, reason: StopReason) -> bool:
        """Returns whether there is anything to wait for."""
        phases = self.heartbeats.phases()
        # The bundled entry point reports at once, so its silence means that it has not begun.
        reports = bool(phases) or self.plan.entry_point.is_bundled
        if reason is StopReason.NOW or (reports and phases <= NOTHING_TO_SAVE):
            return False
        if self.stop_deadline is not None:
            return time.monotonic() < self.stop_deadline
        (self.scratch / "stop").touch()
        if reports:
            self.stop_deadline = math.inf  # They are watched for hangs, and may take as long as their save does.
            return True
        self.stop_deadline = time.monotonic() + self.plan.recovery.stop_grace
        return self.torchrun.signal_workers(FORWARDED_SIGNALS.get(reason, signal.SIGTERM))

    def _await_exit_statuses(self) -> None:
        """Only torchrun knows how a rank died, and it says so once the others are gone."""
        if all(self.heartbeats.beats[rank].phase == progress.FAILED for rank in self.failed_ranks):
            return  # They have said why themselves.
        time.sleep(TICK_S)
        self.torchrun.signal_workers(signal.SIGKILL)
        deadline = time.monotonic() + EXIT_STATUS_WAIT_S
        while time.monotonic() < deadline and not self._exit_statuses() and self.torchrun.wait(0.02) is None:
            self.output.pump()

    def _exit_statuses(self) -> dict[int, int]:
        """By local rank, as far as torchrun has logged them."""
        found = TORCHRUN_FAILURE.finditer("\n".join(self.output.torchrun.tail))
        return {int(match["local_rank"]): int(match["status"]) for match in found}

    def _collect_stacks(self) -> None:
        for local_rank, dump in self.heartbeats.dump_stacks().items():
            rank, log = self._rank_of(local_rank), self._log_of(local_rank)
            with contextlib.suppress(OSError), open(log, "a") as file:
                file.write(f"No progress. Python stacks of rank {rank}:\n{dump or 'no answer'}\n")
            self.stacks.append(RankStack(rank, self.host, log, main_thread_frames(dump)[:FRAMES_KEPT]))

    def _rank_of(self, local_rank: int) -> int:
        """Its own word comes first: the c10d rendezvous numbers the nodes in an order of its own."""
        beat = self.heartbeats.beats.get(local_rank)
        return beat.rank if beat else self.plan.topology.global_rank(local_rank)

    def _log_of(self, local_rank: int) -> str:
        return str(self.plan.paths.rank_log(self.plan.topology.global_rank(local_rank)))

    def _failures(self, status: int | None) -> list[Diagnosis]:
        """`status` is torchrun's, or None if we ended it."""
        beats, statuses = self.heartbeats.beats, self._exit_statuses()
        raised = {local_rank for local_rank, beat in beats.items() if beat.phase == progress.FAILED}
        # Once we have killed the survivors, torchrun lists those as failed too.
        failed = raised | set(self.failed_ranks or statuses)
        is_torchruns_own = status is not None and not statuses and not raised and (status > 128 or not failed)
        if status is not None and is_torchruns_own:
            return [self._torchrun_failure(status)]
        return [self._rank_failure(local_rank, statuses.get(local_rank)) for local_rank in sorted(failed)]

    def _rank_failure(self, local_rank: int, status: int | None) -> Diagnosis:
        beat = self.heartbeats.beats.get(local_rank)
        if beat and beat.error:
            failure = beat.error
        else:
            failure = read_failure(self.output.stderr_tail(local_rank), status, self.has_trained)
        return replace(
            failure,
            rank=self._rank_of(local_rank),
            host=self.host,
            log=self._log_of(local_rank),
            time=beat.time if beat else time.time(),
        )

    def _torchrun_failure(self, status: int) -> Diagnosis:
        signal_or_status = 128 - status if status > 128 else status
        failure = read_failure("\n".join(self.output.torchrun.tail), signal_or_status, trained=False)
        log = str(self.plan.paths.node_log(self.plan.topology.node_rank))
        return replace(failure, cause=f"torchrun: {failure.cause}", host=self.host, log=log)

    def _show_progress(self, last: bool = False) -> None:
        """On the bar, and to `fmlaunch status`."""
        beat = self.heartbeats.beats.get(0)
        if not beat:
            return
        if beat.phase == progress.TRAINING:
            self.has_trained = True
        if beat.phase == progress.PREPARING:
            self.bar.show("preparing data", beat.prepared or 0, 1)
        elif not last:
            self.bar.show(beat.phase, beat.step, beat.total, _figures(beat))
        if self.plan.topology.node_rank == 0 and (last or time.monotonic() - self.published_at > PUBLISH_S):
            self.published_at = time.monotonic()
            with contextlib.suppress(OSError):
                beat.write(self.plan.paths.progress, durable=False)


def _figures(beat: Heartbeat) -> str:
    figures = [f"step {beat.step}/{beat.total}" if beat.total else f"step {beat.step}"]
    if beat.loss is not None:
        figures.append(f"loss {beat.loss:.3f}")
    if beat.tokens_per_s:
        figures.append(f"{beat.tokens_per_s:,.0f} tokens/s")
    return "  ".join(figures)
