"""Requests to stop a run. One is a file that every node watches, so no process is ever signalled by a stored id."""

import contextlib
import logging
import os
import signal
from collections.abc import Iterator

from launcher.runs.paths import RunPaths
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
    signal.SIGINT: StopReason.INT,
}


def request_stop(paths: RunPaths, reason: StopReason) -> None:
    # The random word tells a new request from an old one with the same reason.
    write_text(paths.stop_request, f"{reason} {os.urandom(4).hex()}\n", durable=False)


def requested_reason(paths: RunPaths) -> StopReason | None:
    """That of the latest request, however old."""
    return _reason_in(_read_request(paths))


def _read_request(paths: RunPaths) -> str:
    try:
        return paths.stop_request.read_text(errors="replace")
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
        self.reason: StopReason | None = None
        self._signalled: list[StopReason] = []
        self._seen_request = _read_request(paths) if paths and not file_is_fresh else ""

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Only the main thread may enter this."""

        def note(number: int, _frame: object) -> None:
            self._signalled.append(SIGNAL_REASONS[number])

        caught = list(SIGNAL_REASONS)
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
            caught.remove(signal.SIGHUP)  # Under nohup it stays ignored.
        earlier = {number: signal.signal(number, note) for number in caught}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def poll(self) -> StopReason | None:
        """The reason to stop, if any. A signal is passed on to the other nodes through the file."""
        before = self.reason
        request = _read_request(self.paths) if self.paths else ""
        if request != self._seen_request:
            self._seen_request = request
            self._adopt(_reason_in(request))
        signalled = [StopReason.NOW] if self._signalled.count(StopReason.INT) > 1 else list(self._signalled)
        for reason in signalled:
            if self._adopt(reason) and self.paths:
                with contextlib.suppress(OSError):
                    request_stop(self.paths, reason)
        if self.reason is StopReason.INT and before is None:
            logger.info("Saving and stopping. Press Ctrl-C again to end at once.")
        return self.reason

    def _adopt(self, reason: StopReason | None) -> bool:
        is_more_final = FINALITY[reason] > FINALITY[self.reason]
        if is_more_final:
            self.reason = reason
        return is_more_final
