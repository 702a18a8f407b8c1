"""The one home of the arithmetic between ranks, micro-batches and the global batch. It needs no torch."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from launcher.config.training import BatchSettings, ParallelSettings
from launcher.errors import InputError

MOST_AUTO_SHARDS = 256
"""In a longer ring, an all-gather's time goes on its hops, and small matrices are mostly padding."""
USUAL_RANKS_PER_NODE = 8


@dataclass(frozen=True)
class ParallelDims:
    """How the ranks are divided. Those that talk the most are neighbours, so that they share a node's fast links.

    The first three multiply to the number of ranks. `cp` and `ep` give the same ranks a second role.
    """

    dp_replicate: int = 1
    """Groups of ranks that each hold a whole copy of the model."""
    dp_shard: int = 1
    """Ranks over which FSDP shards a copy."""
    tp: int = 1
    """Ranks that split each layer, and see the same tokens."""
    cp: int = 1
    """Ranks that split each row's tokens. FSDP treats them as if each had rows of its own."""
    ep: int = 1
    """Ranks that split each layer's experts, out of the `model_shards`."""

    @classmethod
    def of(
        cls, parallel: ParallelSettings, world_size: int, model_counts: Mapping[str, int] | None = None
    ) -> "ParallelDims":
        """Raises InputError if the settings do not divide `world_size`.

        `model_counts` are what each size has to divide in the model, by key, so that the error suggests no other.
        """
        counts = model_counts or {}
        tp, cp, ep = parallel.tp_size, parallel.cp_size, parallel.ep_size
        _check_divides("tp_size", tp, world_size, f"the {world_size} processes", counts)
        ranks = world_size // tp
        what = f"the {ranks} groups of tp_size {tp}" if tp > 1 else f"the {world_size} processes"
        _check_divides("cp_size", cp, ranks, what, counts)
        replicas = _auto_replicas(ranks, tp, ep) if parallel.replicas == "auto" else parallel.replicas
        _check_divides("replicas", replicas, ranks, what, counts)
        shards = world_size // replicas
        _check_divides("ep_size", ep, shards, f"the {shards} processes{' of a replica' * (replicas > 1)}", counts)
        return cls(dp_replicate=replicas, dp_shard=ranks // replicas, tp=tp, cp=cp, ep=ep)

    @property
    def world_size(self) -> int:
        return self.dp_replicate * self.model_shards

    @property
    def ranks_per_row(self) -> int:
        return self.cp * self.tp

    @property
    def dp(self) -> int:
        """The groups of ranks that each see rows of their own."""
        return self.world_size // self.ranks_per_row

    @property
    def fsdp_ranks(self) -> int:
        """Those over which FSDP averages a gradient."""
        return self.dp_replicate * self.dp_shard

    @property
    def model_shards(self) -> int:
        """The ranks that hold one copy of the model between them."""
        return self.dp_shard * self.tp

    @property
    def ep_shard(self) -> int:
        """Ranks over which FSDP shards the experts of one rank in `ep`."""
        return self.model_shards // self.ep

    @property
    def mesh_shape(self) -> dict[str, int]:
        """The device mesh's dimensions by name, the outermost first."""
        return {"dp_replicate": self.dp_replicate, "dp_shard": self.dp_shard, "tp": self.tp}

    @property
    def expert_mesh_shape(self) -> dict[str, int]:
        """The same ranks, as they hold the experts where `ep` is above 1."""
        return {"dp_replicate": self.dp_replicate, "dp_shard": self.ep_shard, "ep": self.ep}

    def dp_rank(self, rank: int) -> int:
        return rank // self.ranks_per_row

    def cp_rank(self, rank: int) -> int:
        return rank // self.tp % self.cp

    def tp_rank(self, rank: int) -> int:
        return rank % self.tp

    def copy_index(self, rank: int, copies: int) -> int:
        """Of the `copies` ranks that hold the same shard of a tensor, which one `rank` is."""
        if copies == self.world_size:
            return rank
        within_replica = copies // self.dp_replicate  # 1; or `tp`, for a tensor that it does not split.
        return rank // self.model_shards * within_replica + rank % within_replica


def divisors(number: int) -> list[int]:
    small = [one for one in range(1, math.isqrt(number) + 1) if number % one == 0]
    return sorted({*small, *(number // one for one in small)})


def listed(sizes: Iterable[int]) -> str:
    return ", ".join(map(str, sizes))


def _check_divides(key: str, size: int, ranks: int, what: str, model_counts: Mapping[str, int]) -> None:
    if ranks % size:
        suiting = math.gcd(ranks, model_counts.get(key, ranks))
        which = "These suit the model and the ranks" if key in model_counts else "These do"
        hint = f"{which}: {listed(divisors(suiting))}. Change --{key}, or --n_gpus and --nnodes."
        raise InputError(f"{key} {size} does not divide {what}.", hint)


def _auto_replicas(ranks: int, tp: int, ep: int) -> int:
    """The fewest that keep the rings short and made of whole nodes; or 1, if no number does."""
    if ranks <= MOST_AUTO_SHARDS:
        return 1
    unit = math.lcm(USUAL_RANKS_PER_NODE, ep)
    shards = [one for one in divisors(ranks) if one <= MOST_AUTO_SHARDS and one * tp % unit == 0]
    return ranks // max(shards, default=ranks)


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
