"""What follows an attempt: the end, a restart or a requeue."""

from dataclasses import dataclass

from launcher.launch.plan import LaunchPlan
from launcher.runs.checkpoints import list_checkpoints
from launcher.runs.events import Diagnosis, exit_status
from launcher.storage import Json
from launcher.supervisor.coordinator import Report
from launcher.supervisor.diagnosis import blame, blame_hang

RESTART, REQUEUE = "restart", "requeue"


@dataclass(frozen=True)
class Decision:
    outcome: str
    """finished, stopped or failed."""
    next: str | None = None
    diagnosis: Diagnosis | None = None

    @property
    def exit_status(self) -> int:
        return exit_status(self.outcome, self.diagnosis)


def progress_mark(plan: LaunchPlan, step: int, events: list[Json]) -> int:
    """Grows when work has been kept: the latest save, or the furthest step that another script has reported."""
    if plan.settings.bundled:
        return max((checkpoint.sequence for checkpoint in list_checkpoints(plan.paths.checkpoints)), default=0)
    return max([step, *(event.get("progress", 0) for event in events)])


def fruitless_restarts(events: list[Json], job: str, mark: int) -> int:
    return sum(event.get("job") == job and bool(event.get("next")) and event["progress"] == mark for event in events)


def diagnose(reports: list[Report], hosts: list[str]) -> Diagnosis:
    failures = [Diagnosis(**failure) for report in reports for failure in report.failures]
    stacks = [stack for report in reports for stack in report.stacks]
    silence = max(report.silence or 0 for report in reports)
    silent = sorted(set(range(len(hosts))) - {report.node for report in reports})
    if silent and all(failure.kind == "network" for failure in failures):
        return lost_node(hosts[silent[0]])
    if silence and stacks:
        return blame_hang(stacks, silence)
    return blame(failures) if failures else Diagnosis("unknown", "no rank left a reason.", "Read the logs.")


def lost_node(host: str = "") -> Diagnosis:
    cause = "the node, or its supervisor, vanished." if host else "a node, or its supervisor, vanished."
    return Diagnosis("node", cause, "If it recurs on one host, leave that host out.", host=host)


def decide(plan: LaunchPlan, reports: list[Report], stop_reason: str, used: int, can_requeue: bool) -> Decision:
    """`used` counts the restarts since the last progress."""
    allowed = plan.settings.launch.max_restarts
    clean = all(report.clean for report in reports)
    stopped = any(report.stopped for report in reports)
    if clean and not stopped:
        return Decision("finished")
    hosts = plan.allocation.hosts if plan.allocation and len(plan.allocation.hosts) == plan.nnodes else []
    diagnosis = None if clean else diagnose(reports, hosts or [f"node {n}" for n in range(plan.nnodes)])
    if (clean or stop_reason) and not (diagnosis and diagnosis.kind == "disk"):
        # The bundled entry point always resumes, so it goes on after a time limit even with no restarts.
        requeue = can_requeue and stop_reason == "USR1" and used < max(allowed, plan.settings.bundled)
        return Decision("stopped", REQUEUE if requeue else None)
    assert diagnosis
    retry = diagnosis.retry and not (diagnosis.kind == "port" and plan.settings.chosen("master_port"))
    return Decision("failed", RESTART if retry and used < allowed else None, diagnosis)
