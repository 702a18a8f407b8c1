"""The rows of a run. Row i is a pure function of the records, the seed and i.

Each source's rows fall due at even intervals on one timeline, as often as its share of tokens needs.
Row i is the i-th to fall due, which a bisection finds without visiting those before it.
"""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from launcher.data.cache.index import SourceRows
from launcher.data.sampling.shuffle import mix_numbers, permute, positions_within
from launcher.data.tokenizers.encode import NO_LOSS, Tokens

IGNORED = -100
RESOLUTION = 2**40


@dataclass(frozen=True)
class Batch:
    """The real tokens of some rows, end to end, with no padding."""

    inputs: NDArray[np.int64]
    targets: NDArray[np.int64]
    positions: NDArray[np.int64]
    document_lengths: list[int]
    row_lengths: list[int]
    row_tasks: list[int]

    @classmethod
    def of(cls, rows: list[tuple[int, list[Tokens]]]) -> "Batch":
        documents = [document for _, row in rows for document in row]
        nothing = [np.empty(0, np.uint32)]
        inputs = np.concatenate([document[:-1] for document in documents] or nothing) & ~NO_LOSS
        targets = np.concatenate([document[1:] for document in documents] or nothing).astype(np.int64)
        targets[targets >= NO_LOSS] = IGNORED
        lengths = [len(document) - 1 for document in documents]
        positions = positions_within(np.array(lengths, np.int64))
        row_lengths = [sum(map(len, row)) - len(row) for _, row in rows]
        return cls(inputs.astype(np.int64), targets, positions, lengths, row_lengths, [task for task, _ in rows])


@dataclass(frozen=True)
class Stream:
    rows: SourceRows
    weight: float
    """Its share of tokens, in any unit."""
    passes: float | None
    """None: without end."""

    @property
    def limit(self) -> int | None:
        # Rounded first, since 0.1 * 30 is a little over 3.
        return None if self.passes is None else math.ceil(round(self.passes * self.rows.rows, 6))


class Mixture:
    def __init__(self, streams: list[Stream], seed: int) -> None:
        self.streams, self.seed = streams, seed
        self._limits = [stream.limit for stream in streams]
        rates = [stream.weight * stream.rows.rows / stream.rows.tokens for stream in streams]
        self._periods = [round(RESOLUTION * max(rates) / rate) for rate in rates]
        self.length = None if None in self._limits else sum(limit or 0 for limit in self._limits)
        """Rows, or None if they never run out."""

    @property
    def tasks(self) -> list[str]:
        return [stream.rows.name for stream in self.streams]

    def batch(self, start: int, count: int) -> Batch:
        """Rows `start` and on. Fewer than `count`, or none, past the end of a finite mixture."""
        return Batch.of([(task, self._read(task, number)) for task, number in self._schedule(start, count)])

    def documents(self, row: int) -> list[Tokens]:
        return [tokens for task, number in self._schedule(row, 1) for tokens in self._read(task, number)]

    def counts(self, rows: int) -> list[int]:
        """How many of the first `rows` rows come from each source."""
        rows = rows if self.length is None else min(rows, self.length)
        if len(self.streams) == 1:
            return [rows]
        low, high = 0, (2 * rows + 2) * max(self._periods) * len(self.streams)
        while (missing := rows - sum(counts := self._due_before(time := (low + high) // 2))) != 0:
            low, high = (time + 1, high) if missing > 0 else (low, time)
        return counts

    def _due(self, task: int, number: int) -> int:
        # The task's own number breaks ties.
        return (2 * number + 1) * self._periods[task] * len(self.streams) + task

    def _due_before(self, time: int) -> list[int]:
        tasks = len(self.streams)
        counts = [((time - task - 1) // (period * tasks) + 1) // 2 for task, period in enumerate(self._periods)]
        return [
            count if limit is None else min(count, limit) for count, limit in zip(counts, self._limits, strict=True)
        ]

    def _schedule(self, start: int, count: int) -> Iterator[tuple[int, int]]:
        queue = [(self._due(task, n), task, n) for task, n in enumerate(self.counts(start)) if n != self._limits[task]]
        heapq.heapify(queue)
        while queue and (count := count - 1) >= 0:
            _, task, number = heapq.heappop(queue)
            yield task, number
            if number + 1 != self._limits[task]:
                heapq.heappush(queue, (self._due(task, number + 1), task, number + 1))

    def _read(self, task: int, number: int) -> list[Tokens]:
        source = self.streams[task].rows
        epoch, place = divmod(number, source.rows)
        return source.read(permute(place, source.rows, mix_numbers(self.seed, task, epoch)))
