"""The leader and its followers, as threads over a real folder."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from launcher.runs import control
from launcher.runs.control import ControlListing
from launcher.runs.lease import node_lease
from launcher.runs.paths import RunPaths
from launcher.supervisor import coordinator
from launcher.supervisor.coordinator import AbortReason, Follower, Leader, NodeReport, Verdict
from tests.support.processes import wait_for

PATHS = RunPaths("data", "run")
PATIENCE = 60


@pytest.fixture(autouse=True)
def leases(empty_folder, monkeypatch):
    monkeypatch.setattr(control, "CALM_POLL_S", 0)
    monkeypatch.setattr(coordinator, "LEASE_LOOK_S", 0)
    monkeypatch.setattr(coordinator, "LEASE_GRACE_S", 0)
    leases = [node_lease(PATHS.control, node) for node in range(3)]
    assert all(lease.acquire() for lease in leases)
    yield leases
    for lease in leases:
        lease.release()


@pytest.fixture
def threads():
    with ThreadPoolExecutor(2) as pool:
        yield pool


def follower_of():
    return Follower(PATHS, 3, ControlListing(PATHS.control))


def opened(nnodes):
    leader = Leader(PATHS, nnodes, ControlListing(PATHS.control))
    leader.open()
    return leader


@pytest.mark.parametrize(("silence", "reason"), [(None, AbortReason.CRASH), (600, AbortReason.HANG)])
def test_one_nodes_failure_ends_the_attempt_on_all_and_they_get_one_verdict(threads, silence, reason):
    leader, failed, well = opened(3), follower_of(), follower_of()
    assert leader.abort_reason() is well.abort_reason() is None
    verdicts = [threads.submit(failed.await_verdict, NodeReport(node=2, silence=silence), PATIENCE)]
    assert wait_for(leader.abort_reason) is well.abort_reason() is reason
    verdicts.append(threads.submit(well.await_verdict, NodeReport(node=1), PATIENCE))
    assert [report.node for report in leader.gather(NodeReport(node=0), PATIENCE)] == [0, 1, 2]
    leader.close(Verdict(status=None, port=7))
    assert [verdict.result(PATIENCE) for verdict in verdicts] == [Verdict(status=None, port=7)] * 2

    well.open()
    assert well.abort_reason() is None  # The board still shows the attempt that is over.
    leader.open()
    assert leader.abort_reason() is well.abort_reason() is None


def test_a_node_that_finishes_early_does_not_end_the_others(threads):
    leader, follower = opened(2), follower_of()
    verdict = threads.submit(follower.await_verdict, NodeReport(node=1, clean=True, step=9), PATIENCE)
    reports = leader.gather(NodeReport(node=0, clean=True), PATIENCE)
    assert (leader.abort_reason(), [report.step for report in reports]) == (None, [0, 9])
    leader.close(Verdict(status=0))
    assert verdict.result(PATIENCE).status == 0


def test_a_follower_that_missed_the_verdict_restarts_on_the_leaders_new_port():
    leader, follower = opened(2), follower_of()
    follower.abort_reason()
    leader.close(Verdict(status=None, port=7))
    leader.open()
    assert follower.await_verdict(NodeReport(node=1), PATIENCE) == Verdict(status=None, port=7)


def test_the_end_of_an_earlier_launch_and_its_reports_are_not_taken_for_this_ones(leases):
    old_leader, old_follower = opened(2), follower_of()
    old_follower.abort_reason()
    old_leader.close(Verdict(status=1))
    assert follower_of().abort_reason() is None

    leader = opened(2)
    stale = coordinator.PostedReport(attempt=("an earlier leader", 1), report=NodeReport(node=1))
    stale.write(PATHS.control / "reports/1.json")
    assert [report.node for report in leader.gather(NodeReport(node=0, clean=True), patience=0.05)] == [0]
    assert leader.abort_reason() is None


def test_the_leader_does_not_wait_for_a_node_that_is_dead(leases):
    leases[1].release()
    assert [report.node for report in opened(2).gather(NodeReport(node=0), patience=10**6)] == [0]


def test_the_leader_waits_only_so_long_for_a_node_that_is_alive_but_silent(monkeypatch):
    monkeypatch.setattr(coordinator, "REPORT_WAIT_S", 0.05)
    assert len(opened(2).gather(NodeReport(node=0), patience=10**6)) == 1
    assert len(opened(2).gather(NodeReport(node=0, clean=True), patience=0.05)) == 1


def test_a_follower_does_not_wait_for_a_leader_that_is_dead_or_was_never_there(leases, monkeypatch):
    monkeypatch.setattr(coordinator, "REPORT_WAIT_S", 0.05)
    assert follower_of().await_verdict(NodeReport(node=1), patience=10**6) is None
    opened(2)
    leases[0].release()
    assert follower_of().await_verdict(NodeReport(node=1, clean=True), patience=10**6) is None


def test_ranks_that_began_under_one_leader_are_restarted_under_the_next():
    opened(2)
    early, running = follower_of(), follower_of()
    early.abort_reason()
    running.join()
    opened(2)
    assert (early.abort_reason(), running.abort_reason()) == (None, AbortReason.CRASH)
    assert running.await_verdict(NodeReport(node=1), PATIENCE) == Verdict(status=None)
