"""The arithmetic between ranks, micro-batches and the global batch."""

from dataclasses import dataclass

from launcher.config.training import TrainSettings
from launcher.errors import InputError
from launcher.storage import Json


@dataclass(frozen=True)
class BatchLayout:
    data_ranks: int
    batch_size: int
    grad_accum: int

    @property
    def rows(self) -> int:
        return self.data_ranks * self.batch_size * self.grad_accum


def data_ranks(train: TrainSettings, world_size: int) -> int:
    if world_size % train.tp_size:
        raise InputError(
            f"tp_size {train.tp_size} does not divide the {world_size} processes.",
            "Change --tp_size, or --n_gpus and --nnodes.",
        )
    ranks = world_size // train.tp_size
    if ranks % train.replicas:
        raise InputError(
            f"replicas {train.replicas} does not divide the {ranks} data-parallel ranks.",
            "Change --replicas.",
        )
    return ranks


def batch_layout(train: TrainSettings, world_size: int, stored: Json | None = None) -> BatchLayout:
    """`stored` describes the checkpoint being resumed, whose global batch is kept unless told otherwise."""
    ranks, rows = data_ranks(train, world_size), train.global_batch_size
    if rows is not None:
        step = ranks * train.batch_size
        if rows % step or train.grad_accum not in (1, rows // step):
            factors = f"batch_size {train.batch_size} x {ranks} data-parallel ranks"
            factors += f" x grad_accum {train.grad_accum}" * (train.grad_accum > 1)
            raise InputError(
                f"global_batch_size {rows} cannot be made of {factors}.",
                f"Use a multiple of {step}, such as {max(1, round(rows / step)) * step}, and leave grad_accum out.",
            )
        return BatchLayout(ranks, train.batch_size, rows // step)
    if not stored or any(stored["settings"][key] != getattr(train, key) for key in ("batch_size", "grad_accum")):
        return BatchLayout(ranks, train.batch_size, train.grad_accum)
    rows = stored["global_batch_size"]
    if rows % ranks:
        raise InputError(
            f"The run's global batch of {rows} rows cannot be split over {ranks} data-parallel ranks.",
            f"Use a number of ranks that divides {rows}, or change it: --global_batch_size {ranks * train.batch_size}.",
        )
    size = max(size for size in range(1, train.batch_size + 1) if rows // ranks % size == 0)
    return BatchLayout(ranks, size, rows // ranks // size)
