"""This rank's micro-batches, read ahead. Reading ahead changes nothing: each is a function of its place."""

import itertools
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor

from launcher.config.job import TrainJob
from launcher.config.parallel import BatchLayout
from launcher.data.sampling.mixture import Mixture
from launcher.pretrain.network import Inputs, Network


def feed(
    network: Network, mixture: Mixture, layout: BatchLayout, first_row: int, job: TrainJob
) -> Generator[list[Inputs], None, None]:
    """The micro-batches of each update, from `first_row` until the data ends."""
    world = network.world

    def read(start: int) -> list[Inputs]:
        own = start + world.data_rank * layout.batch_size
        starts = range(own, start + layout.global_batch_size, layout.dp * layout.batch_size)
        return [network.prepare(mixture.batch(row, layout.batch_size)) for row in starts]

    end = mixture.length
    updates = itertools.takewhile(
        lambda row: end is None or row < end, itertools.count(first_row, layout.global_batch_size)
    )
    if not job.data.dataloader_num_workers:
        yield from map(read, updates)
        return
    pool = ThreadPoolExecutor(job.data.dataloader_num_workers, "feed", network.use_device)
    try:
        ahead = -(-job.data.dataloader_prefetch_factor // layout.grad_accum)
        ready = deque(pool.submit(read, start) for start in itertools.islice(updates, ahead))
        while ready:
            ready.extend(pool.submit(read, start) for start in itertools.islice(updates, 1))
            yield ready.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def evaluation_batches(network: Network, mixture: Mixture, job: TrainJob, batch_size: int) -> Iterator[Inputs]:
    layout = BatchLayout(network.world.data_ranks, batch_size, 1)
    return itertools.chain.from_iterable(feed(network, mixture, layout, 0, job))
