"""Noticing a rank that is steadily slower than the rest.

Collectives make every rank's step take equally long, so this compares only work that has none: the head's product,
for the device's speed, and the wait for data, for the host's and the file system's.
"""

import contextlib
import socket
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from launcher.pretrain.distributed.context import DistributedContext
from launcher.runs.metrics import SlowRank

WINDOW_STEPS = 20
"""The ranks are compared once in so many steps."""
WINDOWS_IN_A_ROW = 3
"""A rank is named when it has been slow for so long."""
SLOWER_BY = 1.4
EXTRA_WAIT_SHARE = 0.15


class Stopwatch:
    """Times work on the device without waiting for it. It does nothing on a lone rank."""

    def __init__(self, context: DistributedContext) -> None:
        self.context = context
        self._tokens = 0
        self._cpu_seconds = 0.0
        self._gpu_laps: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @contextlib.contextmanager
    def timing(self, tokens: int) -> Iterator[None]:
        if self.context.world_size == 1:
            yield
            return
        if self.context.on_gpu:
            start = _recorded_event()
            yield
            self._gpu_laps.append((start, _recorded_event()))
        else:
            began = time.perf_counter()
            yield
            self._cpu_seconds += time.perf_counter() - began
        self._tokens += tokens

    def take_seconds_per_token(self) -> float:
        """Since the last call. The device must have finished the timed work."""
        gpu_seconds: float = sum(start.elapsed_time(end) for start, end in self._gpu_laps) / 1000
        seconds_per_token = (self._cpu_seconds + gpu_seconds) / max(1, self._tokens)
        self._tokens = 0
        self._cpu_seconds = 0.0
        self._gpu_laps.clear()
        return seconds_per_token


def _recorded_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


@dataclass(frozen=True)
class RankTiming:
    """One rank's, over one window."""

    host: str
    seconds_per_token: float
    data_wait_share: float


class StragglerDetector:
    def __init__(self, context: DistributedContext, stopwatch: Stopwatch) -> None:
        self.context = context
        self.stopwatch = stopwatch
        self._steps = 0
        self._seconds = 0.0
        self._data_seconds = 0.0
        self._slow_windows: dict[int, int] = {}  # In a row, by rank.

    def record_step(self, step: int, seconds: float, data_seconds: float) -> list[SlowRank]:
        """Every rank calls this after each step. Rank 0 gets the ranks that are newly found slow."""
        self._steps += 1
        self._seconds += seconds
        self._data_seconds += data_seconds
        if self.context.world_size == 1 or self._steps % WINDOW_STEPS:
            return []
        own = RankTiming(
            host=socket.gethostname(),
            seconds_per_token=self.stopwatch.take_seconds_per_token(),
            data_wait_share=self._data_seconds / self._seconds,
        )
        self._seconds = 0.0
        self._data_seconds = 0.0
        timings = self.context.gather(own)
        return self.compare(step, timings) if timings else []

    def compare(self, step: int, timings: list[RankTiming]) -> list[SlowRank]:
        """Takes one window's timings, in the order of the ranks."""
        usual_time = statistics.median_low(timing.seconds_per_token for timing in timings)
        usual_wait = statistics.median_low(timing.data_wait_share for timing in timings)
        reasons = {}
        for rank, timing in enumerate(timings):
            if usual_time and timing.seconds_per_token > SLOWER_BY * usual_time:
                reasons[rank] = f"computes {timing.seconds_per_token / usual_time:.1f} times slower"
            elif timing.data_wait_share > usual_wait + EXTRA_WAIT_SHARE:
                reasons[rank] = f"waits for its data {timing.data_wait_share:.0%} of the time"
        self._slow_windows = {rank: self._slow_windows.get(rank, 0) + 1 for rank in reasons}
        return [
            SlowRank(step=step, rank=rank, host=timings[rank].host, reason=reason)
            for rank, reason in reasons.items()
            if self._slow_windows[rank] == WINDOWS_IN_A_ROW
        ]
