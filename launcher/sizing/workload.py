"""A job's sizes, from which its memory and its time are estimated."""

from dataclasses import dataclass

from launcher.config.parallel import BatchLayout, ParallelDims
from launcher.config.training import OptimizerName, ParallelSettings, Precision
from launcher.runs.speed import SpeedChoices
from launcher.sizing.lora import LoraShape
from launcher.sizing.policy import FP32_BYTES, STATE_BYTES, state_bytes
from launcher.sizing.shape import Shape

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
    lora: LoraShape | None = None
    can_split_rows: bool = True
    """Whether the model's RoPE allows cp_size at this length."""

    @property
    def element_bytes(self) -> int:
        """Of an activation, and of a weight while it is computed with."""
        return FP32_BYTES if self.precision == "fp32" else 2

    @property
    def tokens(self) -> float:
        """Of one micro-batch, on one rank."""
        return self.layout.batch_size * self.max_length / self.dims.cp

    @property
    def routed_tokens(self) -> float:
        """What a rank's experts get in one layer, if their loads are even. A token counts once for each expert."""
        return self.tokens * self.shape.top_k / (self.dims.tp if self.dims.ep > 1 else 1)

    @property
    def dense_in_block(self) -> float:
        """The parameters of one block that a rank computes with, but for the experts."""
        return self.shape.block_matrices / self.dims.tp + self.shape.block_vectors

    @property
    def experts_in_block(self) -> float:
        return self.shape.block_experts / self.dims.ep

    @property
    def expert_shards(self) -> int:
        """The ranks over which FSDP shards those."""
        return self.dims.ep_shard if self.dims.ep > 1 else self.dims.dp_shard

    @property
    def block_parameters(self) -> float:
        return self.dense_in_block + self.experts_in_block

    @property
    def embedding(self) -> float:
        """The parameters of the embedding, or of the head, that a rank computes with."""
        return self.shape.embedding / self.dims.tp

    @property
    def outside_blocks(self) -> float:
        return self.shape.outside_blocks / self.dims.tp

    @property
    def own_experts(self) -> float:
        """The experts' parameters that a rank stores."""
        return self.shape.layers * self.experts_in_block / self.expert_shards

    @property
    def own_parameters(self) -> float:
        """The model's parameters that a rank stores."""
        return (self.shape.layers * self.dense_in_block + self.outside_blocks) / self.dims.dp_shard + self.own_experts

    @property
    def trained_in_block(self) -> float:
        """Of those that a rank computes with. Of an adapter's two matrices, only one is split."""
        return self.lora.block_parameters * (1 + 1 / self.dims.tp) / 2 if self.lora else self.block_parameters

    @property
    def trained_outside_blocks(self) -> float:
        return self.lora.whole_parameters / self.dims.tp if self.lora else self.outside_blocks

    @property
    def own_trained(self) -> float:
        """The parameters whose fp32 weight, gradient and moments a rank stores."""
        if not self.lora:
            return self.own_parameters
        return (self.shape.layers * self.trained_in_block + self.trained_outside_blocks) / self.dims.dp_shard

    @property
    def own_trained_in_blocks(self) -> float:
        return self.own_trained - self.trained_outside_blocks / self.dims.dp_shard

    @property
    def own_frozen_bytes(self) -> float:
        if not self.lora:
            return 0
        return self.element_bytes * (self.own_parameters - self.trained_outside_blocks / self.dims.dp_shard)

    @property
    def own_state_bytes(self) -> float:
        return STATE_BYTES * self.own_trained + self.own_frozen_bytes

    @property
    def trained_parameters(self) -> int:
        """Of the whole model."""
        if not self.lora:
            return self.shape.parameters
        return round(self.shape.layers * self.lora.block_parameters) + self.lora.whole_parameters

    @property
    def state_bytes(self) -> int:
        """Of the whole model."""
        return state_bytes(self.trained_parameters, self.shape.parameters if self.lora else 0, self.precision)

    @property
    def flops_per_token(self) -> float:
        """In full rows. A frozen matrix gets no gradient, which spares one of its three products."""
        flops = self.shape.flops_per_token(self.max_length)
        if not self.lora:
            return flops
        frozen = self.shape.matrices_per_token - (self.shape.embedding if self.lora.trains_head else 0)
        return flops - 2 * frozen + 6 * self.shape.layers * self.lora.block_parameters

    @property
    def has_working_copies(self) -> bool:
        """Whether a lone rank keeps what it trains in 16 bits too, and so needs no FSDP."""
        may_have = self.dims.world_size == 1 and self.precision != "fp32" and not self.offload
        return may_have and (self.speed.keeps_weights or self.lora is not None)

    @property
    def can_keep_weights(self) -> bool:
        """Whether a rank has other weights to compute with than those it stores, which it might keep all step."""
        if self.lora:
            return not self.offload and self.dims.dp_shard > 1
        return not self.offload and (self.dims.world_size > 1 or self.precision != "fp32")

    def host_bytes(self, async_save: bool) -> float:
        """The host memory that one rank needs besides."""
        staged = CHECKPOINT_BYTES * (PINNED_ROUNDING if self.on_gpu else 1) if async_save else 0
        return (self.own_state_bytes if self.offload else 0) + self.own_trained * staged
