"""Which source each row of one phase of a mixture comes from.

Each source's rows fall due at even intervals on one timeline, as often as its share of tokens needs.
Row i is the i-th to fall due, which a bisection finds without visiting those before it.
"""

import heapq
from collections.abc import Iterator, Sequence

from launcher.data.sampling.rows import Rows
from launcher.runs.manifest import MixturePhase

# The interval between rows of the most frequent source. Times are integers, so that every machine agrees on them.
SHORTEST_PERIOD = 2**40


class Timeline:
    """A task is a source, by its index in the phase's lists. Rows are numbered from the run's first."""

    def __init__(self, phase: MixturePhase, sources: Sequence[Rows]) -> None:
        self.phase = phase
        self._limits = [
            (None if limit is None else max(0, limit - before)) if weight else 0
            for weight, limit, before in zip(phase.weights, phase.limits, phase.taken, strict=True)
        ]
        rates = [weight * source.rows / source.tokens for weight, source in zip(phase.weights, sources, strict=True)]
        self._periods = [round(SHORTEST_PERIOD * max(rates) / rate) if rate else SHORTEST_PERIOD for rate in rates]
        self.end = None if None in self._limits else phase.first_row + sum(limit or 0 for limit in self._limits)
        """The row at which all of its sources are used up, if they ever are."""

    def counts(self, rows: int) -> list[int]:
        """How many of the run's first `rows` rows come from each source."""
        return [before + since for before, since in zip(self.phase.taken, self._counts_since_start(rows), strict=True)]

    def has_rows_left(self, rows: int) -> list[bool]:
        """For each source, after the run's first `rows` rows."""
        if not any(self._limits):  # None can run out in between, and so there is nothing to count.
            return [limit is None for limit in self._limits]
        return [count != limit for count, limit in zip(self._counts_since_start(rows), self._limits, strict=True)]

    def schedule(self, start: int, count: int) -> Iterator[tuple[int, int]]:
        """For each row, its task, and how many of that task's rows come before it."""
        queue = [
            (self._due(task, number), task, number)
            for task, number in enumerate(self._counts_since_start(start))
            if number != self._limits[task]
        ]
        heapq.heapify(queue)
        for _ in range(count):
            if not queue:
                return
            _, task, number = heapq.heappop(queue)
            yield task, self.phase.taken[task] + number
            if number + 1 != self._limits[task]:
                heapq.heappush(queue, (self._due(task, number + 1), task, number + 1))

    def _counts_since_start(self, rows: int) -> list[int]:
        if self.end is not None:
            rows = min(rows, self.end)
        rows = max(0, rows - self.phase.first_row)
        if len(self._periods) == 1:
            return [rows]
        # No two rows fall due together, so there is a time before which exactly that many do.
        earliest = 0
        latest = (2 * rows + 2) * max(self._periods) * len(self._periods)
        while True:
            time = (earliest + latest) // 2
            counts = self._due_before(time)
            if sum(counts) == rows:
                return counts
            if sum(counts) < rows:
                earliest = time + 1
            else:
                latest = time

    def _due(self, task: int, number: int) -> int:
        """When a task's row falls due: in the middle of its interval. The task's own number breaks ties."""
        return (2 * number + 1) * self._periods[task] * len(self._periods) + task

    def _due_before(self, time: int) -> list[int]:
        """The inverse of `_due`, for each task."""
        counts = []
        for task, (period, limit) in enumerate(zip(self._periods, self._limits, strict=True)):
            count = ((time - task - 1) // (period * len(self._periods)) + 1) // 2
            counts.append(count if limit is None else min(count, limit))
        return counts
