"""A lock that works on shared file systems, and expires when its holder vanishes.

No host's clock is asked. A holder on this machine is looked up as a process. Any other counts as alive while its file
is young by the file system's own clock, and as dead only once it has also been watched and has not renewed.

That judgement can be wrong, as for a holder that was suspended. So taking a lease over removes the holder's file, and
a holder looks for its file before it writes anything: see `Claim`.
"""

import contextlib
import functools
import json
import math
import os
import socket
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from launcher import formats
from launcher.errors import FailureKind, InputError, LaunchError
from launcher.retry import retrying
from launcher.shared_fs import age_of, fresh_stat, list_fresh
from launcher.storage import RecordFile, read_range, versioned, write_text

EXPIRY_S = 60
RENEW_S = 10
WATCH_S = RENEW_S + 3
# Lustre stamps a file with the writer's clock. That may be wrong by a time zone, but not by more.
SURELY_EXPIRED_S = 86400
EXPIRED_MARK = "expired"
CLAIM_VARIABLE = "FMLAUNCH_LEASE"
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
    token: str = ""
    """Differs each time that a lease is taken."""


class LeaseLostError(LaunchError):
    default_kind = FailureKind.LOST


@dataclass(frozen=True)
class Claim:
    """One taking of a lease. The holder's child processes can check it too."""

    file: Path
    token: str

    @classmethod
    def inherited(cls) -> "Claim | None":
        """That of this process's supervisor, if it has one."""
        token, _, file = os.environ.get(CLAIM_VARIABLE, "").partition(":")
        return cls(Path(file), token) if file else None

    @property
    def variables(self) -> dict[str, str]:
        return {CLAIM_VARIABLE: f"{self.token}:{self.file.absolute()}"}

    def is_lost(self) -> bool:
        """Raises OSError if that cannot be told just now. A folder that was removed has passed to nobody else."""
        try:
            with self.file.open("rb") as file:
                return self.token.encode() not in file.read()
        except FileNotFoundError:
            try:
                os.listdir(self.file.parent)
            except FileNotFoundError:
                return False
            return True

    def check(self) -> None:
        if retrying(self.is_lost, f"read {self.file}"):
            raise lease_lost()


class Fence:
    """For frequent writes. A lease passes on only after a long silence, so a look holds for `seconds`."""

    def __init__(self, claim: Claim | None, seconds: float) -> None:
        self.claim = claim
        self._seconds = seconds
        self._held_at = -math.inf
        self._is_lost = False

    def is_lost(self, now: bool = False) -> bool:
        """Where the file cannot be read, nor can anything be written."""
        if self.claim and not self._is_lost and (now or time.monotonic() - self._held_at > self._seconds):
            began = time.monotonic()
            with contextlib.suppress(OSError):
                self._is_lost = self.claim.is_lost()
            self._held_at = began
        return self._is_lost

    def check(self, now: bool = False) -> None:
        if self.is_lost(now):
            raise lease_lost()


def lease_lost() -> LeaseLostError:
    return LeaseLostError(
        "Another launch has taken this run over, since this one seemed dead; it ends without writing.",
        "`fmlaunch status` shows the other.",
    )


def check_inherited_claim() -> None:
    """Raises LeaseLostError in a worker whose run is no longer its supervisor's."""
    claim = Claim.inherited()
    if claim:
        claim.check()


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
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state == "Z" else fields[START_TIME_FIELD]


