"""The rows of a run, mixed from its sources. Any row can be read without reading those before it.

Each source's rows fall due at even intervals on one timeline, as often as its share of tokens needs.
Row i is the i-th to fall due, which a bisection finds without visiting those before it.
"""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from launcher.data.cache.index import SourceRows
from launcher.data.sampling.shuffle import mix_numbers, permute, positions_within
from launcher.data.tokenizers.encode import NO_LOSS, Tokens
from launcher.runs.manifest import MixtureState

IGNORED = -100
"""The target of a position that bears no loss: the `ignore_index` of torch's cross-entropy."""
# The interval between rows of the most frequent source. Times are integers, so that every machine agrees on them.
SHORTEST_PERIOD = 2**40


@dataclass(frozen=True)
class Batch:
    """The real tokens of some rows, end to end, with no padding."""

    inputs: NDArray[np.int64]
    """[tokens]"""
    targets: NDArray[np.int64]
    """[tokens]: the token that follows each input, or IGNORED."""
    positions: NDArray[np.int64]
    """[tokens]: from 0 in each document."""
    document_lengths: list[int]
    row_lengths: list[int]
    row_tasks: list[int]
    """Each row's source, as an index into `Mixture.tasks`."""

    @classmethod
    def of(cls, rows: list[tuple[int, list[Tokens]]]) -> "Batch":
        """From each row's task and documents. A document of n + 1 tokens fills n positions."""
        documents = [document for _, row in rows for document in row]
        nothing = [np.empty(0, np.uint32)]
        inputs = np.concatenate([document[:-1] for document in documents] or nothing) & ~NO_LOSS
        targets = np.concatenate([document[1:] for document in documents] or nothing).astype(np.int64)
        targets[targets >= NO_LOSS] = IGNORED
        document_lengths = [len(document) - 1 for document in documents]
        return cls(
            inputs=inputs.astype(np.int64),
            targets=targets,
            positions=positions_within(np.array(document_lengths, np.int64)),
            document_lengths=document_lengths,
            row_lengths=[sum(map(len, row)) - len(row) for _, row in rows],
            row_tasks=[task for task, _ in rows],
        )


@dataclass(frozen=True)
class SourceStream:
    """One source's rows, and how much of them a mixture takes."""

    rows: SourceRows
    weight: float
    """Its share of tokens, in any unit."""
    passes: float | None
    """None: without end."""

    @property
    def row_limit(self) -> int | None:
        # Rounded first, since 0.1 * 30 is a little over 3.
        return None if self.passes is None else math.ceil(round(self.passes * self.rows.rows, 6))


class Mixture:
    """A task is a source, by its index in `streams`.

    The timeline starts at `first_row`, by which each source had given as many rows as `taken` says.
    """

    def __init__(
        self, streams: list[SourceStream], seed: int, first_row: int = 0, taken: list[int] | None = None
    ) -> None:
        self.streams = streams
        self.seed = seed
        self.state = MixtureState(
            limits=[stream.row_limit for stream in streams], first_row=first_row, taken=taken or [0] * len(streams)
        )
        self._limits = [
            None if limit is None else max(0, limit - before)
            for limit, before in zip(self.state.limits, self.state.taken, strict=True)
        ]
        row_rates = [stream.weight * stream.rows.rows / stream.rows.tokens for stream in streams]
        self._periods = [round(SHORTEST_PERIOD * max(row_rates) / rate) for rate in row_rates]
        self.length = None if None in self._limits else first_row + sum(limit or 0 for limit in self._limits)
        """Rows, or None if they never run out."""

    @property
    def tasks(self) -> list[str]:
        """The sources' names."""
        return [stream.rows.name for stream in self.streams]

    def batch(self, start: int, count: int) -> Batch:
        """Rows `start` and on. Fewer than `count`, or none, past the end of a finite mixture."""
        return Batch.of([(task, self._read(task, number)) for task, number in self._schedule(start, count)])

    def documents(self, row: int) -> list[Tokens]:
        """One row's documents as the cache holds them, with NO_LOSS set and the last target included."""
        return [tokens for task, number in self._schedule(row, 1) for tokens in self._read(task, number)]

    def continuing(self, earlier: MixtureState, rows: int) -> "Mixture":
        """The same sources, for a run that has consumed `rows` rows under other limits, such as fewer epochs.

        Had these limits held from the start, a source that ran out early would have given more of those rows. So the
        timeline starts anew, and each source goes on from where it really is.
        """
        streams = [
            replace(stream, passes=None if limit is None else limit / stream.rows.rows)
            for stream, limit in zip(self.streams, earlier.limits, strict=True)
        ]
        taken = Mixture(streams, self.seed, earlier.first_row, earlier.taken).counts(rows)
        unbroken = Mixture(self.streams, self.seed, earlier.first_row, earlier.taken)
        return unbroken if unbroken.counts(rows) == taken else Mixture(self.streams, self.seed, rows, taken)

    def counts(self, rows: int) -> list[int]:
        """How many of the first `rows` rows come from each source."""
        return [before + since for before, since in zip(self.state.taken, self._counts_since_start(rows), strict=True)]

    def sources_used_up(self, rows: int) -> int:
        """By the first `rows` rows. Each changes the mixture."""
        if len(self.streams) == 1 or all(limit is None for limit in self._limits):
            return 0
        return sum(count == limit for count, limit in zip(self._counts_since_start(rows), self._limits, strict=True))

    def _counts_since_start(self, rows: int) -> list[int]:
        if self.length is not None:
            rows = min(rows, self.length)
        rows = max(0, rows - self.state.first_row)
        if len(self.streams) == 1:
            return [rows]
        # No two rows fall due together, so there is a time before which exactly that many do.
        earliest = 0
        latest = (2 * rows + 2) * max(self._periods) * len(self.streams)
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
        return (2 * number + 1) * self._periods[task] * len(self.streams) + task

    def _due_before(self, time: int) -> list[int]:
        """The inverse of `_due`, for each task."""
        counts = []
        for task, (period, limit) in enumerate(zip(self._periods, self._limits, strict=True)):
            count = ((time - task - 1) // (period * len(self.streams)) + 1) // 2
            counts.append(count if limit is None else min(count, limit))
        return counts

    def _schedule(self, start: int, count: int) -> Iterator[tuple[int, int]]:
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
            yield task, self.state.taken[task] + number
            if number + 1 != self._limits[task]:
                heapq.heappush(queue, (self._due(task, number + 1), task, number + 1))

    def _read(self, task: int, number: int) -> list[Tokens]:
        source = self.streams[task].rows
        epoch, place = divmod(number, source.rows)
        return source.read(permute(place, source.rows, mix_numbers(self.seed, task, epoch)))
