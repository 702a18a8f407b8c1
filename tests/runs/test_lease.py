import itertools
import json
import os
import shutil
import time
from pathlib import Path

from launcher.runs.lease import Lease
from tests.support.files import write


def test_a_lease_is_held_until_it_is_released(tmp_path):
    first, second = Lease(tmp_path), Lease(tmp_path)
    assert (first.acquire(job="a"), second.acquire(job="b")) == (True, False)
    first.release()
    assert second.acquire(job="b")


def test_a_reused_process_id_does_not_hold_a_lease(tmp_path):
    Lease(tmp_path).acquire()
    write("1", json.loads((tmp_path / "1").read_text()) | {"started": "1"})
    assert Lease(tmp_path).holder() is None


def test_another_machines_lease_expires_or_gives_way_to_its_jobs_next_life(tmp_path, monkeypatch):
    monkeypatch.setattr("launcher.runs.lease.WATCH_S", 0.1)
    file = write("1", {"host": "far", "pid": 1, "space": "other", "job": "7", "start": "0"})
    assert not Lease(tmp_path).acquire(job="8", start="1")
    assert not Lease(tmp_path).acquire(job="7", start="0")
    os.utime(file, (0, time.time() - 61))
    assert Lease(tmp_path).holder() is None
    os.utime(file)
    assert Lease(tmp_path).acquire(job="7", start="1")


def test_a_holder_that_stamps_its_file_with_a_wrong_clock_is_seen_to_renew_it(tmp_path, monkeypatch):
    """As on Lustre."""
    file = write("1", {"host": "far", "pid": 1, "space": "other"})
    stamps = itertools.count(time.time() - 500)
    os.utime(file, (0, next(stamps)))
    monkeypatch.setattr(time, "sleep", lambda _: os.utime(file, (0, next(stamps))))
    assert Lease(tmp_path).holder().host == "far"


def test_a_lease_that_was_taken_over_stays_lost_but_one_that_was_tidied_away_does_not():
    first, second = Lease(Path("lock")), Lease(Path("lock"))
    assert (first.acquire("7", "a"), second.acquire("7", "b")) == (True, True)
    first.release()
    assert (first.fence.is_lost(now=True), second.fence.is_lost(now=True)) == (True, False)
    second.release()
    third = Lease(Path("lock"))
    assert third.acquire()
    assert third.fence.claim.file == first.fence.claim.file
    assert first.fence.claim.is_lost()
    shutil.rmtree("lock")
    assert not third.fence.is_lost(now=True)
    third.release()
