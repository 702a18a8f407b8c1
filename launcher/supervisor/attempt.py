"""One life of torchrun on this node, watched until it ends."""

import math
import re
import signal
import socket
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from launcher.console import ProgressBar
from launcher.errors import FailureKind, LaunchError
from launcher.launch.plan import LaunchPlan
from launcher.runs.control import Pacer
from launcher.runs.events import Diagnosis
from launcher.runs.heartbeat import Heartbeat, Phase
from launcher.runs.lease import Fence
from launcher.runs.notify import notify_of_alert
from launcher.runs.stop import StopMonitor, StopReason
from launcher.supervisor.coordinator import AbortReason, NodeReport
from launcher.supervisor.diagnosis import RankStack, main_thread_frames, read_failure
from launcher.supervisor.faults import FaultDealer
from launcher.supervisor.flight_recorder import FlightRecorder
from launcher.supervisor.frozen_code import snapshot_variables
from launcher.supervisor.health import check_temporary_folder
from launcher.supervisor.heartbeats import Heartbeats
from launcher.supervisor.metrics_relay import MetricsRelay
from launcher.supervisor.output import Output
from launcher.supervisor.torchrun import Torchrun

TICK_S = 0.1
# Seconds between two updates of progress.json: at first, and in the long run.
FIRST_PUBLISH_S, PUBLISH_S = 1, 10
PUBLISH_BURST = 4
EXIT_STATUS_WAIT_S = 1
FRAMES_KEPT = 6
VAGUE = (FailureKind.KILLED, FailureKind.EXIT, FailureKind.DISK)
NOTHING_TO_SAVE = {Phase.STARTING, Phase.PREPARING}
FORWARDED_SIGNALS = {StopReason.USR1: signal.SIGUSR1, StopReason.INT: signal.SIGINT}
TORCHRUN_FAILURE = re.compile(r"failed \(exitcode: (?P<status>-?\d+)\) local_rank: (?P<local_rank>\d+)")


def run_attempt(
    plan: LaunchPlan,
    stop: StopMonitor,
    fence: Fence,
    abort_reason: Callable[[], AbortReason | None],
    on_ranks_started: Callable[[], None],
) -> NodeReport:
    """Leaves no process behind. `abort_reason` says whether another node has ended the attempt.

    Raises LeaseLostError if another launch has taken the node over.
    """
    # Heartbeats and raw output stay on the node, off the shared file system.
    with tempfile.TemporaryDirectory(prefix="fmlaunch-", ignore_cleanup_errors=True) as scratch:
        return _Attempt(plan, Path(scratch), fence).watch(stop, abort_reason, on_ranks_started)


