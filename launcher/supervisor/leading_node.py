"""Node 0: it decides for all what follows each attempt, and keeps the run's record."""

import contextlib
import logging
import socket
import time
from dataclasses import dataclass

from launcher import retry
from launcher.errors import EXIT_BAD_INPUT, EXIT_FAILED, FailureKind, LaunchError
from launcher.hardware.network import free_port
from launcher.retry import StorageError
from launcher.runs.checkpoints import list_checkpoints
from launcher.runs.events import (
    Ended,
    NextAction,
    RunEvent,
    RunState,
    Started,
    Submitted,
    exit_status,
    read_events,
)
from launcher.runs.heartbeat import Heartbeat, last_sign_of_life
from launcher.runs.notify import notify
from launcher.runs.record import restore_record
from launcher.runs.stop import StopReason
from launcher.storage import write_text
from launcher.supervisor.bad_hosts import is_bad, suspect_of, taken_out
from launcher.supervisor.coordinator import Leader, NodeReport, Verdict
from launcher.supervisor.diagnosis import lost_node
from launcher.supervisor.frozen_code import note_software
from launcher.supervisor.node import Node
from launcher.supervisor.reserve import keep_reserve, release_reserve
from launcher.supervisor.restart import decide, restarts_without_progress

logger = logging.getLogger(__name__)

JOB_LOG_TAIL_BYTES = 2**18
STILL_RUNNING = "running"
"""What the job's script finds in the outcome file if node 0 dies."""


@dataclass(frozen=True)
class _End:
    """When an attempt ended, as the fields of `Ended`."""

    time: float
    seconds: float | None
    fs_time: float | None = None
    """None for now."""


