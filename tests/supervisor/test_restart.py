from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.errors import FailureKind
from launcher.runs.events import Diagnosis, Ended, NextAction, RunState, Started
from launcher.runs.stop import StopReason
from launcher.supervisor.coordinator import NodeReport
from launcher.supervisor.diagnosis import RankStack
from launcher.supervisor.restart import RestartPolicy, decide, has_made_progress, restarts_without_progress

POLICY = RestartPolicy(["g0", "g1"], max_restarts=2, can_requeue=True)
DONE = NodeReport(node=0, clean=True)
SAVED = NodeReport(node=0, clean=True, stopped=True)


def failing(kind, node=1, retry=True):
    return NodeReport(node=node, failures=[Diagnosis(FailureKind(kind), "", rank=node, retry=retry)])


def both(report):
    return [report, report.model_copy(update={"node": 1})]


@pytest.mark.parametrize(
    ("reports", "stop", "used", "changes", "expected"),
    [
        (both(DONE), None, 0, {}, ("finished", None, 0)),
        (both(DONE), "USR1", 0, {}, ("finished", None, 0)),
        (both(SAVED), "user", 0, {}, ("stopped", None, 75)),
        (both(SAVED), "TERM", 0, {}, ("stopped", None, 75)),
        (both(SAVED), "USR1", 1, {}, ("stopped", "requeue", 75)),
        (both(SAVED), "USR1", 2, {}, ("stopped", None, 75)),
        (both(SAVED), "USR1", 0, {"can_requeue": False}, ("stopped", None, 75)),
        (both(SAVED), "USR1", 0, {"max_restarts": 0}, ("stopped", None, 75)),
        (both(SAVED), "USR1", 0, {"max_restarts": 0, "always_resumes": True}, ("stopped", "requeue", 75)),
        (both(SAVED), "USR1", 1, {"max_restarts": 0, "always_resumes": True}, ("stopped", None, 75)),
        ([DONE, failing("killed")], None, 1, {}, ("failed", "restart", 1)),
        ([DONE, failing("killed")], None, 2, {}, ("failed", None, 1)),
        ([DONE, failing("killed")], "now", 0, {}, ("stopped", None, 75)),
        ([SAVED, failing("disk", retry=False)], "user", 0, {}, ("failed", None, 1)),
        ([DONE, failing("input", retry=False)], None, 0, {}, ("failed", None, 2)),
        ([DONE, failing("port")], None, 0, {}, ("failed", "restart", 1)),
        ([DONE, failing("port")], None, 0, {"port_is_given": True}, ("failed", None, 1)),
    ],
)
def test_what_follows_an_attempt(reports, stop, used, changes, expected):
    decision = decide(replace(POLICY, **changes), reports, stop and StopReason(stop), used)
    assert (decision.outcome, decision.next, decision.exit_status) == expected


HUNG = NodeReport(node=0, silence=600, stacks=[RankStack(0, "g0", "", [])])


@pytest.mark.parametrize(
    ("reports", "kind", "who"),
    [
        ([failing("network", node=0), failing("killed")], "killed", (1, "")),
        ([failing("network", node=0)], "node", (None, "g1")),
        ([failing("exception", node=0)], "exception", (0, "")),
        ([HUNG, failing("network")], "hang", (0, "g0")),
        (both(NodeReport(node=0)), "unknown", (None, "")),
    ],
)
def test_the_first_cause_is_named(reports, kind, who):
    diagnosis = decide(POLICY, reports, None, 0).diagnosis
    assert (diagnosis.kind, (diagnosis.rank, diagnosis.host)) == (kind, who)


any_report = st.sampled_from([DONE, SAVED, HUNG, NodeReport(node=0), *(failing(kind) for kind in FailureKind)])


@given(st.lists(any_report, min_size=2, max_size=2), st.none() | st.sampled_from(StopReason), st.integers(0, 3))
def test_only_clean_nodes_finish_a_run_and_nothing_goes_on_without_limit_or_against_the_user(reports, stop, used):
    decision = decide(POLICY, reports, stop, used)
    assert (decision.exit_status == 0) == all(report == DONE for report in reports)
    assert (decision.diagnosis is not None) == (decision.outcome is RunState.FAILED)
    if used >= POLICY.max_restarts or stop in (StopReason.USER, StopReason.NOW, StopReason.INT):
        assert decision.next is None


def test_restarts_count_within_one_launch_and_since_its_last_progress():
    def restart(job, progress):
        return Ended(outcome=RunState.FAILED, next=NextAction.RESTART, job=job, progress=progress)

    events = [restart("old", 5), restart("j", 4), Started(job="j", host="", nnodes=1), restart("j", 5), restart("j", 5)]
    assert [restarts_without_progress(events, "j", progress) for progress in (5, 6)] == [2, 0]


@pytest.mark.parametrize(
    ("ends", "expected"),
    [
        ([], False),
        ([(3, None)], False),
        ([(3, None), (3, NextAction.RESTART)], False),
        ([(3, None), (0, None), (3, NextAction.RESTART)], False),
        ([(3, None), (4, NextAction.REQUEUE), (4, NextAction.RESTART)], True),
        ([(3, None), (4, NextAction.RESTART), (5, None)], False),
    ],
)
def test_progress_counts_only_within_the_launch_that_is_under_way(ends, expected):
    events = [Ended(outcome=RunState.FAILED, progress=progress, next=action) for progress, action in ends]
    assert has_made_progress([*events, Started(job="a", host="g0", nnodes=1)]) is expected


@pytest.mark.parametrize(
    ("stop", "saved_step", "expected"),
    [
        ("user", 30, ("failed", None)),
        ("USR1", 30, ("failed", "requeue")),
        ("user", 37, ("stopped", None)),
        ("now", 30, ("stopped", None)),
        ("user", None, ("stopped", None)),
    ],
)
def test_a_stop_that_lost_steps_is_a_failure(stop, saved_step, expected):
    reports = [DONE, failing("killed").model_copy(update={"step": 37})]
    decision = decide(POLICY, reports, StopReason(stop), 0, saved_step)
    assert (decision.outcome, decision.next) == expected
