"""Watching a run's `control` folder from every node, without wearing out the file server.

All news comes as a name in that one folder, so one listing shows it, and no cache of missing files can hide it.
"""

import contextlib
import math
import time
from pathlib import Path

from launcher.shared_fs import list_fresh

CALM_POLL_S = 3.0
QUICK_POLL_S = 0.1
# While an attempt ends, all nodes together ask at most so often a second.
QUICK_POLLS_PER_S = 500


def quick_poll_s(nnodes: int) -> float:
    return min(CALM_POLL_S, max(QUICK_POLL_S, nnodes / QUICK_POLLS_PER_S))


class ControlListing:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.looks = 0
        """How often the folder has been listed."""
        self._names: frozenset[str] = frozenset()
        self._listed_at = -math.inf

    def names(self, now: bool = False) -> frozenset[str]:
        """As of a few seconds ago, unless `now`. If the folder cannot be listed, the last listing stands."""
        if now or time.monotonic() - self._listed_at >= CALM_POLL_S:
            self._listed_at = time.monotonic()
            self.looks += 1
            with contextlib.suppress(OSError):
                self._names = frozenset(list_fresh(self.folder))
        return self._names


class Pacer:
    """Allows something a few times in a row, and from then on once in `interval` seconds."""

    def __init__(self, interval: float, burst: int) -> None:
        self._interval = interval
        self._burst = burst
        self._credit = float(burst)
        self._counted_at = time.monotonic()

    def allows(self) -> bool:
        now = time.monotonic()
        self._credit = min(self._burst, self._credit + (now - self._counted_at) / self._interval)
        self._counted_at = now
        if self._credit < 1:
            return False
        self._credit -= 1
        return True
