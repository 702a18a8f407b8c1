"""The memory that one rank of the bundled trainer needs, counted tensor by tensor at each moment where it can peak."""

from dataclasses import dataclass

from launcher.config.parallel import BatchLayout
from launcher.config.training import TrainSettings
from launcher.sizing.policy import STATE_BYTES, defers_reduction, loss_chunk_tokens
from launcher.sizing.shape import Shape, shape_of
from launcher.storage import Json
from launcher.units import GIB

PARTS = ("weights", "gradients", "optimizer", "activations", "logits")
CONTEXT_BYTES, NCCL_BYTES, FRAGMENTATION = 0.8 * GIB, 1.2 * GIB, 0.04
CHECKPOINT_BYTES = 12
"""For a parameter: the fp32 weight and Adam's two moments."""


@dataclass(frozen=True)
class Setup:
    shape: Shape
    train: TrainSettings
    layout: BatchLayout
    precision: str
    offload: bool
    on_gpu: bool = True

    @property
    def shards(self) -> int:
        return self.layout.data_ranks // self.train.replicas

    @property
    def ranks(self) -> int:
        return self.layout.data_ranks * self.train.tp_size

    @property
    def block(self) -> float:
        """The parameters of one block that a rank computes with."""
        return self.shape.block_matrices / self.train.tp_size + self.shape.block_vectors

    @property
    def own_parameters(self) -> float:
        return (self.shape.layers * self.block + self.shape.outside_blocks) / self.shards

    @property
    def host_bytes(self) -> float:
        """For one rank, under offload or with async_save."""
        return self.own_parameters * (STATE_BYTES * self.offload + CHECKPOINT_BYTES * self.train.async_save)


@dataclass(frozen=True)
class Estimate:
    parts: dict[str, float]
    """At the moment when the GPU is fullest."""
    overhead: float
    tensors: float
    """The most that tensors alone ever take."""

    @property
    def total(self) -> float:
        return sum(self.parts.values()) + self.overhead

    @property
    def range(self) -> tuple[float, float]:
        margin = 0.1 * sum(self.parts.values()) + self.overhead / 2
        return self.total - margin, self.total + margin


def estimate(setup: Setup) -> Estimate:
    moments = _moments(setup)
    # FSDP makes sharded gradients on a stream of its own, and CUDA's allocator keeps a pool for each stream.
    # So their memory stays reserved in the first two moments, when they do not exist yet.
    pool = 4 * setup.own_parameters * (setup.shards > 1 and not setup.offload and setup.layout.grad_accum == 1)
    parts, idle = max(((one, pool * (at < 2)) for at, one in enumerate(moments)), key=lambda m: sum(m[0]) + m[1])
    overhead = idle + CONTEXT_BYTES + NCCL_BYTES * (setup.ranks > 1) + FRAGMENTATION * sum(parts)
    return Estimate(dict(zip(PARTS, parts, strict=True)), overhead, max(map(sum, moments)))


def estimate_for(manifest: Json, train: TrainSettings, layout: BatchLayout, offload: bool) -> float | None:
    """The bytes of tensors that a running trainer was expected to peak at."""
    shape = shape_of(manifest["model"])
    return estimate(Setup(shape, train, layout, manifest["precision"], offload)).tensors if shape else None


def _moments(setup: Setup) -> list[tuple[float, float, float, float, float]]:
    """Bytes of each of PARTS: in the loss, in the last and the first block's backward pass, and at the end."""
    shape, train, layout = setup.shape, setup.train, setup.layout
    size = 4 if setup.precision == "fp32" else 2
    tokens, width, block, outside = (
        layout.batch_size * train.max_length,
        shape.width,
        setup.block,
        shape.outside_blocks,
    )
    uses_fsdp = setup.ranks > 1 or size == 2 or setup.offload
    own = 0 if setup.offload else 4 * setup.own_parameters
    accumulates = layout.grad_accum > 1
    deferred = accumulates and defers_reduction(shape.parameters, setup.shards)

    # Gradients that earlier micro-batches left; and those of the blocks once this one has passed them all.
    earlier = 4 * setup.own_parameters * setup.shards if deferred else own * accumulates
    of_blocks = earlier if accumulates else own * (1 - outside / setup.shards / setup.own_parameters)
    # FSDP keeps the outermost weights gathered, and prefetches one block while it works on another.
    root = size * outside * uses_fsdp
    gathered = size * block * (2 if setup.shards > 1 else 1) * uses_fsdp
    # A block's whole gradient, and the fp32 copy of the one before, which is still being reduced.
    reducing = (size + 4 * (setup.shards > 1)) * block if uses_fsdp else 0
    head = size * shape.embedding

    # What a block keeps for its backward pass. A norm keeps its input in fp32, and its result before and after
    # the weight; attention keeps q, k, v and its output; the MLP keeps gate, activation, up and product.
    ffn, query = shape.ffn / train.tp_size, shape.query_width / train.tp_size
    norm = 2 * size if train.compile else 4 + 2 * size
    head_norms = (query + shape.kv_width / train.tp_size) * (4 + size) * shape.qk_norm
    kept = tokens * (2 * norm * width + size * (4 * query + (3 if train.compile else 4) * ffn) + head_norms)
    between = tokens * size * width
    waiting = shape.layers * (between if train.use_checkpoint else kept)
    in_flight = tokens * size * (2 * ffn + width)

    scored = tokens / train.tp_size
    logits = min(scored, loss_chunk_tokens(shape.vocabulary, setup.on_gpu)) * shape.vocabulary
    per_logit = 4 if size == 4 else 4 if train.compile else 8
    in_loss = max(per_logit * logits, (size * logits + head) * (size == 2))
    around_loss = tokens * width * (4 + 3 * size) + size * scored * width * 2

    embedding_grad = head * (2 if shape.tied else 1)
    last_reduction = 4 * outside * (1 + 1 / setup.shards) if setup.shards > 1 else 4 * outside * (size == 2)
    return [
        (own + root, earlier + 4 * shape.embedding, 2 * own, waiting + around_loss, in_loss),
        (
            own + root + gathered,
            earlier + head + reducing / 2,
            2 * own,
            waiting + kept * train.use_checkpoint + in_flight,
            0,
        ),
        (own + root + gathered / 2, of_blocks + head + reducing, 2 * own, kept + in_flight, 0),
        (own + root, of_blocks + head + embedding_grad, 2 * own, between, 0),
        (own, of_blocks + size * outside + last_reduction * uses_fsdp, 2 * own, 0, 0),
    ]
