import errno
import os
import shutil
from pathlib import Path

import pytest

from launcher.data.cache.workers import exclusively
from tests.support.files import write
from tests.support.processes import started, wait_for


@pytest.mark.slow
def test_a_killed_preparation_and_two_at_once_leave_the_cache_of_a_calm_one(fm, monkeypatch):
    # Enough for a pool of workers, also once a part or two is done.
    write("source/a.txt", "\n".join(f"{n} " + "word " * 200 for n in range(12_000)))
    flags = ["prepare", "--config=tiny", "--data=source", "--max_length=2048"]

    def content():
        files = (path for path in Path("data").rglob("*") if path.is_file())
        return {path: path.read_bytes() for path in files}

    monkeypatch.setattr("launcher.data.cache.workers.POOL_FROM_BYTES", 2**40)  # Only here, for the calm one.
    assert fm(*flags).status == 0
    calm = content()
    shutil.rmtree("data")
    with started(*flags):
        wait_for(lambda: any(Path("data").rglob("*.shard")))
    with started(*flags) as one, started(*flags) as other:
        assert (one.wait(timeout=120), other.wait(timeout=120)) == (0, 0), Path("fmlaunch.log").read_text()
    assert {path: raw for path, raw in content().items() if ".lock" not in str(path)} == calm
    assert os.listdir("source") == ["a.txt"]


def test_a_lock_whose_folder_goes_as_it_is_made_counts_as_just_released(monkeypatch):
    def as_pathlib_then_does(path, **_):
        raise FileExistsError(errno.EEXIST, "File exists", path)

    monkeypatch.setattr(Path, "mkdir", as_pathlib_then_does)
    assert not exclusively(Path("part"), work=lambda: None)
