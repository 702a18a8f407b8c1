import time

import pytest

from launcher.runs.events import Ended, NextAction, RunState, Started, Submitted, read_events
from launcher.runs.goodput import account_for_time
from launcher.runs.history import read_history
from launcher.runs.metrics import EvalMetrics, Saved, StepMetrics, lines_that_hold, read_metrics
from launcher.runs.paths import RunPaths
from tests.support.files import write_lines


def step(number, loss=1.0, time=0):
    figures = {"lr": 1, "grad_norm": 1, "tokens": 1, "tokens_per_s": 1, "loss_scale": 1, "mfu": 1, "memory_gib": 1}
    return StepMetrics(step=number, loss=loss, seconds=10, time=time, skipped=0, **figures)


def evaluation(number, loss=1.0):
    return EvalMetrics(step=number, eval_loss=loss, eval_perplexity=1, time=0)


def started(at):
    return Started(job="j", host="h", nnodes=1, time=at)


def test_going_back_to_a_step_voids_all_that_came_after_it():
    first_life = [step(1), step(2), evaluation(2), step(3), step(4), evaluation(4)]
    second_life = [step(3, 0.5), evaluation(3, 0.4), evaluation(3, 0.3)]
    assert lines_that_hold(first_life + second_life) == [
        step(1),
        step(2),
        evaluation(2),
        step(3, 0.5),
        evaluation(3, 0.3),
    ]


def test_a_damaged_line_hides_no_other():
    paths = RunPaths("data", "run")
    write_lines(paths.metrics, [step(1).to_json(), {"step": "x", "loss": None}, step(2).to_json()])
    assert read_metrics(paths) == [step(1), step(2)]


def history_of(*steps):
    paths = RunPaths("data", "run")
    write_lines(paths.metrics, [line.to_json() for line in steps])
    return read_history(paths, [])


def test_where_the_time_went():
    events = [
        Submitted(scheduler="slurm", time=0),
        started(100),
        Ended(outcome=RunState.STOPPED, next=NextAction.REQUEUE, time=150),
        started(170),
        Ended(outcome=RunState.FINISHED, time=200),
    ]
    account = account_for_time(
        events, history_of(*map(step, (1, 2, 3, 3, 4))), [Saved(step=4, seconds=4)], RunState.FINISHED, 0, 0
    )
    assert dict(account) == {"useful": 40, "repeated": 10, "saving": 4, "evaluating": 0, "starting": 26, "queued": 120}
    assert account.goodput == 0.5


def test_a_lost_run_of_the_first_release_ran_until_its_last_step():
    account = account_for_time([started(100)], history_of(step(1, time=130)), [], RunState.LOST, 0, 0)
    assert (account.useful, account.starting) == (10, 20)


@pytest.mark.parametrize("offset", [7200, -7200])
def test_a_wait_in_the_queue_is_right_however_wrong_a_hosts_clock(offset):
    paths = RunPaths("data", "run")
    paths.logs.mkdir(parents=True)
    began = time.monotonic()
    Submitted(scheduler="slurm").append_to(paths.events)
    time.sleep(0.1)
    started(time.time() + offset).append_to(paths.events)
    queued = account_for_time(read_events(paths), history_of(), [], RunState.RUNNING, 0, 0).queued
    assert 0.05 < queued < time.monotonic() - began + 0.05
