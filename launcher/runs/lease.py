"""A lock that works on shared file systems, and expires when its holder vanishes."""

import contextlib
import functools
import json
import os
import socket
import threading
import time
from pathlib import Path

from launcher.errors import InputError
from launcher.storage import FORMAT, Json, read_json

EXPIRY_S = 60
RENEW_S = 5


@functools.cache
def _process_space() -> str:
    """Equal for two processes exactly when each can look the other up by its id."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def _started(pid: int) -> str | None:
    """When a live process started, in ticks since boot: with its id, that names it for good."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if state == "Z" else fields[18]


class Lease:
    """Taking over creates the next numbered file exclusively, so of two takers only one can win."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file: Path | None = None
        self._released = threading.Event()

    def holder(self) -> Json | None:
        return self._inspect()[1]

    def acquire(self, **details: str) -> bool:
        """A holder with the same `job` but another `start` is an earlier life of the caller, and gives way."""
        self.folder.mkdir(parents=True, exist_ok=True)
        number, holder = self._inspect()
        if holder and not (
            "start" in details and holder.get("job") == details["job"] and holder.get("start") != details["start"]
        ):
            return False
        pid, path = os.getpid(), self.folder / str(number + 1)
        own = {"host": socket.gethostname(), "space": _process_space(), "pid": pid, "started": _started(pid)}
        try:
            with path.open("x") as file:
                json.dump({"format": FORMAT, **own, **details}, file)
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
        if holder and (holder["host"], holder["pid"]) == (socket.gethostname(), os.getpid()):
            (self.folder / str(number)).unlink(missing_ok=True)

    def _renew(self, path: Path) -> None:
        while not self._released.wait(RENEW_S):
            with contextlib.suppress(OSError):
                os.utime(path)

    def _inspect(self) -> tuple[int, Json | None]:
        number = 0
        try:
            number = max((int(name) for name in os.listdir(self.folder) if name.isdigit()), default=0)
            path = self.folder / str(number)
            holder = read_json(path) or {"host": "an unknown host", "pid": 0}
            age = time.time() - path.stat().st_mtime
        except OSError:
            return number, None
        if _process_space() and holder.get("space") == _process_space() and os.access("/proc/1/stat", os.R_OK):
            return number, holder if _started(holder["pid"]) == holder["started"] else None
        return number, holder if age < EXPIRY_S else None


HEAD = "head"
"""In place of a node's number: the fmlaunch that holds the SSH connections."""


def node_lease(control: Path, node: int | str) -> Lease:
    return Lease(control / f"lock-{node}")


def run_holder(control: Path) -> Json | None:
    return node_lease(control, 0).holder() or node_lease(control, HEAD).holder()


def already_running(run_id: str, holder: Json | None) -> InputError:
    where = f" on {holder['host']} (process {holder['pid']})" if holder else ""
    return InputError(
        f"Run {run_id} is already running{where}.",
        "Stop it with `fmlaunch stop`, or choose another --model_unique. A vanished run's lock expires in a minute.",
    )
