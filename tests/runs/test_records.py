import json
import os
import time

import pytest

from launcher.errors import InputError
from launcher.runs import history
from launcher.runs.ids import find_run
from launcher.runs.lease import Lease
from launcher.runs.paths import RunPaths
from launcher.storage import append_line, read_json, read_lines
from tests.support.files import write, write_lines


def test_a_lease_is_held_until_it_is_released(tmp_path):
    first, second = Lease(tmp_path), Lease(tmp_path)
    assert (first.acquire(job="a"), second.acquire(job="b")) == (True, False)
    first.release()
    assert second.acquire(job="b")


def test_a_reused_process_id_does_not_hold_a_lease(tmp_path):
    Lease(tmp_path).acquire()
    write("1", json.loads((tmp_path / "1").read_text()) | {"started": "1"})
    assert Lease(tmp_path).holder() is None


def test_another_machines_lease_expires_or_gives_way_to_its_jobs_next_life(tmp_path):
    file = write("1", {"host": "far", "pid": 1, "space": "other", "job": "7", "start": "0"})
    assert not Lease(tmp_path).acquire(job="8", start="1")
    assert not Lease(tmp_path).acquire(job="7", start="0")
    os.utime(file, (0, time.time() - 61))
    assert Lease(tmp_path).holder() is None
    os.utime(file)
    assert Lease(tmp_path).acquire(job="7", start="1")


def test_an_id_may_be_a_unique_prefix_or_last():
    for age, name in enumerate(["ab", "abc", "x1", "x2"]):
        os.utime(write(RunPaths("data", name).record, {}), (0, 1000 - age))
    assert [find_run("data", name).run_id for name in ("ab", "abc", "x2", "last")] == ["ab", "abc", "x2", "ab"]
    with pytest.raises(InputError, match="matches 2 runs"):
        find_run("data", "x")


def test_a_torn_line_loses_only_itself():
    path = write("lines", '{"a": 1}\n{"a": ')
    append_line(path, {"a": 3})
    assert list(read_lines(path)) == [{"a": 1}, {"a": 3}]


def test_a_later_format_is_not_misread():
    with pytest.raises(InputError, match="Upgrade"):
        read_json(write("a.json", {"format": 2}))


def test_where_the_time_went():
    paths = RunPaths("data", "run")
    write_lines(paths.metrics, [{"step": step, "loss": 1, "seconds": 10, "time": 0} for step in (1, 2, 3, 3, 4)])
    write_lines(paths.trainer_events, [{"event": "saved", "seconds": 4}])
    events = [
        {"event": name, "time": at}
        for name, at in [("submitted", 0), ("started", 100), ("ended", 150), ("started", 170), ("ended", 200)]
    ]
    events[2]["next"] = "requeue"
    account = history.time_account(paths, events, "finished")
    assert account == {"useful": 40, "repeated": 10, "saving": 4, "evaluating": 0, "starting": 26, "queued": 120}
    assert history.goodput(account) == 0.5
