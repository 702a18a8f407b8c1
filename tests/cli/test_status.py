import json
from types import SimpleNamespace

from launcher.runs.events import Ended, RunState, Started
from launcher.runs.lease import node_lease
from tests.support.logs import log, logged_run, step_line


def test_runs_are_compared_by_their_figures_the_settings_that_differ_and_their_curves(fm):
    logged_run([step_line(step, 4 - step / 10) for step in range(1, 21)], "falls", lr="0.5")
    logged_run([step_line(step, 4.0) for step in range(1, 11)], "stays", data="a\x1b[2J")
    lines = fm("status", "falls", "stays").out.splitlines()
    rows = [line.split() for line in lines]
    assert rows[0] == ["A:", "falls", "B:", "stays"]
    assert ["loss", "2.0000", "4.0000"] in rows
    first = lines.index("Settings that differ") + 1
    assert rows[first : first + 4] == [["dataset_config", "tiny"], ["data", "a\\x1b[2J"], ["lr", "0.5", "0.003"], []]
    assert (lines[-11].partition("|")[2], lines[-2].partition("|")[2].strip()) == ("*" + "B" * 9, "AA")
    assert [run["run_id"] for run in fm("status", "stays", "falls", "--json").json] == ["stays", "falls"]
    assert fm("status", "falls", "nothing").status == 2


def test_watching_shows_each_change_once_and_ends_with_the_last_run(fm, monkeypatch):
    run = logged_run([step_line(1, 3.0)])
    logged_run([step_line(1, 5.0)], "done")
    lease = node_lease(run.control, 0)
    lease.acquire("2")
    Started(job="2", host="h", nnodes=1).append_to(run.events)

    def finish():
        Ended(outcome=RunState.FINISHED, job="2").append_to(run.events)
        lease.release()

    meanwhile = iter([lambda: None, lambda: log([step_line(2, 2.0)]), finish])
    monkeypatch.setattr("launcher.cli.status.time", SimpleNamespace(sleep=lambda _: next(meanwhile)()))
    looks = [json.loads(line) for line in fm("status", "--watch", "--json").out.splitlines()]
    seen = [(one["state"], one["step"]) for look in looks for one in look if one["run_id"] == "run"]
    assert seen == [("running", 1), ("running", 2), ("finished", 2)]
    assert fm("status", "run", "done", "--watch").out == fm("status", "run", "done").out
