"""A sweep's record, and which of its runs wait for their turn on this machine."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from launcher import formats
from launcher.config.fields import SettingValue
from launcher.runs.lease import Lease
from launcher.runs.paths import RunPaths
from launcher.storage import RecordFile

VariedSettings = dict[str, SettingValue]
"""The values that set one run of a sweep apart from the others."""


class SweepRecord(RecordFile):
    FORMAT = formats.SWEEP

    name: str
    runs: dict[str, VariedSettings]
    """By run ID."""


class WaitingMark(RecordFile):
    """A run waits for as long as this is there and the pool that it names is alive."""

    FORMAT = formats.WAITING_RUN

    pool: str


def sweeps_folder(work_dir: str) -> Path:
    return Path(work_dir, "sweeps")


def read_sweep(work_dir: str, name: str) -> SweepRecord | None:
    return None if "/" in name else SweepRecord.read(sweeps_folder(work_dir) / f"{name}.json")


def record_sweep(work_dir: str, sweep: SweepRecord) -> None:
    """Adds to the runs that it had, so that a grid can be widened later."""
    folder = sweeps_folder(work_dir)
    folder.mkdir(parents=True, exist_ok=True)
    earlier = read_sweep(work_dir, sweep.name)
    runs = earlier.runs | sweep.runs if earlier else sweep.runs
    SweepRecord(name=sweep.name, runs=runs).write(folder / f"{sweep.name}.json")


@contextlib.contextmanager
def waiting(runs: Sequence[RunPaths]) -> Iterator[None]:
    """Shows `runs`, which share a work folder, as queued until each is taken off with `stop_waiting`."""
    mark = WaitingMark(pool=os.urandom(6).hex())
    lease = _pool_lease(runs[0], mark)
    lease.acquire()
    try:
        for paths in runs:
            _mark_path(paths).parent.mkdir(exist_ok=True)
            mark.write(_mark_path(paths), durable=False)
        yield
    finally:
        for paths in runs:
            if WaitingMark.read(_mark_path(paths)) == mark:
                stop_waiting(paths)
        lease.release()
        shutil.rmtree(lease.folder, ignore_errors=True)


def is_waiting(paths: RunPaths) -> bool:
    mark = WaitingMark.read(_mark_path(paths))
    return mark is not None and _pool_lease(paths, mark).holder() is not None


def stop_waiting(paths: RunPaths) -> None:
    """Its pool will then not start it."""
    _mark_path(paths).unlink(missing_ok=True)


def _mark_path(paths: RunPaths) -> Path:
    return sweeps_folder(paths.work_dir) / ".waiting" / paths.run_id


def _pool_lease(paths: RunPaths, mark: WaitingMark) -> Lease:
    return Lease(sweeps_folder(paths.work_dir) / f".pool-{mark.pool}")
