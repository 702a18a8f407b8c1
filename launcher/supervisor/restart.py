"""What follows an attempt: the end, a restart or a requeue. Nothing here reads a file or a clock."""

import itertools
from dataclasses import dataclass, replace

from launcher.errors import FailureKind
from launcher.launch.command import shell_line
from launcher.runs.events import Diagnosis, Ended, NextAction, RunEvent, RunState, exit_status
from launcher.runs.stop import StopReason
from launcher.supervisor.coordinator import NodeReport
from launcher.supervisor.diagnosis import blame, blame_hang, lost_node

FAILED_SAVES = (FailureKind.DISK, FailureKind.SAVE, FailureKind.STORAGE)


@dataclass(frozen=True)
class RestartPolicy:
    node_names: list[str]
    """By node rank."""
    max_restarts: int
    """Without progress."""
    always_resumes: bool = False
    """Whether the entry point is sure to go on from its last save, as the bundled one does."""
    can_requeue: bool = False
    port_is_given: bool = False

    @property
    def max_requeues(self) -> int:
        """A run that is sure to resume goes on after a time limit even where restarts are turned off."""
        if not self.can_requeue:
            return 0
        return max(self.max_restarts, 1) if self.always_resumes else self.max_restarts


@dataclass(frozen=True)
class Decision:
    outcome: RunState
    next: NextAction | None = None
    diagnosis: Diagnosis | None = None

    @property
    def exit_status(self) -> int:
        return exit_status(self.outcome, self.diagnosis)


def decide(
    policy: RestartPolicy,
    reports: list[NodeReport],
    stop: StopReason | None,
    restarts_used: int,
    saved_step: int | None = None,
) -> Decision:
    """`reports` lacks the nodes that stayed silent. `restarts_used` counts those since the last progress.

    `saved_step` is that of the latest checkpoint, or 0. It is None where nothing is known of the run's saves.
    """
    requeues = stop is StopReason.USR1 and restarts_used < policy.max_requeues
    stopped = Decision(RunState.STOPPED, NextAction.REQUEUE if requeues else None)
    if all(report.clean for report in reports):
        return stopped if any(report.stopped for report in reports) else Decision(RunState.FINISHED)

    diagnosis = _with_flight_records(diagnose(reports, policy.node_names), reports)
    if stop:
        # Ranks that are told to stop often end untidily. That matters only if work was lost.
        step = max(report.step for report in reports)
        is_unsaved = saved_step is not None and step > saved_step
        if stop is StopReason.NOW or not (is_unsaved or diagnosis.kind in FAILED_SAVES):
            return stopped
        if is_unsaved:
            diagnosis = replace(diagnosis, cause=f"the stop did not save step {step}: {diagnosis.cause}")
        return Decision(RunState.FAILED, stopped.next if diagnosis.retry else None, diagnosis)
    would_recur = not diagnosis.retry or (diagnosis.kind is FailureKind.PORT and policy.port_is_given)
    # No rank starts before torchrun has its port, so another is tried even for a script that cannot resume.
    is_torchruns_port = diagnosis.kind is FailureKind.PORT and diagnosis.rank is None
    restarts = not would_recur and restarts_used < max(policy.max_restarts, int(is_torchruns_port))
    return Decision(RunState.FAILED, NextAction.RESTART if restarts else None, diagnosis)


def diagnose(reports: list[NodeReport], node_names: list[str]) -> Diagnosis:
    """The first cause, among all that the nodes saw."""
    earliest_first = sorted(reports, key=lambda report: report.since_step)
    failures = [failure for report in earliest_first for failure in report.failures]
    silent_nodes = sorted(set(range(len(node_names))) - {report.node for report in reports})
    if silent_nodes and all(failure.kind is FailureKind.NETWORK for failure in failures):
        return lost_node(node_names[silent_nodes[0]])
    stacks = [stack for report in reports for stack in report.stacks]
    silence = max(report.silence or 0 for report in reports)
    if silence and stacks:
        return blame_hang(stacks, silence)
    if failures:
        return blame(failures)
    return Diagnosis(FailureKind.UNKNOWN, "no rank left a reason.", "Read the logs.")


def _with_flight_records(diagnosis: Diagnosis, reports: list[NodeReport]) -> Diagnosis:
    folder = next((report.flight_records for report in reports if report.flight_records), "")
    if not folder:
        return diagnosis
    reading = shell_line(["torchfrtrace", folder])
    return replace(
        diagnosis, hint=f"{diagnosis.hint} NCCL's flight recorder has each rank's last collectives: {reading}"
    )


def restarts_without_progress(events: list[RunEvent], job: str, progress: int) -> int:
    """How often this launch has been restarted or requeued since its `Ended.progress` came to `progress`."""
    ends = [event for event in events if isinstance(event, Ended)]
    return sum(1 for end in ends if end.next and end.job == job and end.progress == progress)


def has_made_progress(events: list[RunEvent]) -> bool:
    """Whether the launch that is under way kept any work before it was restarted or requeued."""
    ends = [event for event in events if isinstance(event, Ended)]
    own = list(itertools.takewhile(lambda end: end.next, reversed(ends)))
    before = max((end.progress for end in ends[: len(ends) - len(own)]), default=0)
    return any(end.progress > before for end in own)
