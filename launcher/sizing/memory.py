"""The memory that one rank of the bundled trainer needs, counted tensor by tensor at each moment where it can peak."""

from dataclasses import astuple, dataclass, replace

from launcher.config.parallel import BatchLayout, ParallelDims
from launcher.config.training import OptimizerName, ParallelSettings, Precision
from launcher.runs.speed import SpeedChoices
from launcher.sizing.policy import FP32_BYTES, STATE_BYTES, defers_reduction
from launcher.sizing.shape import Shape
from launcher.units import GIB

CONTEXT_BYTES = 0.8 * GIB
NCCL_BYTES = 1.2 * GIB
FRAGMENTATION = 0.04
CHECKPOINT_BYTES = 12
"""Per parameter: the fp32 weight and Adam's two moments."""
PINNED_ROUNDING = 1.4
"""torch rounds each piece of pinned memory up to a power of two."""


@dataclass(frozen=True)
class Workload:
    """All that decides a rank's memory."""

    shape: Shape
    dims: ParallelDims
    layout: BatchLayout
    max_length: int
    parallel: ParallelSettings
    precision: Precision
    """What the setting came to, as `offload` is."""
    offload: bool
    speed: SpeedChoices
    on_gpu: bool = True
    optimizer: OptimizerName = "adamw"

    @property
    def element_bytes(self) -> int:
        """Of an activation, and of a weight while it is computed with."""
        return FP32_BYTES if self.precision == "fp32" else 2

    @property
    def tokens(self) -> int:
        """Of one micro-batch."""
        return self.layout.batch_size * self.max_length

    @property
    def block_parameters(self) -> float:
        """The parameters of one block that a rank computes with."""
        return self.shape.block_matrices / self.dims.tp + self.shape.block_vectors

    @property
    def own_parameters(self) -> float:
        """The parameters whose weight, gradient and moments a rank stores."""
        return (self.shape.layers * self.block_parameters + self.shape.outside_blocks) / self.dims.dp_shard

    @property
    def has_working_copies(self) -> bool:
        """Whether a lone rank keeps its weights in 16 bits too, and so needs no FSDP."""
        return self.speed.keeps_weights and self.dims.world_size == 1

    def host_bytes(self, async_save: bool) -> float:
        """The host memory that one rank needs besides."""
        offloaded = STATE_BYTES if self.offload else 0
        staged = CHECKPOINT_BYTES * (PINNED_ROUNDING if self.on_gpu else 1) if async_save else 0
        return self.own_parameters * (offloaded + staged)


@dataclass(frozen=True)
class TensorBytes:
    """What is alive at one moment of a step."""

    weights: float
    gradients: float
    optimizer: float
    activations: float = 0
    logits: float = 0

    @property
    def total(self) -> float:
        return sum(astuple(self))


@dataclass(frozen=True)
class MemoryEstimate:
    """In bytes."""

    parts: TensorBytes
    """At the moment when the GPU is fullest."""
    overhead: float
    """CUDA, NCCL, and what the allocator holds but does not use."""
    tensors: float
    """The most that tensors alone ever take."""

    @property
    def total(self) -> float:
        return self.parts.total + self.overhead

    @property
    def range(self) -> tuple[float, float]:
        margin = 0.1 * self.parts.total + self.overhead / 2
        return self.total - margin, self.total + margin


def estimate_memory(work: Workload) -> MemoryEstimate:
    early, late = _moments(work)
    # FSDP makes sharded gradients on a stream of its own, and CUDA's allocator keeps a pool for each stream.
    # So their memory stays reserved early in the step, when they do not exist yet.
    has_idle_pool = work.dims.dp_shard > 1 and not work.offload and work.layout.grad_accum == 1
    pool = FP32_BYTES * work.own_parameters if has_idle_pool else 0.0
    candidates = [(moment, pool) for moment in early] + [(moment, 0.0) for moment in late]
    fullest, idle = max(candidates, key=lambda candidate: candidate[0].total + candidate[1])
    nccl = NCCL_BYTES if work.dims.world_size > 1 else 0
    return MemoryEstimate(
        parts=fullest,
        overhead=idle + CONTEXT_BYTES + nccl + FRAGMENTATION * fullest.total,
        tensors=max(moment.total for moment in early + late),
    )


