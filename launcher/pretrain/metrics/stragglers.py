"""Noticing a rank that is steadily slower than the rest.

Collectives make every rank's step take equally long, so this compares only work that has none: the loss,
for the device's speed, and the time between updates, for the host's and the file system's.
"""

import contextlib
import socket
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch

from launcher.pretrain.distributed.context import World

WINDOW_UPDATES, WINDOWS_IN_A_ROW = 20, 3
SLOWER_BY, DELAY_SHARE = 1.4, 0.15


class Stopwatch:
    """Times work on the device without waiting for it."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu, self.enabled = device.type == "cuda", False
        self._laps: list[tuple[Any, Any, int]] = []

    @contextlib.contextmanager
    def timing(self, tokens: int) -> Iterator[None]:
        start = self._now() if self.enabled and torch.is_grad_enabled() else None
        yield
        if start is not None:
            self._laps.append((start, self._now(), tokens))

    def seconds_per_token(self) -> float:
        laps, self._laps = self._laps, []
        seconds = sum(start.elapsed_time(end) / 1000 if self.on_gpu else end - start for start, end, _ in laps)
        return float(seconds / max(1, sum(tokens for *_, tokens in laps)))

    def _now(self) -> Any:
        if not self.on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


class PaceWatch:
    def __init__(self, world: World, stopwatch: Stopwatch) -> None:
        self.world, self.stopwatch = world, stopwatch
        stopwatch.enabled = world.size > 1
        self._updates, self._waited, self._seconds = 0, 0.0, 0.0
        self._streaks: dict[int, int] = {}

    def note(self, seconds: float, waited: float) -> list[dict[str, Any]]:
        """`waited` is the part of the update spent before its rows were ready. Returns the ranks newly found slow."""
        self._updates, self._waited, self._seconds = (
            self._updates + 1,
            self._waited + waited,
            self._seconds + seconds,
        )
        if self.world.size == 1 or self._updates % WINDOW_UPDATES:
            return []
        own = (socket.gethostname(), self.stopwatch.seconds_per_token(), self._waited / self._seconds)
        self._waited = self._seconds = 0.0
        return self.compare(self.world.gather(own))

    def compare(self, ranks: list[tuple[str, float, float]]) -> list[dict[str, Any]]:
        usual_pace = statistics.median_low(pace for _, pace, _ in ranks)
        usual_wait = statistics.median_low(wait for _, _, wait in ranks)
        slow = {}
        for rank, (host, pace, wait) in enumerate(ranks):
            if usual_pace and pace > SLOWER_BY * usual_pace:
                slow[rank] = {
                    "rank": rank,
                    "host": host,
                    "reason": f"computes {pace / usual_pace:.1f} times slower",
                }
            elif wait > usual_wait + DELAY_SHARE:
                slow[rank] = {
                    "rank": rank,
                    "host": host,
                    "reason": f"waits for its data {wait:.0%} of the time",
                }
        self._streaks = {rank: self._streaks.get(rank, 0) + 1 for rank in slow}
        return [slow[rank] for rank in slow if self._streaks[rank] == WINDOWS_IN_A_ROW]