class Lease:
    """Taking over creates the next numbered file exclusively, so of two takers only one can win."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.fence = Fence(None, seconds=RENEW_S + 1)
        """Each renewal looks too, so asking this costs nothing unless the process has been suspended."""
        self._released = threading.Event()

    def holder(self, watch: bool = True) -> LeaseHolder | None:
        """None if nobody holds it, or its holder is dead. Unless `watch`, an old file is taken for a dead holder's."""
        return self._inspect(watch)[1]

    def await_expiry(self) -> LeaseHolder | None:
        """The holder, if it is still alive once a dead one's lease would have expired."""
        deadline = time.monotonic() + EXPIRY_S + WATCH_S
        while (holder := self.holder()) and time.monotonic() < deadline:
            time.sleep(RENEW_S / 10)
        return holder

    def acquire(self, job: str | None = None, start: str | None = None) -> bool:
        """A holder with the same `job` but another `start` is an earlier life of the caller, and gives way."""

        def is_earlier_life(holder: LeaseHolder | None) -> bool:
            return holder is not None and start is not None and holder.job == job and holder.start != start

        retrying(lambda: self.folder.mkdir(parents=True, exist_ok=True), f"create {self.folder}")
        number = self._highest()
        if not is_earlier_life(LeaseHolder.read(self.folder / str(number))):
            number, holder = self._inspect(watch=True)
            if holder:
                return False
        pid, path = os.getpid(), self.folder / str(number + 1)
        own = LeaseHolder(
            host=socket.gethostname(),
            pid=pid,
            space=_process_space(),
            started=_start_time(pid),
            job=job,
            start=start,
            token=os.urandom(8).hex(),
        )
        try:
            retrying(lambda: _create(path, own), f"write {path}")
        except FileExistsError:
            return False
        self.fence.claim = Claim(path, own.token)
        if not retrying(lambda: self._oust_others(number + 1), f"write in {self.folder}"):
            self.release()
            return False
        threading.Thread(target=self._renew, args=[path, own], daemon=True).start()
        return True

    def release(self) -> None:
        self._released.set()
        with contextlib.suppress(OSError):
            if self.fence.claim and not self.fence.claim.is_lost():
                self.fence.claim.file.unlink()

    def abandon(self) -> None:
        """Release it from a part of the process that did not acquire it."""
        number, holder = self._inspect(watch=False)
        if holder and (holder.host, holder.pid) == (socket.gethostname(), os.getpid()):
            (self.folder / str(number)).unlink(missing_ok=True)

    def _oust_others(self, own: int) -> bool:
        """False if a later taker has come in between."""
        names = os.listdir(self.folder)
        if any(name.isdigit() and int(name) > own for name in names):
            return False
        for name in names:
            if name == EXPIRED_MARK or (name.isdigit() and int(name) < own):
                (self.folder / name).unlink(missing_ok=True)
        return True

    def _renew(self, path: Path, own: LeaseHolder) -> None:
        while not self._released.wait(RENEW_S) and not self.fence.is_lost(now=True):
            with contextlib.suppress(OSError):
                try:
                    os.utime(path)
                except FileNotFoundError:
                    if not self._released.is_set():
                        self.folder.mkdir(parents=True)  # Somebody has tidied it away.
                        _create(path, own)

    def _highest(self) -> int:
        try:
            names = retrying(lambda: list_fresh(self.folder), f"list {self.folder}")
        except OSError:
            return 0
        return max((int(name) for name in names if name.isdigit()), default=0)

    def _inspect(self, watch: bool) -> tuple[int, LeaseHolder | None]:
        """The highest number in the folder, and its holder if that is alive."""
        number = self._highest()
        if not number:
            return 0, None
        path = self.folder / str(number)
        # A file that is not written yet is held all the same.
        holder = LeaseHolder.read(path) or LeaseHolder(host="an unknown host", pid=0)
        # Some systems hide other users' processes, and then only the file tells.
        can_look_up = bool(holder.space) and holder.space == _process_space() and os.access("/proc/1/stat", os.R_OK)

        def is_alive() -> bool:
            return _start_time(holder.pid) == holder.started if can_look_up else _is_renewed(path, watch)

        try:
            return number, holder if retrying(is_alive, f"read {path}") else None
        except OSError:  # It has just been released.
            return number, None


def _create(path: Path, holder: LeaseHolder) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        with open(descriptor, "w") as file:
            json.dump(versioned(holder.to_json(), holder.FORMAT), file)
    except OSError:
        path.unlink(missing_ok=True)
        raise


def _is_renewed(path: Path, watch: bool) -> bool:
    age = age_of(path)
    if age is not None and abs(age) < EXPIRY_S:
        return True
    if not watch:
        return age is None
    if age is not None and age > SURELY_EXPIRED_S:
        return False
    stamp = str(fresh_stat(path).st_mtime_ns)
    mark = path.with_name(EXPIRED_MARK)
    if read_range(mark, 0, len(stamp) + 1) == stamp.encode():
        return False
    deadline = time.monotonic() + WATCH_S
    while time.monotonic() < deadline:
        time.sleep(WATCH_S / 20)
        if str(fresh_stat(path).st_mtime_ns) != stamp:
            return True
    with contextlib.suppress(OSError):  # It spares the next look the wait.
        write_text(mark, stamp, durable=False)
    return False


def node_lease(control: Path, node_rank: int) -> Lease:
    """The other nodes' are in a folder of their own, since every node lists `control` again and again."""
    return Lease(control / "locks" / str(node_rank) if node_rank else control / "lock-0")


def head_lease(control: Path) -> Lease:
    """That of the fmlaunch that holds a run's SSH connections."""
    return Lease(control / "lock-head")


def launch_lease(control: Path, node_rank: int) -> Lease:
    """That of a program that is starting a node in the background."""
    return Lease(control / "locks" / f"launching-{node_rank}")


def run_holder(control: Path, watch: bool = True) -> LeaseHolder | None:
    return node_lease(control, 0).holder(watch) or head_lease(control).holder(watch)


def already_running(run_id: str, holder: LeaseHolder | None) -> InputError:
    where = f" on {holder.host} (process {holder.pid})" if holder else ""
    return InputError(
        f"Run {run_id} is already running{where}.",
        "Stop it with `fmlaunch stop`, or choose another --model_unique. A vanished run's lock expires in a minute.",
    )
