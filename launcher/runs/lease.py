"""A lock that works on shared file systems, and expires when its holder vanishes."""

import contextlib
import functools
import json
import os
import socket
import threading
import time
from pathlib import Path

from launcher import formats
from launcher.errors import InputError
from launcher.storage import RecordFile

EXPIRY_S = 60
RENEW_S = 5
# Of the fields of /proc/PID/stat that follow the process's state.
START_TIME_FIELD = 18


class LeaseHolder(RecordFile):
    FORMAT = formats.LEASE

    host: str
    pid: int
    space: str = ""
    """Equal for two processes exactly when each can look the other up by its id."""
    started: str | None = None
    """When the process started, in ticks since boot. With its id, that names it for good."""
    job: str | None = None
    start: str | None = None
    """Differs between the lives of one job."""


@functools.cache
def _process_space() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def _start_time(pid: int) -> str | None:
    """None unless the process is alive."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if state == "Z" else fields[START_TIME_FIELD]


class Lease:
    """Taking over creates the next numbered file exclusively, so of two takers only one can win."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file: Path | None = None
        self._released = threading.Event()

    def holder(self) -> LeaseHolder | None:
        """None if nobody holds it, or its holder is dead."""
        return self._inspect()[1]

    def acquire(self, job: str | None = None, start: str | None = None) -> bool:
        """A holder with the same `job` but another `start` is an earlier life of the caller, and gives way."""
        self.folder.mkdir(parents=True, exist_ok=True)
        number, holder = self._inspect()
        if holder:
            is_earlier_life = start is not None and holder.job == job and holder.start != start
            if not is_earlier_life:
                return False
        pid, path = os.getpid(), self.folder / str(number + 1)
        own = LeaseHolder(
            host=socket.gethostname(), pid=pid, space=_process_space(), started=_start_time(pid), job=job, start=start
        )
        try:
            with path.open("x") as file:
                json.dump({"format": own.FORMAT.version, **own.to_json()}, file)
        except FileExistsError:
            return False
        (self.folder / str(number - 1)).unlink(missing_ok=True)
        self._file = path
        threading.Thread(target=self._renew, args=[path], daemon=True).start()
        return True

    def release(self) -> None:
        self._released.set()
        if self._file:
            with contextlib.suppress(OSError):
                self._file.unlink()

    def abandon(self) -> None:
        """Release it from a part of the process that did not acquire it."""
        number, holder = self._inspect()
        if holder and (holder.host, holder.pid) == (socket.gethostname(), os.getpid()):
            (self.folder / str(number)).unlink(missing_ok=True)

    def _renew(self, path: Path) -> None:
        while not self._released.wait(RENEW_S):
            with contextlib.suppress(OSError):
                os.utime(path)

    def _inspect(self) -> tuple[int, LeaseHolder | None]:
        """The highest number in the folder, and its holder if that is alive."""
        number = 0
        try:
            number = max((int(name) for name in os.listdir(self.folder) if name.isdigit()), default=0)
            path = self.folder / str(number)
            # A file that is not written yet is held all the same.
            holder = LeaseHolder.read(path) or LeaseHolder(host="an unknown host", pid=0)
            age = time.time() - path.stat().st_mtime
        except OSError:
            return number, None
        # Some systems hide other users' processes, and then only the file's age tells.
        can_look_up = bool(holder.space) and holder.space == _process_space() and os.access("/proc/1/stat", os.R_OK)
        is_alive = _start_time(holder.pid) == holder.started if can_look_up else age < EXPIRY_S
        return number, holder if is_alive else None


def node_lease(control: Path, node_rank: int) -> Lease:
    return Lease(control / f"lock-{node_rank}")


def head_lease(control: Path) -> Lease:
    """That of the fmlaunch that holds a run's SSH connections."""
    return Lease(control / "lock-head")


def launch_lease(control: Path, node_rank: int) -> Lease:
    """That of a program that is starting a node in the background."""
    return Lease(control / f"launching-{node_rank}")


def run_holder(control: Path) -> LeaseHolder | None:
    return node_lease(control, 0).holder() or head_lease(control).holder()


def already_running(run_id: str, holder: LeaseHolder | None) -> InputError:
    where = f" on {holder.host} (process {holder.pid})" if holder else ""
    return InputError(
        f"Run {run_id} is already running{where}.",
        "Stop it with `fmlaunch stop`, or choose another --model_unique. A vanished run's lock expires in a minute.",
    )
