"""The one home of the arithmetic between ranks, micro-batches and the global batch. It needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass

from launcher.config.training import BatchSettings, ParallelSettings
from launcher.errors import InputError


@dataclass(frozen=True)
class ParallelDims:
    """How the ranks are divided. Tensor-parallel ranks are neighbours, so that they share a node's fast links."""

    dp_replicate: int = 1
    """Groups of ranks that each hold a whole copy of the model."""
    dp_shard: int = 1
    """Ranks over which FSDP shards a copy."""
    tp: int = 1
    """Ranks that split each layer, and see the same rows."""

    @classmethod
    def of(cls, parallel: ParallelSettings, world_size: int) -> "ParallelDims":
        """Raises InputError if the settings do not divide `world_size`."""
        if world_size % parallel.tp_size:
            raise InputError(
                f"tp_size {parallel.tp_size} does not divide the {world_size} processes.",
                "Change --tp_size, or --n_gpus and --nnodes.",
            )
        dp = world_size // parallel.tp_size
        if dp % parallel.replicas:
            raise InputError(
                f"replicas {parallel.replicas} does not divide the {dp} data-parallel ranks.", "Change --replicas."
            )
        return cls(dp_replicate=parallel.replicas, dp_shard=dp // parallel.replicas, tp=parallel.tp_size)

    @property
    def dp(self) -> int:
        """The ranks that each see rows of their own."""
        return self.dp_replicate * self.dp_shard

    @property
    def world_size(self) -> int:
        return self.dp * self.tp

    @property
    def model_shards(self) -> int:
        """The ranks that hold one copy of the blocks between them."""
        return self.dp_shard * self.tp

    @property
    def mesh_shape(self) -> dict[str, int]:
        """The device mesh's dimensions by name, the outermost first."""
        return {"dp_replicate": self.dp_replicate, "dp_shard": self.dp_shard, "tp": self.tp}

    def dp_rank(self, rank: int) -> int:
        return rank // self.tp

    def tp_rank(self, rank: int) -> int:
        return rank % self.tp

    def copies(self, split_by_tp: bool) -> int:
        """How many ranks hold the same shard of a parameter, and so would count it in a norm."""
        return self.dp_replicate * (1 if split_by_tp else self.tp)


@dataclass(frozen=True)
class BatchLayout:
    """How the rows of one step are divided."""

    dp: int
    batch_size: int
    """Rows per micro-batch of one rank."""
    grad_accum: int

    @property
    def global_batch_size(self) -> int:
        return self.dp * self.batch_size * self.grad_accum

    def micro_batch_starts(self, first_row: int, dp_rank: int) -> range:
        """The first row of each of a rank's micro-batches, in the step that begins at `first_row`."""
        own_first_row = first_row + dp_rank * self.batch_size
        return range(own_first_row, first_row + self.global_batch_size, self.dp * self.batch_size)


@dataclass(frozen=True)
class StoredBatch:
    """The batch of the run that is being resumed: the two settings as they were given, and what they came to."""

    batch_size: int
    grad_accum: int
    global_batch_size: int


def batch_layout(batch: BatchSettings, dims: ParallelDims, stored: StoredBatch | None = None) -> BatchLayout:
    """A resume on another number of ranks keeps its global batch, unless the batch settings have changed."""
    if batch.global_batch_size is not None:
        return _split_given_batch(batch, batch.global_batch_size, dims.dp)
    if stored is None or (stored.batch_size, stored.grad_accum) != (batch.batch_size, batch.grad_accum):
        return BatchLayout(dims.dp, batch.batch_size, batch.grad_accum)
    rows = stored.global_batch_size
    if rows % dims.dp:
        raise InputError(
            f"The run's global batch of {rows} rows cannot be split over {dims.dp} data-parallel ranks.",
            f"Use a number of ranks that divides {rows}, "
            f"or change it: --global_batch_size {dims.dp * batch.batch_size}.",
        )
    rows_per_rank = rows // dims.dp
    batch_size = max(size for size in range(1, batch.batch_size + 1) if rows_per_rank % size == 0)
    return BatchLayout(dims.dp, batch_size, rows_per_rank // batch_size)


def _split_given_batch(batch: BatchSettings, rows: int, dp: int) -> BatchLayout:
    rows_at_once = dp * batch.batch_size
    grad_accum, left_over = divmod(rows, rows_at_once)
    if left_over or batch.grad_accum not in (1, grad_accum):
        factors = f"batch_size {batch.batch_size} x {dp} data-parallel ranks"
        if batch.grad_accum > 1:
            factors += f" x grad_accum {batch.grad_accum}"
        nearest = max(1, round(rows / rows_at_once)) * rows_at_once
        raise InputError(
            f"global_batch_size {rows} cannot be made of {factors}.",
            f"Use a multiple of {rows_at_once}, such as {nearest}, and leave grad_accum out.",
        )
    return BatchLayout(dp, batch.batch_size, grad_accum)


def check_tensor_parallel(hf_config: Mapping[str, object], tp_size: int) -> None:
    """Raises InputError unless the model's heads and feed-forward width can be split evenly."""
    for key in ("num_attention_heads", "num_key_value_heads", "intermediate_size"):
        count = hf_config.get(key)
        if isinstance(count, int) and count % tp_size:
            choices = [str(tp) for tp in range(1, 9) if count % tp == 0]
            raise InputError(
                f"tp_size {tp_size} does not divide the model's {key}, {count}.",
                f"Use one that does: {', '.join(choices)}.",
            )
