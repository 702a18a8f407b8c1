"""Requests to stop a run. One is a file that every node watches, so no process is ever signalled by a stored id."""

import contextlib
import logging
import os
import signal
from collections.abc import Iterator, Mapping

from launcher.retry import StorageError, retrying
from launcher.runs.control import ControlListing
from launcher.runs.paths import RunPaths
from launcher.shared_fs import open_fresh
from launcher.storage import write_text
from launcher.strenum import StrEnum

logger = logging.getLogger(__name__)


class StopReason(StrEnum):
    """The first word of the stop file. Job scripts write it too."""

    TERM = "TERM"
    USR1 = "USR1"
    """The warning before a time limit. The job is requeued."""
    INT = "INT"
    USER = "user"
    """`fmlaunch stop`."""
    NOW = "now"
    """`fmlaunch stop --now`, or a second Ctrl-C. Nothing is saved."""


# A later request replaces an earlier one only if it is more final: what a user stopped is not requeued.
FINALITY = {None: 0, StopReason.TERM: 1, StopReason.USR1: 2, StopReason.INT: 3, StopReason.USER: 3, StopReason.NOW: 4}
SIGNAL_REASONS: dict[int, StopReason] = {
    signal.SIGTERM: StopReason.TERM,
    signal.SIGHUP: StopReason.TERM,
    signal.SIGUSR1: StopReason.USR1,
    signal.SIGUSR2: StopReason.USR1,  # LSF's, at the time limit.
    signal.SIGINT: StopReason.INT,
}
# Where USR2 warns of a kill, and USR1 perhaps only of a suspension. The job's script finds that out.
REASONS_WITH_NOTICE: dict[int, StopReason | None] = {
    **SIGNAL_REASONS,
    signal.SIGUSR1: None,
    signal.SIGUSR2: StopReason.TERM,
}


def request_stop(paths: RunPaths, reason: StopReason) -> None:
    # The random word tells a new request from an old one with the same reason.
    request = f"{reason} {os.urandom(4).hex()}\n"
    try:
        write_text(paths.stop_request, request, durable=False)
    except OSError:
        with contextlib.suppress(OSError):
            paths.reserve.unlink()  # A full disk must not keep a run from being stopped.
        retrying(lambda: write_text(paths.stop_request, request, durable=False), f"write {paths.stop_request}")


def requested_reason(paths: RunPaths) -> StopReason | None:
    """That of the latest request, however old."""
    return _reason_in(_read_request(paths))


def _read_request(paths: RunPaths) -> str:
    try:
        with open_fresh(paths.stop_request) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def _reason_in(request: str) -> StopReason | None:
    try:
        return StopReason(request.partition(" ")[0])
    except ValueError:
        return None


class StopMonitor:
    """Watches the signals to this process, and the stop file of the run at `paths`."""

    def __init__(self, paths: RunPaths | None, file_is_fresh: bool = False) -> None:
        """Unless the job's script has just cleared it, a stop file that is already there is an old one."""
        self.paths = paths
        self.listing = ControlListing(paths.control) if paths else None
        self.reason: StopReason | None = None
        self._looks_seen = 0
        self._signalled: list[StopReason] = []
        self._seen_request = _read_request(paths) if paths and not file_is_fresh else ""

    @contextlib.contextmanager
    def catching_signals(self, reasons: Mapping[int, StopReason | None] = SIGNAL_REASONS) -> Iterator[None]:
        """Only the main thread may enter this."""

        def note(number: int, _frame: object) -> None:
            if reason := reasons[number]:
                self._signalled.append(reason)

        caught = list(reasons)
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
            caught.remove(signal.SIGHUP)  # Under nohup it stays ignored.
        earlier = {number: signal.signal(number, note) for number in caught}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def poll(self, now: bool = False) -> StopReason | None:
        """The reason to stop, if any. A signal is passed on to the other nodes through the file.

        The file is looked for every few seconds, and at once if `now`.
        """
        before = self.reason
        self._look_for_request(now or bool(self._signalled and not before))
        signalled = [StopReason.NOW] if self._signalled.count(StopReason.INT) > 1 else list(self._signalled)
        for reason in signalled:
            if self._adopt(reason) and self.paths:
                with contextlib.suppress(OSError, StorageError):
                    request_stop(self.paths, reason)
        if self.reason is StopReason.INT and before is None:
            logger.info("Saving and stopping. Press Ctrl-C again to end at once.")
        return self.reason

    def _look_for_request(self, now: bool) -> None:
        if not (self.paths and self.listing):
            return
        is_there = self.paths.stop_request.name in self.listing.names(now)
        if is_there and self._looks_seen != self.listing.looks:
            self._looks_seen = self.listing.looks
            request = _read_request(self.paths)
            if request != self._seen_request:
                self._seen_request = request
                self._adopt(_reason_in(request))

    def request(self, reason: StopReason) -> None:
        """As if a signal had come."""
        self._signalled.append(reason)

    def remove_old_request(self) -> None:
        """Or every node would read it again and again."""
        if self.paths and self._seen_request and not self.poll(now=True):
            with contextlib.suppress(OSError):
                self.paths.stop_request.unlink()

    def _adopt(self, reason: StopReason | None) -> bool:
        is_more_final = FINALITY[reason] > FINALITY[self.reason]
        if is_more_final:
            self.reason = reason
        return is_more_final
