"""Commands on a run whose folder is not as it was left."""

import errno
import os
import shutil

import pytest

from tests.support.files import write
from tests.support.processes import started, wait_for
from tests.support.scripts import are_ready, script
from tests.support.training import as_args, paths, small_flags


@pytest.fixture
def run(fm, quick_starts):
    assert fm(*as_args(small_flags(train_iters=2, lr=0.003))).status == 0
    return paths()


@pytest.mark.slow
def test_a_saved_run_does_not_go_on_from_step_0_or_from_a_changed_record(fm, run):
    assert "with save off it would start from step 0" in fm("resume", "run", "--save=False", "--train_iters=3").err
    record = run.record.read_text()
    run.record.write_text(record.replace("0.003", "0.007"))
    assert "differs from every launch's own record" in fm("resume", "run", "--train_iters=3").err
    run.record.write_text(record)
    shutil.rmtree(run.checkpoints)
    write(run.trainer_events, "")
    assert "This run has saved" in fm("resume", "run").err


@pytest.mark.slow
def test_status_is_true_in_spite_of_a_failed_listing_an_absurd_time_and_lost_metrics(fm, run, monkeypatch):
    write(run.metrics, run.metrics.read_text().splitlines()[0] + "\n")
    with run.events.open("a") as events:
        events.write('{"event": "started", "time": 1e300, "job": "", "host": "", "nnodes": 1}\n{"format": "x"}\n')
    assert "finished\nstep 2/2" in fm("status", "run").out
    errors, listdir = [OSError(errno.EIO, "failing")], os.listdir

    def failing_once(path):
        if errors and str(path).endswith("logs"):
            raise errors.pop()
        return listdir(path)

    monkeypatch.setattr(os, "listdir", failing_once)
    assert ([one["run_id"] for one in fm("status", "--json").json], errors) == (["run"], [])


def test_a_stop_whose_save_fails_says_so(fm):
    with started(*script("work(); raise OSError(28, 'No space left on device')")):
        wait_for(are_ready())
        outcome = fm("stop", "run")
    assert (outcome.status, "the disk is full" in outcome.err) == (1, True)
    assert fm("stop", "run").status == 0
