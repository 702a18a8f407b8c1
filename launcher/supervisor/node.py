"""The supervisor of one node: takes the lock, and runs attempts until the job's leader says it is over."""

import contextlib
import os
import socket
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

from launcher.console import say
from launcher.errors import EXIT_BAD_INPUT, EXIT_FAILED, InputError, LaunchError
from launcher.hardware.network import free_port
from launcher.launch.plan import LaunchPlan
from launcher.runs.events import Diagnosis
from launcher.runs.lease import already_running, node_lease
from launcher.runs.notify import notify
from launcher.runs.record import add_event, make_folders, read_events, record_launch, restore_record
from launcher.runs.signals import StopWatch
from launcher.schedulers import slurm
from launcher.storage import read_json, write_text
from launcher.supervisor import restart as policy
from launcher.supervisor.addresses import settle_addresses, with_endpoint
from launcher.supervisor.attempt import run_attempt
from launcher.supervisor.coordinator import Follower, Leader, Report, Verdict
from launcher.supervisor.restart import Decision


@dataclass(frozen=True)
class JobContext:
    job: str
    """Names one launch, across its restarts and requeues."""
    start: str | None = None
    """Differs between the lives of that launch, where the scheduler ends one before it starts the next."""
    scripted: bool = False
    """Whether our job script started this node. It reads the outcome file, and starts lost nodes again."""
    can_requeue: bool = False


def supervise(plan: LaunchPlan, context: JobContext, check: Callable[[], None] = lambda: None) -> int:
    """Returns the exit status. `check` raises if this node is unfit, which then fails the whole job."""
    make_folders(plan.paths)
    lease = node_lease(plan.paths.control, plan.node_rank)
    if not lease.acquire(job=context.job, **({"start": context.start} if context.start else {})):
        raise already_running(plan.run_id, lease.holder())
    stop = StopWatch(plan.paths, file_is_fresh=context.scripted)
    try:
        with stop.catching_signals():
            node = _Node(plan, context, stop, check)
            return node.lead() if plan.node_rank == 0 else node.follow()
    finally:
        lease.release()