class _Attempt:
    def __init__(self, plan: LaunchPlan, scratch: Path, fence: Fence) -> None:
        self.fence = fence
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
        self.published: Heartbeat | None = None
        self.publishing = Pacer(PUBLISH_S, PUBLISH_BURST)
        self.alerts_passed_on = 0
        self.faults = FaultDealer(plan, self.heartbeats) if plan.recovery.allow_faults else None
        variables = self.output.variables | (fence.claim.variables if fence.claim else {})
        variables |= self.faults.variables if self.faults else {}
        self.flight_recorder = FlightRecorder(plan, scratch)
        self.metrics = MetricsRelay(plan, scratch, self.output)
        variables |= self.flight_recorder.variables | self.metrics.variables | snapshot_variables(plan)
        self.torchrun = Torchrun(plan, scratch, self.output.torchrun_path, variables)

    def watch(
        self, stop: StopMonitor, abort_reason: Callable[[], AbortReason | None], on_ranks_started: Callable[[], None]
    ) -> NodeReport:
        status, has_ranks = None, False
        try:
            while status is None and self._may_go_on(stop.poll(), abort_reason()):
                if self.output.ranks and not has_ranks:
                    has_ranks = True
                    on_ranks_started()
                status = self.torchrun.wait(TICK_S)
            since_step = self.heartbeats.since_step()
        finally:
            self.torchrun.end()
            self.bar.close()
            self.heartbeats.refresh()
            has_lease = not self.fence.is_lost(now=True)
            self.output.close(keeps_logs=has_lease)
            if has_lease:
                self.metrics.pump(now=True)
                self._show_progress(last=True)
        beats = self.heartbeats.beats.values()
        # A script that never reports cannot say whether it stopped early, so having been told to counts.
        stopped = any(beat.stopped for beat in beats) if beats else self.stop_deadline is not None
        return NodeReport(
            since_step=since_step,
            node=self.plan.topology.node_rank,
            host=self.host,
            clean=status == 0,
            stopped=stopped,
            step=max((beat.step for beat in beats), default=0),
            failures=[] if status == 0 else self._with_true_cause(self._failures(status)),
            silence=self.silence,
            stacks=self.stacks,
            flight_records=self.flight_recorder.keep() if has_lease else "",
        )

    def _may_go_on(self, stop: StopReason | None, abort: AbortReason | None) -> bool:
        """One look at the ranks."""
        self.fence.check()
        self.output.pump()
        # Should this node die, the steps before a save would never be reported again.
        self.metrics.pump(now=Phase.SAVING in self.heartbeats.phases())
        self.heartbeats.refresh()
        self._show_progress()
        if self.faults:
            self.faults.deal()
        self.failed_ranks = self.heartbeats.failed_ranks()
        if self.failed_ranks:
            self._await_exit_statuses()
            return False
        self.silence = self.heartbeats.silence()
        if self.silence or abort is AbortReason.HANG:
            self._collect_stacks()
            self.flight_recorder.dump()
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
        self.heartbeats.ask_to_stop()
        if reports:
            self.stop_deadline = math.inf  # They are watched for hangs, and may take as long as their save does.
            return True
        self.stop_deadline = time.monotonic() + self.plan.recovery.stop_grace
        if reason is StopReason.INT and self.plan.capabilities.queues:
            reason = StopReason.TERM  # There the ranks ignore INT.
        return self.torchrun.signal_workers(FORWARDED_SIGNALS.get(reason, signal.SIGTERM))

    def _await_exit_statuses(self) -> None:
        """Only torchrun knows how a rank died, and it says so once the others are gone."""
        if all(self.heartbeats.beats[rank].phase is Phase.FAILED for rank in self.failed_ranks):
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
            self.output.add_to_log(local_rank, f"No progress. Python stacks of rank {rank}:\n{dump or 'no answer'}\n")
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
        raised = {local_rank for local_rank, beat in beats.items() if beat.phase is Phase.FAILED}
        # Once we have killed the survivors, torchrun lists those as failed too.
        failed = raised | set(self.failed_ranks or statuses)
        is_torchruns_own = status is not None and not statuses and not raised and (status > 128 or not failed)
        if status is not None and is_torchruns_own:
            return [self._torchrun_failure(status)]
        in_order = self.heartbeats.last_heard_first(failed)
        return [self._rank_failure(local_rank, statuses.get(local_rank)) for local_rank in in_order]

    def _with_true_cause(self, failures: list[Diagnosis]) -> list[Diagnosis]:
        """With no room in the temporary folder, a rank cannot say why it ends, nor even that it is alive."""
        is_unexplained = bool(self.silence) or any(failure.kind in VAGUE for failure in failures)
        try:
            if is_unexplained:
                check_temporary_folder()
        except LaunchError as full:
            self.silence = None
            return [replace(Diagnosis.of(full), host=self.host)]
        return failures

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
        if beat.phase is Phase.TRAINING:
            self.has_trained = True
        if beat.phase is Phase.PREPARING and not last:
            self.bar.show("preparing data", beat.prepared or 0, 1)
        elif not last:
            self.bar.show(beat.phase, beat.step, beat.total, _figures(beat))
        for alert in beat.alerts or []:
            if alert.number > self.alerts_passed_on:
                self.alerts_passed_on = alert.number
                notify_of_alert(self.plan.recovery.on_event, self.plan.paths, alert)
        if self.plan.topology.node_rank == 0 and beat is not self.published:
            is_due = time.monotonic() - self.published_at > FIRST_PUBLISH_S
            if last or (is_due and self.publishing.allows()):
                self.published, self.published_at = beat, time.monotonic()
                beat.post(self.plan.paths.progress)


def _figures(beat: Heartbeat) -> str:
    figures = [f"step {beat.step}/{beat.total}" if beat.total else f"step {beat.step}"]
    if beat.loss is not None:
        figures.append(f"loss {beat.loss:.3f}")
    if beat.tokens_per_s:
        figures.append(f"{beat.tokens_per_s:,.0f} tokens/s")
    return "  ".join(figures)
