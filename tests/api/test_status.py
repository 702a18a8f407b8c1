import json
import os
import random
import shutil

import pytest

from launcher.api.status import _divergences
from launcher.runs import history
from launcher.runs.checkpoints import Checkpoint
from launcher.runs.events import Ended, RunState, Started
from launcher.runs.manifest import Spike
from launcher.runs.metrics import Committed, Diverged, RolledBack, TrainingStarted
from tests.support.faults import failing
from tests.support.files import FIXTURES
from tests.support.training import paths

OLD = paths("old")


@pytest.fixture(autouse=True)
def two_runs(empty_folder):
    shutil.copytree(FIXTURES / "format-1", ".", dirs_exist_ok=True)
    shutil.copytree(OLD.logs, paths("other").logs)


GARBAGE = [b"", b"\0" * 5000, random.Random(0).randbytes(5000), b"[" * 10**5, b'{"event": "ended"}\n[]\n7\n']
GARBAGE.append(b'{"format": 99}\n')


@pytest.mark.parametrize("name", ["events.jsonl", "metrics.jsonl", "trainer.jsonl", "progress.json", "run.json"])
def test_one_garbled_run_hides_no_other(fm, name):
    for garbage in GARBAGE:
        (OLD.logs / name).write_bytes(garbage)
        runs = {run["run_id"]: run for run in fm("status", "--json").json}
        assert (runs["other"]["state"], runs["other"]["step"]) == ("finished", 2)
        assert name != "events.jsonl" or runs["old"]["detail"] == "unreadable"
        assert fm("status", "old").status in (0, 2)


def test_nor_does_one_that_cannot_be_read(fm):
    with failing(lambda _, __, path: "/logs/old/" in path):
        table = fm("status").out
        assert "Input/output error" in fm("status", "old").err
    assert ("unreadable" in table, "finished" in table) == (True, True)


def test_a_checkpoint_that_is_being_pruned_is_not_called_damaged(fm, monkeypatch):
    damage = Checkpoint.damage
    monkeypatch.setattr(Checkpoint, "damage", lambda self: self.path.rename("gone") and damage(self))
    assert fm("status", "old", "--json").json["checkpoints"] == []


@pytest.mark.slow
def test_a_long_run_is_sampled_to_nearly_the_same_account(fm, monkeypatch):
    line, dice = json.loads(OLD.metrics.read_text().splitlines()[0]), random.Random(0)
    steps = [*range(1, 30_001), *range(25_001, 40_001)]
    lines = (line | {"step": step, "loss": 1e4 / (step + 2e3), "seconds": dice.uniform(1, 2)} for step in steps)
    OLD.metrics.write_text("".join(json.dumps(one) + "\n" for one in lines))
    sizes = {"total": None, "lr": 1, "global_batch_size": 1, "world_size": 1, "precision": "fp32"}
    TrainingStarted(step=25_000, undone=5000, **sizes).append_to(OLD.trainer_events)

    sampled, curve = fm("status", "old", "--json").json, fm("status", "old").out
    assert len(history.read_history(OLD, []).steps) < 15_000
    monkeypatch.setattr(history, "READ_WHOLE_UP_TO_BYTES", 2**40)
    exact = fm("status", "old", "--json").json
    assert sampled["seconds"] == pytest.approx(exact["seconds"], rel=0.01)
    assert "steps 1 to 40000" in curve


def test_an_attempt_keeps_its_length_when_the_clock_is_set(fm):
    lines = OLD.events.read_text().splitlines()
    OLD.events.write_text(lines[0] + "\n")
    Ended(outcome=RunState.FINISHED, time=0, seconds=500).append_to(OLD.events)
    status = fm("status", "old", "--json").json
    assert sum(status["seconds"].values()) == pytest.approx(500) == status["attempts"][0]["seconds"]


def test_runs_are_listed_in_the_order_of_their_events_whatever_their_hosts_clocks(fm):
    def listed():
        return [run["run_id"] for run in fm("status", "--json").json]

    Ended(outcome=RunState.FINISHED, time=9000, fs_time=1000).append_to(paths("other").events)
    Ended(outcome=RunState.FINISHED, time=50, fs_time=1001).append_to(OLD.events)
    assert listed() == ["other", "old"]
    # As version 0.1.0 wrote it, with no time of the file system's.
    paths("other").events.write_bytes(Ended(outcome=RunState.FINISHED, time=1).to_line())
    assert listed() == ["old", "other"]


@pytest.mark.parametrize("host_time", [1, 9e9])
def test_a_lost_run_is_timed_by_the_file_system(fm, host_time):
    OLD.events.write_bytes(Started(job="j", host="h", nnodes=1, time=host_time, fs_time=1000).to_line())
    os.utime(OLD.metrics, (1400, 1400))
    os.utime(OLD.progress, (1500, 1500))
    status = fm("status", "old", "--json").json
    assert (status["state"], sum(status["seconds"].values())) == ("lost", pytest.approx(500))


def test_a_rollback_that_no_checkpoint_holds_is_not_shown_after_a_resume():
    spike = Spike(step=24, measure="loss", value=9, usual=1, limit=2, kept=20)
    rollback = RolledBack(spike=spike, rows=(80, 96), undone=4)
    resume = TrainingStarted(step=20, total=60, lr=1, global_batch_size=4, world_size=1, precision="fp32")
    save = Committed(step=22, sequence=3, history=1, points={})
    assert _divergences([Diverged(spike=spike), rollback, Diverged(spike=spike), resume]) == []
    assert [one.skipped_rows for one in _divergences([rollback, save, resume])] == [(80, 96)]
