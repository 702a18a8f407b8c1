"""Preparing a run's data once per node, for all of its ranks."""

from launcher import progress
from launcher.console import ProgressBar
from launcher.data.config import DataConfig
from launcher.data.prepare import prepare_data
from launcher.data.run_data import RunData
from launcher.data.tokenizers.base import Tokenizer
from launcher.errors import InputError
from launcher.pretrain.distributed.context import DistributedContext
from launcher.storage import digest


def prepare_shared_data(config: DataConfig, tokenizer: Tokenizer, context: DistributedContext) -> RunData:
    """Every rank calls this. The first of each node tokenises, on all of its cores; the rest then read the cache."""
    bar = ProgressBar(plain=context.is_main)

    def show(share: float) -> None:
        progress.report(phase=progress.PREPARING, prepared=share)
        bar.show("preparing", share, 1)

    data = None
    if context.local_rank == 0:
        try:
            data = prepare_data(config, tokenizer, show)
        finally:
            bar.close()
    context.barrier()
    if data is None:
        data = prepare_data(config, tokenizer, show)
    phases = digest([phase.to_json() for phase in data.train.phases])
    by_rank = context.all_gather((data.fingerprint + phases, data.train.readable_from))
    if len({rows for rows, _ in by_rank}) > 1:
        raise InputError("The nodes read different data under the same paths.", "Put the data on a shared file system.")
    # Where each node has a cache of its own, only some may still have a source that was dropped.
    data.train.readable_from = max(row for _, row in by_rank)
    progress.report(phase=progress.STARTING)
    return data
