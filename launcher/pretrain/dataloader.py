"""This rank's micro-batches, read ahead. Reading ahead changes nothing: each is a function of its place."""

import itertools
import math
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch

from launcher.config.parallel import BatchLayout
from launcher.config.training import DataSettings
from launcher.data.sampling.mixture import Mixture
from launcher.pretrain.model.inputs import Collator, MicroBatch


@dataclass(frozen=True)
class DataLoader:
    mixture: Mixture
    collator: Collator
    layout: BatchLayout
    settings: DataSettings

    def steps(self, first_row: int = 0) -> Generator[list[MicroBatch], None, None]:
        """The micro-batches of each step, from `first_row` until the data ends. Close it to end its threads."""
        starts = self._step_starts(first_row)
        if not self.settings.dataloader_num_workers:
            yield from map(self._read_step, starts)
            return

        steps_ahead = math.ceil(self.settings.dataloader_prefetch_factor / self.layout.grad_accum)
        pool = ThreadPoolExecutor(self.settings.dataloader_num_workers, "dataloader", self._init_thread)
        pending: deque[Future[list[MicroBatch]]] = deque()
        try:
            for start in starts:
                pending.append(pool.submit(self._read_step, start))
                if len(pending) > steps_ahead:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _step_starts(self, first_row: int) -> Iterable[int]:
        if self.mixture.length is None:
            return itertools.count(first_row, self.layout.global_batch_size)
        return range(first_row, self.mixture.length, self.layout.global_batch_size)

    def _read_step(self, first_row: int) -> list[MicroBatch]:
        starts = self.layout.micro_batch_starts(first_row, self.collator.context.dp_rank)
        return [self.collator.collate(self.mixture.batch(start, self.layout.batch_size)) for start in starts]

    def _init_thread(self) -> None:
        context = self.collator.context
        if context.on_gpu:
            torch.cuda.set_device(context.device)  # Or pinning memory would open a CUDA context on GPU 0.
