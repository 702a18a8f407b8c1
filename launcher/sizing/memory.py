"""The memory that one rank of the bundled trainer needs, counted tensor by tensor at each moment where it can peak."""

from dataclasses import dataclass, replace

from launcher.sizing.activations import block_activation_bytes, in_flight_bytes, router_bytes
from launcher.sizing.policy import FP32_BYTES, defers_reduction
from launcher.sizing.workload import Workload
from launcher.units import GIB

CONTEXT_BYTES = 0.8 * GIB
NCCL_BYTES = 1.2 * GIB
FRAGMENTATION = 0.04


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
        return self.weights + self.gradients + self.optimizer + self.activations + self.logits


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
    pool = FP32_BYTES * work.own_trained if has_idle_pool else 0.0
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
    trained = 0 if work.offload else FP32_BYTES * work.own_trained
    own = 0 if work.offload else trained + work.own_frozen_bytes
    optimizer = 2 * trained
    if work.optimizer == "muon" and not work.offload:  # It has one moment where Adam has two.
        optimizer -= FP32_BYTES * work.own_trained_in_blocks
    fsdp = _fsdp_bytes(work)
    earlier_gradients, block_gradients = _gradient_bytes(work, trained)
    trained_head = _trained_head(work)
    head_gradient = size * trained_head
    embedding_gradient = size * (work.trained_outside_blocks - trained_head) + (2 * head_gradient if shape.tied else 0)

    one_block = block_activation_bytes(work)
    block_input = work.tokens * size * shape.width
    recomputing = work.speed.recomputed_blocks
    saved = recomputing * block_input + (shape.layers - recomputing) * one_block + shape.layers * router_bytes(work)
    recomputed = one_block if recomputing == shape.layers else 0.0
    in_flight = in_flight_bytes(work)
    # The last norm's input and output; and the scored hidden states, with their gradient.
    scored = work.tokens * shape.targets_per_token
    around_loss = scored * shape.width * (FP32_BYTES + 5 * size)

    in_loss = TensorBytes(
        weights=own + fsdp.root,
        gradients=earlier_gradients + FP32_BYTES * trained_head,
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
        gradients=block_gradients + size * work.trained_outside_blocks + fsdp.reducing_root,
        optimizer=optimizer,
    )
    if work.dims.dp_shard > 1 and shape.has_separate_ends:
        # Embedding and head are units of their own. Each is reduced as soon as it has its gradient.
        whole = size * work.embedding
        released = 0 if work.speed.keeps_weights else whole
        # With further micro-batches to come, kept weights outlast the backward pass too.
        head_released = 0 if work.speed.keeps_weights and work.layout.grad_accum > 1 else whole
        reducing = FP32_BYTES * trained_head
        shard = 0 if earlier_gradients else reducing / work.dims.dp_shard

        def without_head(moment: TensorBytes, more_gradients: float = 0) -> TensorBytes:
            gradients = moment.gradients - head_gradient + shard + more_gradients
            return replace(moment, weights=moment.weights - released - head_released, gradients=gradients)

        in_loss = replace(in_loss, weights=in_loss.weights - released)
        # The head's buffer is held until the next unit is reduced.
        in_last_block = without_head(in_last_block, reducing)
        in_first_block = without_head(in_first_block)
        in_last_reduction = TensorBytes(own, block_gradients + 2 * shard + head_gradient + reducing, optimizer)
        return [in_loss, in_last_block], [in_first_block, in_last_reduction]
    if work.has_working_copies:
        # Nothing is reduced. But only the compiled optimizer reads gradients in 16 bits.
        is_in_16_bits = work.speed.compile and work.layout.grad_accum == 1
        gradients = trained / 2 if is_in_16_bits else trained + head_gradient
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
    size, block, outside = work.element_bytes, work.block_parameters, work.outside_blocks
    is_mixed = work.precision != "fp32"
    if work.dims.world_size == 1 and not is_mixed and not work.offload:
        return _FsdpBytes()  # FSDP is not used.
    kept_blocks = size * block * work.shape.layers if work.speed.keeps_weights else 0
    if work.has_working_copies:
        return _FsdpBytes(root=size * work.own_trained)
    if work.dims.dp_shard == 1:
        return _FsdpBytes(
            root=size * outside + kept_blocks,
            gathered_blocks=0 if kept_blocks else size * block,
            reducing_block=size * work.trained_in_block,
            reducing_root=FP32_BYTES * work.trained_outside_blocks if is_mixed else 0,
        )
    return _FsdpBytes(
        root=size * outside + kept_blocks,
        gathered_blocks=0 if kept_blocks else 2 * size * block,
        reducing_block=(size + FP32_BYTES) * work.trained_in_block,
        reducing_root=FP32_BYTES * work.trained_outside_blocks * (1 + 1 / work.dims.dp_shard),
    )


def _gradient_bytes(work: Workload, own: float) -> tuple[float, float]:
    """What earlier micro-batches left; and what there is once this one has passed all blocks."""
    if work.layout.grad_accum == 1:
        in_16_bits = 0.5 if work.has_working_copies else 1
        return 0, own * work.own_trained_in_blocks / work.own_trained * in_16_bits
    if defers_reduction(work.trained_parameters, work.dims):
        unsharded = FP32_BYTES * (work.shape.layers * work.trained_in_block + work.trained_outside_blocks)
        return unsharded, unsharded
    return own, own


def _trained_head(work: Workload) -> float:
    return work.embedding if not work.lora or work.lora.trains_head else 0


def _logit_bytes(work: Workload, scored_tokens: float) -> float:
    """Of one chunk of the loss."""
    shape, size = work.shape, work.element_bytes
    logits = min(scored_tokens, work.speed.loss_chunk) * shape.vocabulary / work.dims.tp
    if work.precision == "fp32":
        return FP32_BYTES * logits
    in_softmax = (4 if work.speed.compile and work.dims.tp == 1 else 8) * logits
    in_head_gradient = size * logits + size * _trained_head(work)
    # The head's gradient, which the caller counts, does not exist before the first chunk's softmax is over.
    if scored_tokens <= work.speed.loss_chunk:
        in_softmax -= FP32_BYTES * _trained_head(work)
    return max(in_softmax, in_head_gradient)