class _Node:
    def __init__(self, plan: LaunchPlan, context: JobContext, stop: StopWatch, check: Callable[[], None]) -> None:
        self.plan, self.context, self.stop = plan, context, stop
        self.unfit: LaunchError | None = None
        try:
            check()
            self.plan = settle_addresses(plan)
        except LaunchError as problem:
            self.unfit = problem

    def follow(self) -> int:
        follower = Follower(self.plan.paths)
        while True:
            report = self._attempt(follower.abort_reason)
            verdict = follower.await_verdict(report, self.plan.settings.launch.save_timeout)
            if verdict is None:
                return self._end_alone(report)
            if verdict.status is not None:
                return verdict.status
            self._move_to(verdict.port)
            follower.open()

    def lead(self) -> int:
        plan, leader = self.plan, Leader(self.plan.paths, self.plan.nnodes)
        record_launch(plan.paths, plan.requested, plan.to_json())
        self._tell_script("running")
        decision = self._account_for_lost_attempt()
        while decision is None or decision.next == policy.RESTART:
            leader.open()
            place = {"host": socket.gethostname(), "nnodes": plan.nnodes, "log_offset": self._job_log_size()}
            add_event(plan.paths, "started", job=self.context.job, **place)
            reports = leader.gather(self._attempt(leader.abort_reason), plan.settings.launch.save_timeout)
            if self.context.scripted and len(reports) < plan.nnodes and self.stop.poll() in ("", "TERM"):
                leader.close(Verdict(EXIT_FAILED))
                return EXIT_FAILED  # Only the script can bring a node back. The next leader accounts for this.
            decision = self._conclude(reports, self.stop.poll())
            if decision.next == policy.RESTART:
                port = self._next_port(decision)
                leader.close(Verdict(None, port))
                self._move_to(port)
        self._tell_script(decision.next or str(decision.exit_status))
        leader.close(Verdict(decision.exit_status))
        return decision.exit_status

    def _attempt(self, abort_reason: Callable[[], str | None]) -> Report:
        if not self.unfit:
            return run_attempt(self.plan, self.stop, abort_reason)
        host, kind = socket.gethostname(), "input" if isinstance(self.unfit, InputError) else "check"
        failure = Diagnosis(kind, self.unfit.message, self.unfit.hint, host=host, retry=False)
        return Report(self.plan.node_rank, host, failures=[asdict(failure)])

    def _conclude(self, reports: list[Report], reason: str, at: float | None = None) -> Decision:
        plan, job, events = self.plan, self.context.job, read_events(self.plan.paths)
        step = max(report.step for report in reports)
        if reason == "TERM" and self.context.can_requeue and slurm.is_being_preempted(job):
            reason = "USR1"
        mark = policy.progress_mark(plan, step, events)
        used = policy.fruitless_restarts(events, job, mark)
        decision = policy.decide(plan, reports, reason, used, self.context.can_requeue)
        diagnosis = decision.diagnosis and asdict(decision.diagnosis)
        details = {"outcome": decision.outcome, "next": decision.next, "step": step, "diagnosis": diagnosis}
        with contextlib.suppress(OSError):  # A full disk must not hide the diagnosis that says so.
            add_event(plan.paths, "ended", **details, job=job, progress=mark, stop=reason, time=at or time.time())
        if decision.diagnosis:
            say(decision.diagnosis.describe())
        # A forgotten flag must not become what `resume` and `eval` go by.
        if decision.exit_status == EXIT_BAD_INPUT and restore_record(plan.paths):
            say("The run keeps the settings that it last trained with.")
        if decision.next == policy.RESTART:
            say(f"Restarting ({used + 1} of {plan.settings.launch.max_restarts} without progress).")
        notify(plan.settings.launch.on_event, plan.paths, details)
        return decision

    def _account_for_lost_attempt(self) -> Decision | None:
        """An attempt that began and never ended: its node died. Within one job that counts as a failure."""
        paths = self.plan.paths
        last = next((event for event in reversed(read_events(paths)) if event["event"] != "submitted"), None)
        if not last or last["event"] != "started":
            return None
        beat = read_json(paths.progress) or {}
        at = max(last["time"], beat.get("time", 0))
        on_purpose, host = slurm.last_words(self._job_log_since(last.get("log_offset", 0)))
        step, is_same_job = beat.get("step", 0), last["job"] == self.context.job
        if on_purpose or not is_same_job:
            ended = {"outcome": "stopped" if on_purpose else "lost", "next": policy.REQUEUE if is_same_job else None}
            mark = policy.progress_mark(self.plan, step, read_events(paths))
            add_event(paths, "ended", **ended, job=last["job"], step=step, progress=mark, time=at)
            notify(self.plan.settings.launch.on_event if is_same_job else "", paths, ended | {"step": step})
            return None
        return self._conclude(
            [Report(0, "", step=step, failures=[asdict(policy.lost_node(host))])], self.stop.poll(), at
        )

    def _job_log_size(self) -> int:
        return self.plan.paths.job_log.stat().st_size if self.plan.paths.job_log.exists() else 0

    def _job_log_since(self, offset: int) -> str:
        with contextlib.suppress(OSError), self.plan.paths.job_log.open("rb") as log:
            log.seek(max(offset, self._job_log_size() - 2**18))
            return log.read().decode(errors="replace")
        return ""

    def _end_alone(self, report: Report) -> int:
        reports = [
            report,
            *(Report(node, "", clean=True) for node in range(self.plan.nnodes) if node != report.node),
        ]
        decision = policy.decide(self.plan, reports, self.stop.poll(), 0, can_requeue=False)
        if decision.diagnosis:
            say(decision.diagnosis.describe())
        return decision.exit_status

    def _next_port(self, decision: Decision) -> int | None:
        taken = decision.diagnosis and decision.diagnosis.kind == "port"
        return free_port() if taken else self.plan.settings.launch.master_port

    def _move_to(self, port: int | None) -> None:
        if port and port != self.plan.settings.launch.master_port:
            self.plan = with_endpoint(self.plan, master_port=port)

    def _tell_script(self, word: str) -> None:
        if self.context.scripted:
            with contextlib.suppress(OSError):
                write_text(self.plan.paths.outcome, word + "\n", durable=False)


def own_job() -> JobContext:
    return JobContext(f"{socket.gethostname()}-{os.urandom(4).hex()}")
