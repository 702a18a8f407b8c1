"""The allowances, on a clock that the test moves."""

import itertools
import os
import subprocess
from pathlib import Path

import pytest

from launcher.config.launching import RecoverySettings
from launcher.runs.heartbeat import Heartbeat, Phase
from launcher.supervisor.heartbeats import Heartbeats
from tests.support.files import write


class Node:
    def __init__(self, **recovery):
        self.now, self.stamps = 0, itertools.count()
        settings = RecoverySettings(**{"hang_timeout": 10, "save_timeout": 20, "start_timeout": 30} | recovery)
        self.heartbeats = Heartbeats(Path(), 2, settings, clock=lambda: self.now)

    def report(self, phase, rank=0, **more):
        beat = {"pid": os.getpid(), "rank": rank, "phase": phase, "step": 1, "time": next(self.stamps)}
        write(f"beat-{rank}", beat | more)
        self.heartbeats.refresh()

    def hangs_after(self, limit=100):
        """How many more seconds of silence it takes."""
        for waited in range(1, limit + 1):
            self.now += 1
            self.heartbeats.refresh()
            if self.heartbeats.silence():
                return waited
        return None


@pytest.mark.parametrize(
    ("phases", "allowance"),
    [
        (["training"], 10),
        (["saving"], 20),
        (["done"], 20),
        *(([phase], 30) for phase in ("starting", "preparing", "compiling", "evaluating", "a script's own")),
        (["training", "saving"], 20),
    ],
)
def test_each_phase_has_its_allowance_and_the_longest_holds(phases, allowance):
    node = Node()
    for rank, phase in enumerate(phases):
        node.report(phase, rank)
    assert node.hangs_after() == allowance + 1


def test_a_script_that_never_reports_and_a_timeout_of_0_never_hang():
    assert Node().hangs_after() is None
    node = Node(hang_timeout=0)
    node.report("saving")
    assert node.hangs_after() is None


def test_a_slow_step_stretches_the_allowance():
    node = Node()
    node.report("training")
    assert node.hangs_after(limit=8) is None
    node.report("training")
    assert node.hangs_after() == 3 * 8 + 1


def test_the_time_for_which_the_whole_job_was_suspended_does_not_count():
    node = Node()
    node.report("training")
    node.now += 3600
    node.heartbeats.refresh()
    assert node.hangs_after() == 11


@pytest.mark.parametrize("figures", [{"loss": float("nan")}, {"loss": "high", "total": [1], "own": {"a": 1}}])
def test_odd_figures_neither_hide_a_beat_nor_a_hang(figures):
    node = Node()
    node.report("training", **figures)
    assert node.hangs_after() == 11


def test_a_rank_that_is_gone_has_failed_unless_it_said_that_it_was_done():
    node, process = Node(), subprocess.Popen(["sleep", "60"])
    node.report("training", 0, pid=process.pid)
    node.report("done", 1, pid=process.pid)
    assert node.heartbeats.failed_ranks() == []
    process.kill()
    process.wait(60)
    assert node.heartbeats.failed_ranks() == [0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("reported", "phase"), [("saving", Phase.SAVING), ("sampling", "sampling"), (2.5, "2.5")])
def test_a_known_phase_gets_its_type_and_any_other_is_published_as_it_came(reported, phase):
    node = Node()
    node.report(reported)
    beat = node.heartbeats.beats[0]
    assert (beat.phase, type(beat.phase)) == (phase, type(phase))
    beat.write(Path("progress.json"))
    assert Heartbeat.read(Path("progress.json")) == beat