def _moments(work: Workload) -> tuple[list[TensorBytes], list[TensorBytes]]:
    """Those before this micro-batch has any sharded gradients, and those after."""
    shape, size = work.shape, work.element_bytes
    own = 0 if work.offload else FP32_BYTES * work.own_parameters
    optimizer = 2 * own
    if work.optimizer == "muon" and not work.offload:  # It has one moment where Adam has two.
        optimizer -= FP32_BYTES * shape.layers * shape.block_matrices / work.dims.model_shards
    fsdp = _fsdp_bytes(work)
    earlier_gradients, block_gradients = _gradient_bytes(work, own)
    head_gradient = size * shape.embedding
    embedding_gradient = head_gradient * (2 if shape.tied else 1)

    one_block = _block_activation_bytes(work)
    block_input = work.tokens * size * shape.width
    recomputing = work.speed.recomputed_blocks
    saved = recomputing * block_input + (shape.layers - recomputing) * one_block
    recomputed = one_block if recomputing == shape.layers else 0.0
    # The gradients of activations that pass through a block's backward pass.
    in_flight = work.tokens * size * (2 * shape.ffn / work.dims.tp + shape.width)
    # The last norm's input and output; and the scored hidden states, with their gradient.
    scored = work.tokens / work.dims.tp
    around_loss = work.tokens * shape.width * (FP32_BYTES + 3 * size) + 2 * size * scored * shape.width

    in_loss = TensorBytes(
        weights=own + fsdp.root,
        gradients=earlier_gradients + FP32_BYTES * shape.embedding,
        optimizer=optimizer,
        activations=saved + around_loss,
        logits=_logit_bytes(work, scored),
    )
    in_last_block = TensorBytes(
        weights=own + fsdp.root + fsdp.gathered_blocks,
        gradients=earlier_gradients + head_gradient + fsdp.reducing_block / 2,
        optimizer=optimizer,
        activations=saved + recomputed + in_flight,
    )
    in_first_block = TensorBytes(
        weights=own + fsdp.root + fsdp.gathered_blocks / 2,
        gradients=block_gradients + head_gradient + fsdp.reducing_block,
        optimizer=optimizer,
        activations=one_block + in_flight,
    )
    in_embedding = TensorBytes(
        weights=own + fsdp.root,
        gradients=block_gradients + head_gradient + embedding_gradient,
        optimizer=optimizer,
        activations=block_input,
    )
    in_last_reduction = TensorBytes(
        weights=own,
        gradients=block_gradients + size * shape.outside_blocks + fsdp.reducing_root,
        optimizer=optimizer,
    )
    if work.dims.dp_shard > 1 and not shape.tied:
        # Embedding and head are units of their own. Each is reduced as soon as it has its gradient.
        whole = size * shape.embedding
        released = 0 if work.speed.keeps_weights else whole
        # With further micro-batches to come, kept weights outlast the backward pass too.
        head_released = 0 if work.speed.keeps_weights and work.layout.grad_accum > 1 else whole
        reducing = FP32_BYTES * shape.embedding
        shard = 0 if earlier_gradients else reducing / work.dims.dp_shard

        def without_head(moment: TensorBytes, more_gradients: float = 0) -> TensorBytes:
            gradients = moment.gradients - head_gradient + shard + more_gradients
            return replace(moment, weights=moment.weights - released - head_released, gradients=gradients)

        in_loss = replace(in_loss, weights=in_loss.weights - released)
        # The head's buffer is held until the next unit is reduced.
        in_last_block = without_head(in_last_block, reducing)
        in_first_block = without_head(in_first_block)
        in_last_reduction = TensorBytes(own, block_gradients + 2 * shard + whole + reducing, optimizer)
        return [in_loss, in_last_block], [in_first_block, in_last_reduction]
    if work.has_working_copies:
        # Nothing is reduced. But only the compiled optimizer reads gradients in 16 bits.
        is_in_16_bits = work.speed.compile and work.layout.grad_accum == 1
        gradients = own / 2 if is_in_16_bits else own + size * shape.embedding
        in_last_reduction = TensorBytes(weights=own + fsdp.root, gradients=gradients, optimizer=optimizer)
    return [in_loss, in_last_block], [in_first_block, in_embedding, in_last_reduction]


