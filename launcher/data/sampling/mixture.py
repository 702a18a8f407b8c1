"""The rows of a run, mixed from its sources. Any row can be read without reading those before it."""

import bisect
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from launcher.config.dataset import LaterWeights, weight_after
from launcher.data.sampling.rows import Rows
from launcher.data.sampling.shuffle import mix_numbers, permute, positions_within
from launcher.data.sampling.timeline import Timeline
from launcher.data.tokenizers.encode import NO_LOSS, Tokens
from launcher.runs.manifest import MixturePhase

IGNORED = -100
"""The target of a position that bears no loss: the `ignore_index` of torch's cross-entropy."""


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

    def tokens_by_task(self) -> Counter[int]:
        tokens: Counter[int] = Counter()
        for task, length in zip(self.row_tasks, self.row_lengths, strict=True):
            tokens[task] += length
        return tokens


@dataclass(frozen=True)
class SourceStream:
    """One source's rows, and how much of them a launch asks for."""

    rows: Rows
    weight: float
    """Its share of tokens at step 0, in any unit."""
    passes: float | None
    """None: without end."""
    later_weights: LaterWeights = ()
    may_repeat: bool = True
    path: str = ""
    """The real one, where the source has no name but the way in which that was typed."""

    def for_epochs(self, epochs: float | None) -> "SourceStream":
        return replace(self, passes=epochs if self.may_repeat else min(1.0, epochs or 1.0))

    @property
    def row_limit(self) -> int | None:
        # Rounded first, since 0.1 * 30 is a little over 3.
        return None if self.passes is None else math.ceil(round(self.passes * self.rows.rows, 6))

    @property
    def is_dropped(self) -> bool:
        return not (self.weight or self.later_weights)


def phase_of(
    streams: list[SourceStream], step: int, first_row: int = 0, taken: list[int] | None = None
) -> MixturePhase:
    """With the weights that hold after so many steps."""
    return MixturePhase(
        step=step,
        first_row=first_row,
        taken=taken or [0] * len(streams),
        weights=[weight_after(step, stream.weight, stream.later_weights) for stream in streams],
        limits=[stream.row_limit for stream in streams],
    )


class Mixture:
    """A task is a source, by its index in `streams`. Without `phases`, their first weights hold throughout."""

    def __init__(
        self, streams: list[SourceStream], seed: int, phases: list[MixturePhase] | None = None, readable_from: int = 0
    ) -> None:
        self.streams = streams
        self.seed = seed
        self.readable_from = readable_from
        """Earlier rows may be of a source that is gone."""
        self.phases = phases or [phase_of(streams, 0)]
        self._timelines = [Timeline(phase, [stream.rows for stream in streams]) for phase in self.phases]
        self.length = self._timelines[-1].end
        """Rows, or None if they never run out."""

    @property
    def tasks(self) -> list[str]:
        """The sources' names."""
        return [stream.rows.name for stream in self.streams]

    @property
    def sources(self) -> list[Rows]:
        """Without those that the run has dropped."""
        return [stream.rows for stream in self.streams if not stream.is_dropped]

    def batch(self, start: int, count: int) -> Batch:
        """Rows `start` and on. Fewer than `count`, or none, past the end of a finite mixture."""
        return Batch.of([(task, self._read(task, number)) for task, number in self._schedule(start, count)])

    def first_rows(self, count: int) -> Batch:
        return self.batch(self.readable_from, count)

    def documents(self, row: int) -> list[Tokens]:
        """One row's documents as the cache holds them, with NO_LOSS set and the last target included."""
        return [tokens for task, number in self._schedule(row, 1) for tokens in self._read(task, number)]

    def counts(self, rows: int) -> list[int]:
        """How many of the first `rows` rows come from each source."""
        return self._timelines[self._phase_number(rows)].counts(rows)

    def phase_at(self, row: int) -> MixturePhase:
        return self.phases[self._phase_number(row)]

    def shares_at(self, row: int) -> list[float]:
        """Of the tokens that are drawn there. A source that is used up has none."""
        timeline = self._timelines[self._phase_number(row)]
        weights = [
            weight * has for weight, has in zip(timeline.phase.weights, timeline.has_rows_left(row), strict=True)
        ]
        return [weight / (sum(weights) or 1) for weight in weights]

    def _phase_number(self, row: int) -> int:
        return max(0, bisect.bisect(self.phases, row, key=lambda phase: phase.first_row) - 1)

    def _schedule(self, start: int, count: int) -> Iterator[tuple[int, int]]:
        end = start + count
        for number in range(self._phase_number(start), self._phase_number(end - 1) + 1):
            stop = min(end, self.phases[number + 1].first_row) if number + 1 < len(self.phases) else end
            yield from self._timelines[number].schedule(start, stop - start)
            start = stop

    def _read(self, task: int, number: int) -> list[Tokens]:
        source = self.streams[task].rows
        epoch, place = divmod(number, source.rows)
        return source.read(permute(place, source.rows, mix_numbers(self.seed, task, epoch)))
