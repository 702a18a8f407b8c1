import time

import pytest

from launcher.errors import FailureKind
from launcher.runs.events import Diagnosis, Ended, NextAction, RunState, Started, Submitted
from launcher.runs.lease import LeaseHolder
from launcher.runs.paths import RunPaths
from launcher.runs.record import Submission
from launcher.schedulers.base import JobStatus
from launcher.schedulers.states import Evidence, judge

SUBMITTED = Submitted(scheduler="slurm", time=0)
STARTED = Started(job="7", host="h", nnodes=1)
FINISHED = Ended(outcome=RunState.FINISHED, job="7")
FAILED = Ended(outcome=RunState.FAILED, job="7", diagnosis=Diagnosis(FailureKind.KILLED, ""))
RESTARTING = Ended(outcome=RunState.FAILED, next=NextAction.RESTART, job="7")
REQUEUED = Ended(outcome=RunState.STOPPED, next=NextAction.REQUEUE, job="7")
IN_QUEUE = {"submission": Submission(scheduler="slurm", job="7", time=0)}


def held(job="7"):
    return {"holder": LeaseHolder(host="h", pid=1, job=job)}


def scheduler_says(state=None):
    return IN_QUEUE | {"scheduler_answered": True, "job": state and JobStatus(RunState(state), "its word")}


@pytest.mark.parametrize(
    ("events", "evidence", "state", "kind"),
    [
        # Without a queue, the lock tells.
        ([], held(), "running", None),
        ([STARTED], held(), "running", None),
        ([STARTED], {}, "lost", "lost"),
        ([STARTED, RESTARTING], held(), "running", None),
        ([STARTED, RESTARTING], {}, "lost", "lost"),
        ([STARTED, FINISHED], held(), "finished", None),
        ([STARTED, FINISHED], held("a later launch"), "running", None),
        ([STARTED, FAILED], {}, "failed", "killed"),
        # A sweep's run.
        ([STARTED, FAILED], {"waits_in_sweep": True}, "queued", None),
        ([], {"waits_in_sweep": True, "has_record": False}, "queued", None),
        ([], {"has_record": False}, "stopped", None),
        # The scheduler's word beats a lock that may be stale.
        ([SUBMITTED], scheduler_says("queued"), "queued", None),
        ([SUBMITTED], scheduler_says("running"), "running", None),
        ([SUBMITTED, STARTED], scheduler_says() | held(), "lost", "lost"),
        ([SUBMITTED, STARTED], scheduler_says("stopped"), "stopped", None),
        ([SUBMITTED, STARTED], scheduler_says("failed"), "lost", "lost"),
        ([SUBMITTED, STARTED], scheduler_says() | {"script_status": 143}, "stopped", None),
        ([SUBMITTED, STARTED, FINISHED], scheduler_says("running"), "finished", None),
        ([SUBMITTED, STARTED, FAILED], scheduler_says("queued"), "queued", None),
        ([SUBMITTED, STARTED, REQUEUED], scheduler_says("queued"), "queued", None),
        ([SUBMITTED, STARTED, REQUEUED], scheduler_says(), "stopped", None),
        ([SUBMITTED], scheduler_says("failed"), "failed", "script"),
        ([SUBMITTED], scheduler_says() | {"script_status": 0}, "failed", "script"),
        ([SUBMITTED], scheduler_says(), "lost", "lost"),
        # A scheduler that does not answer makes no run lost.
        ([SUBMITTED], IN_QUEUE, "queued", None),
        ([SUBMITTED, STARTED, REQUEUED], IN_QUEUE, "queued", None),
        ([SUBMITTED, STARTED], IN_QUEUE | held(), "running", None),
        # A submission that never got its id.
        ([SUBMITTED], {"idle_s": 600}, "lost", "lost"),
        # The scheduler ended it in the middle of its save.
        ([SUBMITTED, STARTED], scheduler_says("stopped") | {"has_unfinished_save": True}, "failed", "save"),
    ],
)
def test_the_state_that_the_evidence_adds_up_to(events, evidence, state, kind):
    run = judge(RunPaths("data", "run"), Evidence(events, **evidence))
    assert (run.state, run.diagnosis and run.diagnosis.kind) == (state, kind)


def test_a_submission_may_still_be_waiting_for_its_id():
    evidence = Evidence([Submitted(scheduler="slurm", time=time.time())])
    assert judge(RunPaths("data", "run"), evidence).state is RunState.QUEUED
