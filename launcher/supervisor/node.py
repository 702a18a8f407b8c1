"""The supervisor of one node: takes the lock, and runs attempts until the job's leader says it is over."""

import contextlib
import logging
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from launcher import console, retry
from launcher.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_STOPPED, FailureKind, InputError, LaunchError
from launcher.hardware.network import free_port
from launcher.launch.plan import LaunchPlan
from launcher.retry import StorageError
from launcher.runs.checkpoints import list_checkpoints
from launcher.runs.events import (
    Diagnosis,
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
from launcher.runs.job_files import read_frozen_configs, write_if_different
from launcher.runs.lease import Fence, already_running, node_lease
from launcher.runs.notify import notify
from launcher.runs.record import make_folders, restore_record
from launcher.runs.stop import REASONS_WITH_NOTICE, SIGNAL_REASONS, StopMonitor, StopReason
from launcher.runs.weather import Weather
from launcher.storage import write_text
from launcher.supervisor.addresses import NoLeader, settle_addresses
from launcher.supervisor.attempt import run_attempt
from launcher.supervisor.bad_hosts import HARDWARE_FAULTS, is_bad, suspect_of, taken_out
from launcher.supervisor.coordinator import AbortReason, Follower, Leader, NodeReport, Verdict
from launcher.supervisor.diagnosis import lost_node
from launcher.supervisor.frozen_code import note_software, with_checked_snapshot
from launcher.supervisor.health import check_health
from launcher.supervisor.hooks import JobContext
from launcher.supervisor.presence import Roll
from launcher.supervisor.reserve import keep_reserve, release_reserve
from launcher.supervisor.restart import RestartPolicy, decide, has_made_progress, restarts_without_progress
from launcher.supervisor.time_limit import keep_time_limit
from launcher.supervisor.trackers import reporting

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
    stop = StopMonitor(plan.paths, file_is_fresh=context.scripted)
    with retry.patiently(), contextlib.ExitStack() as outlasting_lease:
        if not lease.acquire(context.job, context.start):
            raise already_running(plan.run_id, lease.holder())
        reasons = REASONS_WITH_NOTICE if context.scripted and plan.capabilities.gives_notice else SIGNAL_REASONS
        with stop.catching_signals(reasons), console.never_waiting(gives_up=lambda: stop.poll() is not None):
            try:
                if plan.capabilities.restarts_nodes and plan.topology.node_rank == 0:
                    keep_time_limit(plan, context.job, stop)
                unfit, configs = None, {}
                try:
                    configs = read_frozen_configs(
                        plan.paths, [plan.job.model.config_path, plan.job.data.dataset_config]
                    )
                    check()
                    plan = with_checked_snapshot(plan)
                    plan = settle_addresses(plan, stop)
                    if plan.recovery.allow_faults:
                        Weather(plan.paths.absolute().dealt_fault, plan.paths.work_dir, is_rank=False).begin()
                except NoLeader:
                    raise
                except LaunchError as problem:
                    unfit = problem
                outlasting_lease.enter_context(reporting(plan))
                role = _LeadingNode if plan.topology.node_rank == 0 else _FollowingNode
                return role(plan, context, stop, lease.fence, unfit, configs).run()
            finally:
                lease.release()


@dataclass(frozen=True)
class _End:
    """When an attempt ended, as the fields of `Ended`."""

    time: float
    seconds: float | None
    fs_time: float | None = None
    """None for now."""


class _Node:
    def __init__(
        self,
        plan: LaunchPlan,
        context: JobContext,
        stop: StopMonitor,
        fence: Fence,
        unfit: LaunchError | None,
        frozen_configs: dict[Path, str],
    ) -> None:
        assert stop.listing
        self.listing = stop.listing
        self.fence = fence
        self.plan = plan
        self.paths = plan.paths
        self.context = context
        self.stop = stop
        self.unfit = unfit
        self.frozen_configs = frozen_configs
        self.roll = Roll(plan.paths, stop.listing, context.roll)
        self.policy = RestartPolicy(
            node_names=plan.topology.node_names,
            max_restarts=plan.recovery.max_restarts,
            always_resumes=plan.entry_point.is_bundled,
            can_requeue=context.can_requeue,
            port_is_given=plan.topology.rendezvous.port_is_given,
        )

    def attempt(
        self, abort_reason: Callable[[], AbortReason | None], on_ranks_started: Callable[[], None] = lambda: None
    ) -> NodeReport:
        unfit = self.unfit
        try:
            if not unfit:
                check_health(self.plan)
                for path, text in self.frozen_configs.items():  # The ranks of every attempt read them again.
                    write_if_different(path, text)
        except LaunchError as problem:
            unfit = problem
        if unfit:
            return self._unfit_report(unfit)
        plan = self.plan
        restarts_data = plan.entry_point.is_bundled and plan.job.checkpoint.restart_data
        if restarts_data and has_made_progress(read_events(self.paths)):
            plan = plan.without_restart_data()
        report = run_attempt(plan, self.stop, self.fence, abort_reason, on_ranks_started)
        self.fence.check(now=True)
        return report

    def _scheduler_name(self, node: int) -> str:
        """Empty if the scheduler has not named the nodes."""
        allocation = self.plan.topology.nodes.allocation
        return allocation.hosts[node] if allocation and node < len(allocation.hosts) else ""

    def _unfit_report(self, unfit: LaunchError) -> NodeReport:
        host = socket.gethostname()
        if unfit.kind in HARDWARE_FAULTS or unfit.kind is FailureKind.DAMAGE or isinstance(unfit, StorageError):
            kind = unfit.kind
        else:
            kind = FailureKind.INPUT if isinstance(unfit, InputError) else FailureKind.CHECK
        failure = Diagnosis(kind, unfit.message, unfit.hint, host=host, retry=False)
        return NodeReport(node=self.plan.topology.node_rank, host=host, failures=[failure])


class _FollowingNode(_Node):
    def run(self) -> int:
        topology, first_plan = self.plan.topology, self.plan
        is_replaceable = self.plan.capabilities.restarts_nodes
        expects_leader = self.context.scripted or is_replaceable
        follower = Follower(self.paths, topology.nnodes, self.listing, expects_leader, self.roll)
        report = self._report_of_predecessor(follower) if is_replaceable else None
        self.roll.sign(topology.node_rank)
        while True:
            report = report or self.attempt(
                follower.abort_reason, lambda: self.roll.sign(topology.node_rank, follower.join())
            )
            verdict = self._await_verdict(follower, report)
            if verdict is None and is_replaceable and not (report.clean or self.stop.poll(now=True)):
                raise NoLeader("Node 0 is gone, and none has taken its place.", "This pod starts again.")
            if verdict is None:
                return self._end_alone(report)
            if verdict.status is not None:
                return verdict.status
            if is_replaceable and self.stop.poll():
                return EXIT_STOPPED  # That request was for the leader before. This node's next pod will not have it.
            self.plan, report = first_plan.meeting_at(port=verdict.port), None
            follower.open()

    def _report_of_predecessor(self, follower: Follower) -> NodeReport | None:
        """If this node replaces one whose attempt still goes on. The others might otherwise wait for it for long."""
        node = self.plan.topology.node_rank
        earlier = self.roll.presence(node)
        if not (earlier and follower.is_under_way(earlier.attempt)):
            return None
        return NodeReport(node=node, failures=[self.roll.diagnose(node, self._scheduler_name(node))])

    def _await_verdict(self, follower: Follower, report: NodeReport) -> Verdict | None:
        recovery = self.plan.recovery
        if not self.plan.capabilities.restarts_nodes:
            return follower.await_verdict(report, recovery.save_timeout)
        deadline = time.monotonic() + recovery.start_timeout
        return follower.await_verdict(
            report, recovery.save_timeout, lambda: time.monotonic() < deadline and not self.stop.poll()
        )

    def _end_alone(self, own: NodeReport) -> int:
        """With no leader to ask, this node answers only for itself."""
        others = [NodeReport(node=node, clean=True) for node in range(self.plan.topology.nnodes) if node != own.node]
        decision = decide(self.policy, [own, *others], self.stop.poll(now=True), restarts_used=0)
        if decision.diagnosis:
            logger.info(decision.diagnosis.describe())
        return decision.exit_status


class _LeadingNode(_Node):
    """Node 0 also decides for all, and keeps the run's record."""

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
