"""Requests to stop, from signals to this process and from the run's stop file."""

import contextlib
import signal
from collections.abc import Iterator

from launcher.console import say
from launcher.runs import stopping
from launcher.runs.paths import RunPaths

REASONS: dict[int, str] = {signal.SIGTERM: "TERM", signal.SIGHUP: "TERM", signal.SIGUSR1: "USR1", signal.SIGINT: "INT"}


class StopWatch:
    def __init__(self, paths: RunPaths | None, file_is_fresh: bool = False) -> None:
        """Unless the job's script has just cleared it, a stop file that is already there is an old one."""
        self.paths, self.reason = paths, ""
        self._received: list[str] = []
        self._seen = "" if file_is_fresh or not paths else stopping.read_request(paths)

    @contextlib.contextmanager
    def catching_signals(self) -> Iterator[None]:
        # Under nohup the hang-up stays ignored.
        caught = [n for n in REASONS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
        earlier = {n: signal.signal(n, lambda number, _: self._received.append(REASONS[number])) for n in caught}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def poll(self) -> str:
        """The reason to stop, if any. A signal is passed on to the other nodes through the file."""
        before = self.reason
        if self.paths and (request := stopping.read_request(self.paths)) != self._seen:
            self._seen, self.reason = request, stopping.more_final(self.reason, request.partition(" ")[0])
        signalled = [stopping.NOW] if self._received.count("INT") > 1 else list(self._received)
        for reason in signalled:
            if stopping.more_final(self.reason, reason) != self.reason:
                self.reason = reason
                with contextlib.suppress(OSError):
                    if self.paths:
                        stopping.request_stop(self.paths, reason)
        if self.reason == "INT" and not before:
            say("Saving and stopping. Press Ctrl-C again to end at once.")
        return self.reason
