"""When a host is to blame, rather than the job. Nothing here reads a file or a clock."""

from launcher.errors import FailureKind
from launcher.runs.events import Diagnosis, Ended, RunEvent
from launcher.supervisor.coordinator import NodeReport

HARDWARE_FAULTS = {FailureKind.GPU_FAULT, FailureKind.UNHEALTHY, FailureKind.TEMPORARY_FOLDER}
# A bad host looks like any of these. So does a bad script, but that mostly fails on all nodes alike.
SUSPICIOUS = {FailureKind.KILLED, FailureKind.HANG, FailureKind.NODE, FailureKind.EXCEPTION, FailureKind.EXIT}
FIRST_FAILURES_IN_A_ROW = 3


def suspect_of(diagnosis: Diagnosis, reports: list[NodeReport], node_names: list[str]) -> str | None:
    """The scheduler's name for the node that failed first, if the failure may be that node's fault."""
    # Several nodes may have one host's name, so the failure itself is looked for first.
    nodes = [report.node for report in reports if diagnosis in report.failures and report.host]
    nodes += [report.node for report in reports if report.host and report.host == diagnosis.host]
    name = node_names[nodes[0]] if nodes else diagnosis.host
    if name not in node_names:
        return None
    if name.startswith("node "):  # No scheduler has named the nodes.
        name = diagnosis.host or name
    if diagnosis.kind in HARDWARE_FAULTS:
        return name
    if len(node_names) == 1 or diagnosis.kind not in SUSPICIOUS or not diagnosis.retry:
        return None
    alike = [report for report in reports if any(failure.kind is diagnosis.kind for failure in report.failures)]
    return None if len(alike) > 1 else name


def is_bad(suspect: str, diagnosis: Diagnosis, events: list[RunEvent], job: str) -> bool:
    """`events` are those from before this failure."""
    if diagnosis.kind in HARDWARE_FAULTS:
        return True
    failures = [event for event in events if isinstance(event, Ended) and event.job == job and event.diagnosis]
    earlier = [event.suspect for event in failures[1 - FIRST_FAILURES_IN_A_ROW :]]
    return earlier == [suspect] * (FIRST_FAILURES_IN_A_ROW - 1)


def taken_out(events: list[RunEvent], job: str) -> list[str]:
    """The hosts that this launch no longer runs on."""
    ends = [event for event in events if isinstance(event, Ended) and event.job == job]
    return list(dict.fromkeys(end.suspect for end in ends if end.suspect and end.is_taken_out))
