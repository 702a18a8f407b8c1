import json
import os
import time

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


def test_another_machines_lease_expires_or_gives_way_to_its_jobs_next_life(tmp_path):
    file = write("1", {"host": "far", "pid": 1, "space": "other", "job": "7", "start": "0"})
    assert not Lease(tmp_path).acquire(job="8", start="1")
    assert not Lease(tmp_path).acquire(job="7", start="0")
    os.utime(file, (0, time.time() - 61))
    assert Lease(tmp_path).holder() is None
    os.utime(file)
    assert Lease(tmp_path).acquire(job="7", start="1")
