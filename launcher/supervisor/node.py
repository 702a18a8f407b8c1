"""The supervisor of one node: takes the lock, and runs attempts until the job's leader says it is over."""

import contextlib
import logging
import socket
import time
from collections.abc import Callable

from launcher.errors import EXIT_BAD_INPUT, EXIT_FAILED, FailureKind, InputError, LaunchError
from launcher.hardware.network import free_port
from launcher.launch.plan import LaunchPlan
from launcher.runs.checkpoints import list_checkpoints
from launcher.runs.events import Diagnosis, Ended, NextAction, RunEvent, RunState, Started, Submitted, read_events
from launcher.runs.heartbeat import Heartbeat
from launcher.runs.lease import already_running, node_lease
from launcher.runs.notify import notify
from launcher.runs.record import make_folders, record_launch, restore_record
from launcher.runs.stop import StopMonitor, StopReason
from launcher.storage import write_text
from launcher.supervisor.addresses import settle_addresses
from launcher.supervisor.attempt import run_attempt
from launcher.supervisor.coordinator import AbortReason, Follower, Leader, NodeReport, Verdict
from launcher.supervisor.diagnosis import lost_node
from launcher.supervisor.hooks import JobContext
from launcher.supervisor.restart import Decision, RestartPolicy, decide, has_made_progress, restarts_without_progress

logger = logging.getLogger(__name__)

JOB_LOG_TAIL_BYTES = 2**18
STILL_RUNNING = "running"
"""What the job's script finds in the outcome file if node 0 dies."""


def supervise(plan: LaunchPlan, context: JobContext, check: Callable[[], None] = lambda: None) -> int:
    """Runs this node's part of the job, and returns the exit status. It catches signals, so it needs the main thread.

    `check` raises if this node is unfit, which then fails the whole job.
    """
    make_folders(plan.paths)
    lease = node_lease(plan.paths.control, plan.topology.node_rank)
    if not lease.acquire(context.job, context.start):
        raise already_running(plan.run_id, lease.holder())
    stop = StopMonitor(plan.paths, file_is_fresh=context.scripted)
    try:
        with stop.catching_signals():
            unfit = None
            try:
                check()
                plan = settle_addresses(plan)
            except LaunchError as problem:
                unfit = problem
            role = _LeadingNode if plan.topology.node_rank == 0 else _FollowingNode
            return role(plan, context, stop, unfit).run()
    finally:
        lease.release()


class _Node:
    def __init__(self, plan: LaunchPlan, context: JobContext, stop: StopMonitor, unfit: LaunchError | None) -> None:
        self.plan = plan
        self.paths = plan.paths
        self.context = context
        self.stop = stop
        self.unfit = unfit
        self.policy = RestartPolicy(
            node_names=plan.topology.node_names,
            max_restarts=plan.recovery.max_restarts,
            always_resumes=plan.entry_point.is_bundled,
            can_requeue=context.can_requeue,
            port_is_given=plan.topology.rendezvous.port_is_given,
        )

    def attempt(self, abort_reason: Callable[[], AbortReason | None]) -> NodeReport:
        if not self.unfit:
            plan = self.plan
            restarts_data = plan.entry_point.is_bundled and plan.job.checkpoint.restart_data
            if restarts_data and has_made_progress(read_events(self.paths)):
                plan = plan.without_restart_data()
            return run_attempt(plan, self.stop, abort_reason)
        host = socket.gethostname()
        kind = FailureKind.INPUT if isinstance(self.unfit, InputError) else FailureKind.CHECK
        failure = Diagnosis(kind, self.unfit.message, self.unfit.hint, host=host, retry=False)
        return NodeReport(node=self.plan.topology.node_rank, host=host, failures=[failure])


class _FollowingNode(_Node):
    def run(self) -> int:
        follower = Follower(self.paths)
        while True:
            report = self.attempt(follower.abort_reason)
            verdict = follower.await_verdict(report, self.plan.recovery.save_timeout)
            if verdict is None:
                return self._end_alone(report)
            if verdict.status is not None:
                return verdict.status
            self.plan = self.plan.meeting_at(port=verdict.port)
            follower.open()

    def _end_alone(self, own: NodeReport) -> int:
        """With no leader to ask, this node answers only for itself."""
        others = [NodeReport(node=node, clean=True) for node in range(self.plan.topology.nnodes) if node != own.node]
        decision = decide(self.policy, [own, *others], self.stop.poll(), restarts_used=0)
        if decision.diagnosis:
            logger.info(decision.diagnosis.describe())
        return decision.exit_status