class LeadingNode(Node):
    def run(self) -> int:
        nnodes = self.plan.topology.nnodes
        leader = Leader(self.paths, nnodes, self.listing, self.roll)
        self.stop.remove_old_request()
        self.plan.record()
        self._tell_script(STILL_RUNNING)
        ended, needs_nodes = self._account_for_lost_attempt(), False
        while ended is None or (ended.next is NextAction.RESTART and not (ended.is_taken_out or needs_nodes)):
            leader.open()
            began = time.monotonic()
            started = Started(
                job=self.context.job,
                host=socket.gethostname(),
                nnodes=nnodes,
                log_offset=self._job_log_size(),
                software=note_software(self.plan),
            )
            started.append_to(self.paths.events)
            keep_reserve(self.paths)
            own = self.attempt(leader.abort_reason)
            release_reserve(self.paths)
            reports = leader.gather(own, self.plan.recovery.save_timeout)
            needs_nodes = self.context.scripted and len(reports) < nnodes  # Only the script can bring one back.
            if not self.context.scheduler.capabilities.ends_survivors:
                reports = self._with_losses(reports)
            # The TERM with which a scheduler ends the survivors of a lost node is no request to stop.
            elif needs_nodes and self.stop.poll(now=True) in (None, StopReason.TERM):
                leader.close(Verdict(status=EXIT_FAILED))
                return EXIT_FAILED  # The next leader accounts for this.
            ended = self._conclude(reports, _End(time.time(), time.monotonic() - began))
            if ended.next is NextAction.RESTART and not (ended.is_taken_out or needs_nodes):
                if ended.diagnosis and ended.diagnosis.kind is FailureKind.PORT:
                    self.plan = self.plan.meeting_at(port=free_port())
                leader.close(Verdict(status=None, port=self.plan.topology.rendezvous.port))
        status = exit_status(ended.outcome, ended.diagnosis)
        # A restart on other hosts is for the script or the head to make, as after a lost node.
        self._tell_script(STILL_RUNNING if ended.next is NextAction.RESTART else str(ended.next or status))
        leader.close(Verdict(status=status))
        return status

    def _with_losses(self, reports: list[NodeReport]) -> list[NodeReport]:
        """With a report in the place of the first node that is gone; or, if none is, of the first that is silent."""
        missing = set(range(self.plan.topology.nnodes)) - {report.node for report in reports}
        gone = missing & self.roll.gone()
        # A node may be silent only because it is slow to end its ranks, after a failure that has another cause.
        is_explained = any(one.kind is not FailureKind.NETWORK for report in reports for one in report.failures)
        if not missing or (is_explained and not gone):
            return reports
        node = min(gone or missing)
        return [NodeReport(node=node, failures=[self.roll.diagnose(node, self._scheduler_name(node))]), *reports]

    def _conclude(self, reports: list[NodeReport], end: _End) -> Ended:
        """Decides what follows the attempt, and records and announces that."""
        job, events, stop = self.context.job, read_events(self.paths), self.stop.poll(now=True)
        if stop is StopReason.TERM and self.context.can_requeue and self.context.scheduler.is_being_preempted(job):
            stop = StopReason.USR1
        if stop is StopReason.TERM and any(one.kind is FailureKind.SCRIPT for one in reports[0].failures):
            stop = None  # The scheduler is ending the job because of that node.
        step = max(report.step for report in reports)
        progress, saved_step = self._progress(step, events)
        restarts_used = restarts_without_progress(events, job, progress)
        decision = decide(self.policy, reports, stop, restarts_used, saved_step)
        ended = Ended(
            time=end.time,
            fs_time=end.fs_time,
            seconds=end.seconds,
            outcome=decision.outcome,
            next=decision.next,
            step=step,
            diagnosis=decision.diagnosis,
            job=job,
            progress=progress,
            stop=stop,
        )
        self.fence.check(now=True)
        may_move = not stop and restarts_used < self.policy.max_restarts
        ended = self._with_host_judged(ended, reports, events, may_move)
        restored = False
        try:
            # A forgotten flag must not become what `resume` and `eval` go by.
            restored = decision.exit_status == EXIT_BAD_INPUT and restore_record(self.paths)
            ended.append_to(self.paths.events)
        except (OSError, StorageError) as error:  # That must not hide the diagnosis, which may say why.
            logger.warning(f"the attempt's end is not recorded: {error}")
        if ended.diagnosis:
            logger.info(ended.diagnosis.describe())
        if restored:
            logger.info("The run keeps the settings that it last trained with.")
        if ended.is_taken_out:
            logger.info(f"Going on without {ended.suspect}.")
        elif ended.next is NextAction.RESTART:
            logger.info(f"Restarting ({restarts_used + 1} of {max(1, self.policy.max_restarts)} without progress).")
        notify(self.plan.recovery.on_event, self.paths, ended)
        return ended

    def _with_host_judged(
        self, ended: Ended, reports: list[NodeReport], events: list[RunEvent], may_move: bool
    ) -> Ended:
        """If the failure shows a host to be bad, the job moves, where its scheduler has another."""
        context, diagnosis = self.context, ended.diagnosis
        suspect = suspect_of(diagnosis, reports, self.policy.node_names) if diagnosis else None
        if not (diagnosis and suspect) or self.plan.recovery.allow_faults:
            return ended
        ended = ended.model_copy(
            update={"suspect": suspect, "is_bad_host": is_bad(suspect, diagnosis, events, context.job)}
        )
        can_move = may_move and context.scripted and (context.can_requeue or not context.scheduler.capabilities.queues)
        if ended.is_bad_host and can_move:
            with contextlib.suppress(OSError, LaunchError):
                hosts = [*taken_out(events, context.job), suspect]
                if next := context.scheduler.replace_hosts(self.plan, context.job, hosts):
                    return ended.model_copy(update={"next": next, "is_taken_out": True})
        return ended

    def _progress(self, step: int, events: list[RunEvent]) -> tuple[int, int | None]:
        """`Ended.progress`: the latest save, or the furthest step that another script has reported.

        And the step of that save, where the saves are known.
        """
        earlier = max((event.progress for event in events if isinstance(event, Ended)), default=0)
        if not self.plan.entry_point.is_bundled:
            return max(step, earlier), None
        try:
            latest = list_checkpoints(self.paths.checkpoints)[:1]
        except StorageError:
            return earlier, None
        saved_step = latest[0].step if latest else 0
        return latest[0].sequence if latest else 0, saved_step if self.plan.job.checkpoint.save else None

    def _account_for_lost_attempt(self) -> Ended | None:
        """An attempt that began and never ended: its node died. Within one job that counts as a failure."""
        events = read_events(self.paths)
        last = next((event for event in reversed(events) if not isinstance(event, Submitted)), None)
        if not isinstance(last, Started):
            return None
        beat = Heartbeat.peek(self.paths.progress)
        step = beat.step if beat else 0
        end = self._last_sign_of_life(last, beat)
        job_end = self.context.scheduler.read_job_log(self._job_log_since(last.log_offset))
        is_same_job = last.job == self.context.job
        if is_same_job and not job_end.on_purpose:
            # Where the survivors are left to run on, a leader that was alive would have recorded the end.
            ends_survivors = self.context.scheduler.capabilities.ends_survivors
            lost_host = job_end.lost_host or self.context.lost_host
            host = lost_host if ends_survivors else self._scheduler_name(0) or last.host
            failure = lost_node(host, job_end.out_of_memory)
            return self._conclude([NodeReport(node=0, step=step, failures=[failure])], end)
        ended = Ended(
            time=end.time,
            fs_time=end.fs_time,
            seconds=end.seconds,
            outcome=RunState.STOPPED if job_end.on_purpose else RunState.LOST,
            next=NextAction.REQUEUE if is_same_job else None,
            step=step,
            job=last.job,
            progress=self._progress(step, events)[0],
        )
        ended.append_to(self.paths.events)
        if is_same_job:
            notify(self.plan.recovery.on_event, self.paths, ended)
        return None

    def _last_sign_of_life(self, started: Started, beat: Heartbeat | None) -> _End:
        if started.fs_time is None:
            return _End(max(started.time, beat.time) if beat else started.time, None)
        # Not by the beat's own time: it may be of an earlier attempt, on another host.
        seconds = max(0.0, last_sign_of_life(self.paths) - started.fs_time)
        return _End(started.time + seconds, seconds, started.fs_time + seconds)

    def _job_log_size(self) -> int:
        try:
            return self.paths.job_log.stat().st_size
        except OSError:
            return 0

    def _job_log_since(self, offset: int) -> str:
        try:
            with self.paths.job_log.open("rb") as log:
                log.seek(max(offset, self._job_log_size() - JOB_LOG_TAIL_BYTES))
                return log.read().decode(errors="replace")
        except OSError:
            return ""

    def _tell_script(self, word: str) -> None:
        if self.context.scripted:
            outcome = self.paths.outcome
            with contextlib.suppress(OSError, StorageError):
                retry.retrying(lambda: write_text(outcome, word + "\n", durable=False), f"write {outcome}")