@dataclass(frozen=True)
class _FsdpBytes:
    root: float = 0
    """The weights that stay gathered: those outside the blocks, or with `keeps_weights` all."""
    gathered_blocks: float = 0
    """The block at work, and the one that is prefetched."""
    reducing_block: float = 0
    """A block's whole gradient, and the fp32 copy of the one before, which is still being reduced."""
    reducing_root: float = 0


def _fsdp_bytes(work: Workload) -> _FsdpBytes:
    size, block, outside = work.element_bytes, work.block_parameters, work.shape.outside_blocks
    is_mixed = work.precision != "fp32"
    if work.dims.world_size == 1 and not is_mixed and not work.offload:
        return _FsdpBytes()  # FSDP is not used.
    kept_blocks = size * block * work.shape.layers if work.speed.keeps_weights else 0
    if work.has_working_copies:
        return _FsdpBytes(root=size * outside + kept_blocks)
    if work.dims.dp_shard == 1:
        return _FsdpBytes(
            root=size * outside + kept_blocks,
            gathered_blocks=0 if kept_blocks else size * block,
            reducing_block=size * block,
            reducing_root=FP32_BYTES * outside if is_mixed else 0,
        )
    return _FsdpBytes(
        root=size * outside + kept_blocks,
        gathered_blocks=0 if kept_blocks else 2 * size * block,
        reducing_block=(size + FP32_BYTES) * block,
        reducing_root=FP32_BYTES * outside * (1 + 1 / work.dims.dp_shard),
    )


def _gradient_bytes(work: Workload, own: float) -> tuple[float, float]:
    """What earlier micro-batches left; and what there is once this one has passed all blocks."""
    if work.layout.grad_accum == 1:
        share_outside_blocks = work.shape.outside_blocks / work.dims.dp_shard / work.own_parameters
        in_16_bits = 0.5 if work.has_working_copies else 1
        return 0, own * (1 - share_outside_blocks) * in_16_bits
    if defers_reduction(work.shape.parameters, work.dims):
        unsharded = FP32_BYTES * work.own_parameters * work.dims.dp_shard
        return unsharded, unsharded
    return own, own


def _block_activation_bytes(work: Workload) -> float:
    """What one block keeps for its backward pass. Compilation fuses some of it away."""
    shape, size, tp = work.shape, work.element_bytes, work.dims.tp
    # A norm keeps its input in fp32, and its result before and after the weight.
    norm = 2 * size if work.speed.compile else FP32_BYTES + 2 * size
    # Attention keeps q, k, v and its output.
    attention = 4 * size * shape.query_width / tp
    if shape.qk_norm:
        attention += (shape.query_width + shape.kv_width) / tp * (FP32_BYTES + size)
    # The MLP keeps gate, activation, up and their product.
    mlp = (3 if work.speed.compile else 4) * size * shape.ffn / tp
    return work.tokens * (2 * norm * shape.width + attention + mlp)


def _logit_bytes(work: Workload, scored_tokens: float) -> float:
    """Of one chunk of the loss."""
    shape, size = work.shape, work.element_bytes
    logits = min(scored_tokens, work.speed.loss_chunk) * shape.vocabulary
    if work.precision == "fp32":
        return FP32_BYTES * logits
    in_softmax = (4 if work.speed.compile else 8) * logits
    in_head_gradient = size * logits + size * shape.embedding
    # The head's gradient, which the caller counts, does not exist before the first chunk's softmax is over.
    if scored_tokens <= work.speed.loss_chunk:
        in_softmax -= FP32_BYTES * shape.embedding
    return max(in_softmax, in_head_gradient)
