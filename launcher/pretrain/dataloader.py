"""This rank's micro-batches, read ahead. Reading ahead changes nothing: each is a function of its place."""

import math
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

from launcher.config.parallel import BatchLayout
from launcher.config.training import DataSettings
from launcher.data.cache.blocks import CacheError
from launcher.data.sampling.mixture import Batch, Mixture
from launcher.pretrain.model.inputs import Collator, MicroBatch
from launcher.runs.manifest import TrainState


@dataclass(frozen=True)
class DataLoader:
    mixture: Mixture
    collator: Collator
    layout: BatchLayout
    settings: DataSettings

    def steps(self, state: TrainState) -> Generator[list[MicroBatch], None, None]:
        """The micro-batches of each step, from `state.rows` until the data ends. Close it to end its threads."""
        starts = self._step_starts(replace(state))
        if not self.settings.dataloader_num_workers:
            yield from map(self.read_step, starts)
            return

        steps_ahead = math.ceil(self.settings.dataloader_prefetch_factor / self.layout.grad_accum)
        pool = ThreadPoolExecutor(
            self.settings.dataloader_num_workers, "dataloader", self.collator.context.adopt_thread
        )
        pending: deque[Future[list[MicroBatch]]] = deque()
        try:
            for start in starts:
                pending.append(pool.submit(self.read_step, start))
                if len(pending) > steps_ahead:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def read_step(self, first_row: int) -> list[MicroBatch]:
        starts = self.layout.micro_batch_starts(first_row, self.collator.context.dp_rank)
        try:
            return [self.collator.collate(self.mixture.batch(start, self.layout.batch_size)) for start in starts]
        except CacheError as error:
            # The other ranks are in the step already, so this one goes through it too, and then tells them.
            return [replace(self.collator.collate(Batch.of([])), error=error) for _ in starts]

    def _step_starts(self, state: TrainState) -> Iterator[int]:
        row = state.rows
        while self.mixture.length is None or row < self.mixture.length:
            yield row
            row = state.first_kept_row(row + self.layout.global_batch_size)