class _LeadingNode(_Node):
    """Node 0 also decides for all, and keeps the run's record."""

    def run(self) -> int:
        nnodes = self.plan.topology.nnodes
        leader = Leader(self.paths, nnodes)
        record_launch(self.paths, self.plan.requested, self.plan.report())
        self._tell_script(STILL_RUNNING)
        decision = self._account_for_lost_attempt()
        while decision is None or decision.next is NextAction.RESTART:
            leader.open()
            started = Started(
                job=self.context.job, host=socket.gethostname(), nnodes=nnodes, log_offset=self._job_log_size()
            )
            started.append_to(self.paths.events)
            reports = leader.gather(self.attempt(leader.abort_reason), self.plan.recovery.save_timeout)
            # The TERM with which a scheduler ends the survivors of a lost node is no request to stop.
            if self.context.scripted and len(reports) < nnodes and self.stop.poll() in (None, StopReason.TERM):
                leader.close(Verdict(status=EXIT_FAILED))
                return EXIT_FAILED  # Only the script can bring a node back. The next leader accounts for this.
            decision = self._conclude(reports, time.time())
            if decision.next is NextAction.RESTART:
                if decision.diagnosis and decision.diagnosis.kind is FailureKind.PORT:
                    self.plan = self.plan.meeting_at(port=free_port())
                leader.close(Verdict(status=None, port=self.plan.topology.rendezvous.port))
        self._tell_script(str(decision.next or decision.exit_status))
        leader.close(Verdict(status=decision.exit_status))
        return decision.exit_status

    def _conclude(self, reports: list[NodeReport], ended_at: float) -> Decision:
        """Decides what follows the attempt, and records and announces that."""
        job, events, stop = self.context.job, read_events(self.paths), self.stop.poll()
        if stop is StopReason.TERM and self.context.can_requeue and self.context.scheduler.is_being_preempted(job):
            stop = StopReason.USR1
        step = max(report.step for report in reports)
        progress = self._progress(step, events)
        restarts_used = restarts_without_progress(events, job, progress)
        decision = decide(self.policy, reports, stop, restarts_used)
        ended = Ended(
            time=ended_at,
            outcome=decision.outcome,
            next=decision.next,
            step=step,
            diagnosis=decision.diagnosis,
            job=job,
            progress=progress,
            stop=stop,
        )
        # A forgotten flag must not become what `resume` and `eval` go by.
        restored = decision.exit_status == EXIT_BAD_INPUT and restore_record(self.paths)
        with contextlib.suppress(OSError):  # A full disk must not hide the diagnosis that says so.
            ended.append_to(self.paths.events)
        if decision.diagnosis:
            logger.info(decision.diagnosis.describe())
        if restored:
            logger.info("The run keeps the settings that it last trained with.")
        if decision.next is NextAction.RESTART:
            logger.info(f"Restarting ({restarts_used + 1} of {self.policy.max_restarts} without progress).")
        notify(self.plan.recovery.on_event, self.paths, ended)
        return decision

    def _progress(self, step: int, events: list[RunEvent]) -> int:
        """Grows when work has been kept: the latest save, or the furthest step that another script has reported."""
        if self.plan.entry_point.is_bundled:
            return max((checkpoint.sequence for checkpoint in list_checkpoints(self.paths.checkpoints)), default=0)
        return max([step, *(event.progress for event in events if isinstance(event, Ended))])

    def _account_for_lost_attempt(self) -> Decision | None:
        """An attempt that began and never ended: its node died. Within one job that counts as a failure."""
        events = read_events(self.paths)
        last = next((event for event in reversed(events) if not isinstance(event, Submitted)), None)
        if not isinstance(last, Started):
            return None
        beat = Heartbeat.read(self.paths.progress)
        step = beat.step if beat else 0
        ended_at = max(last.time, beat.time) if beat else last.time
        job_end = self.context.scheduler.read_job_log(self._job_log_since(last.log_offset))
        is_same_job = last.job == self.context.job
        if is_same_job and not job_end.on_purpose:
            return self._conclude([NodeReport(node=0, step=step, failures=[lost_node(job_end.lost_host)])], ended_at)
        ended = Ended(
            time=ended_at,
            outcome=RunState.STOPPED if job_end.on_purpose else RunState.LOST,
            next=NextAction.REQUEUE if is_same_job else None,
            step=step,
            job=last.job,
            progress=self._progress(step, events),
        )
        ended.append_to(self.paths.events)
        if is_same_job:
            notify(self.plan.recovery.on_event, self.paths, ended)
        return None

    def _job_log_size(self) -> int:
        return self.paths.job_log.stat().st_size if self.paths.job_log.exists() else 0

    def _job_log_since(self, offset: int) -> str:
        try:
            with self.paths.job_log.open("rb") as log:
                log.seek(max(offset, self._job_log_size() - JOB_LOG_TAIL_BYTES))
                return log.read().decode(errors="replace")
        except OSError:
            return ""

    def _tell_script(self, word: str) -> None:
        if self.context.scripted:
            with contextlib.suppress(OSError):
                write_text(self.paths.outcome, word + "\n", durable=False)
