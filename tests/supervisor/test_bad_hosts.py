import pytest

from launcher.errors import FailureKind
from launcher.runs.events import Diagnosis, Ended, RunState
from launcher.supervisor.bad_hosts import is_bad, suspect_of
from launcher.supervisor.coordinator import NodeReport
from launcher.supervisor.restart import diagnose

NAMES = ["g0", "g1"]


def report(node, kind=None, **fields):
    failures = [Diagnosis(FailureKind(kind), "", rank=node, host=f"g{node}.site", **fields)] if kind else []
    return NodeReport(node=node, host=f"g{node}.site", failures=failures)


@pytest.mark.parametrize(
    ("reports", "suspect"),
    [
        ([report(0, "network"), report(1, "gpu_fault")], "g1"),
        ([report(0, "killed"), report(1, "network")], "g0"),
        ([report(0)], "g1"),
        ([report(0, "exception"), report(1, "exception")], None),
        ([report(0), report(1, "exception", retry=False)], None),
        ([report(0), report(1, "storage")], None),
        ([report(0), report(1, "gpu_memory")], None),
        ([report(0, "network"), report(1, "network")], None),
    ],
)
def test_whose_fault_a_failure_may_be(reports, suspect):
    assert suspect_of(diagnose(reports, NAMES), reports, NAMES) == suspect


def test_a_lone_node_is_suspected_only_of_a_hardware_fault():
    suspects = [suspect_of(one.failures[0], [one], ["g0"]) for one in (report(0, "killed"), report(0, "gpu_fault"))]
    assert suspects == [None, "g0"]


@pytest.mark.parametrize(
    ("kind", "earlier", "expected"),
    [
        ("gpu_fault", [], True),
        ("killed", ["g1"], False),
        ("killed", ["g0", "g1", "g1"], True),
        ("killed", ["g1", "g1", "g0"], False),
        ("killed", ["g1", None], False),
    ],
)
def test_when_a_suspect_is_bad(kind, earlier, expected):
    diagnosis = Diagnosis(FailureKind(kind), "")
    events = [Ended(outcome=RunState.FAILED, diagnosis=diagnosis, job="7", suspect=host) for host in earlier]
    assert is_bad("g1", diagnosis, events, "7") is expected
    assert is_bad("g1", diagnosis, events, "8") is (kind == "gpu_fault")


def test_the_first_failure_is_not_told_by_the_hosts_clocks():
    late = report(0, "exception", time=100.0).model_copy(update={"since_step": 5})
    early = report(1, "exception", time=190.0).model_copy(update={"since_step": 1})
    assert diagnose([late, early], NAMES).rank == 1
