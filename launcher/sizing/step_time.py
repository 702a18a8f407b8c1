"""A rough model of a step's time, from its arithmetic and its traffic. It only has to put layouts in order."""

from dataclasses import dataclass

from launcher.hardware.gpu_specs import GpuSpec
from launcher.sizing.fit import USUAL_TFLOPS
from launcher.sizing.policy import FP32_BYTES, defers_reduction
from launcher.sizing.workload import Workload

COMPUTE_SHARE = 0.5
"""Of the GPU's peak, while it waits for nothing."""
RECOMPUTATION_COST = 0.25
MICRO_BATCH_COST_TOKENS = 400
"""A micro-batch's fixed cost, in tokens that take as long."""
EXPERT_COST_TOKENS = 100
"""The same for each expert that a rank runs: with fewer tokens, its time goes on reading its weights."""
UNEVEN_LOAD = 0.1
"""Under expert parallelism, how much longer than the mean the busiest rank's experts take."""
# What one GPU sends in a second.
WITHIN_NODE_BYTES_PER_S = 200e9
BETWEEN_NODES_BYTES_PER_S = 40e9
TO_HOST_BYTES_PER_S = 15e9
HOP_S = 5e-6
UNHIDDEN_SHARE = 0.15
"""Of FSDP's traffic, what computing does not hide even where it takes longer."""


@dataclass(frozen=True)
class _Links:
    ranks_per_node: int

    def ring(self, total_bytes: float, collectives: float, ranks: int, span: int) -> float:
        """The seconds of all-gathers or reduce-scatters among `ranks`, which lie within `span` neighbouring ones."""
        rate = WITHIN_NODE_BYTES_PER_S if span <= self.ranks_per_node else BETWEEN_NODES_BYTES_PER_S
        return (ranks - 1) * (total_bytes / ranks / rate + collectives * HOP_S)

    def all_to_all(self, own_bytes: float, collectives: float, ranks: int, span: int) -> float:
        near = max(1, min(ranks, ranks * self.ranks_per_node // span))  # Those on this rank's node.
        rates = (near - 1) / WITHIN_NODE_BYTES_PER_S + (ranks - near) / BETWEEN_NODES_BYTES_PER_S
        return own_bytes / ranks * rates + (ranks - 1) * collectives * HOP_S


def step_seconds(work: Workload, gpu: GpuSpec, ranks_per_node: int) -> float:
    links, recomputed_share = _Links(ranks_per_node), work.speed.recomputed_blocks / work.shape.layers
    computing = _flops(work) / (COMPUTE_SHARE * (gpu.tflops or USUAL_TFLOPS) * 1e12)
    computing *= 1 + RECOMPUTATION_COST * recomputed_share
    sharding = _sharding_seconds(work, links)
    # A forward pass and a backward pass have the same collectives, and the next product waits for each.
    passes = work.layout.grad_accum * work.shape.layers * (2 + recomputed_share)
    waiting = passes * _seconds_within_block(work, links)
    offloading = (work.layout.grad_accum + 1) * work.own_state_bytes / TO_HOST_BYTES_PER_S if work.offload else 0
    return max(computing, sharding) + UNHIDDEN_SHARE * min(computing, sharding) + waiting + offloading


def _flops(work: Workload) -> float:
    """One rank's, in a step."""
    shape, dims = work.shape, work.dims
    of_expert = shape.layers * shape.expert_matrices * (4 if work.lora else 6)  # For one token, in all layers.
    dense = work.flops_per_token - shape.top_k * of_expert
    routed = work.routed_tokens * (1 + UNEVEN_LOAD * (dims.ep > 1)) + EXPERT_COST_TOKENS * shape.experts / dims.ep
    return work.layout.grad_accum * ((work.tokens / dims.tp + MICRO_BATCH_COST_TOKENS) * dense + routed * of_expert)


def _sharding_seconds(work: Workload, links: _Links) -> float:
    dims, layers, micro_batches = work.dims, work.shape.layers, work.layout.grad_accum
    gathers = 1 if work.speed.keeps_weights else 2 * micro_batches
    reductions = 1 if defers_reduction(work.trained_parameters, dims) else micro_batches

    def seconds(stored: float, trained: float, shards: int) -> float:
        moved = shards * (gathers * work.element_bytes * stored + reductions * FP32_BYTES * trained)
        return links.ring(moved, layers * (gathers + reductions), shards, dims.model_shards)

    experts = work.own_experts if dims.ep > 1 else 0
    trained_experts = 0 if work.lora else experts
    total = seconds(work.own_parameters - experts, work.own_trained - trained_experts, dims.dp_shard)
    total += seconds(experts, trained_experts, dims.ep_shard) if experts else 0
    return total + 2 * links.ring(FP32_BYTES * work.own_trained, layers, dims.dp_replicate, dims.world_size)


def _seconds_within_block(work: Workload, links: _Links) -> float:
    """Of one pass."""
    shape, dims, size = work.shape, work.dims, work.element_bytes
    # An all-reduce is two rings. Attention has one, as has an MLP; experts that are split end in an all-gather.
    rings = 2 + (2 if shape.ffn else dims.ep > 1)
    seconds = links.ring(rings * work.tokens * shape.width * size, rings, dims.tp, dims.tp)
    key_width = max(shape.kv_width / dims.tp, dims.cp * shape.head_dim)  # Too few key heads are repeated.
    around_attention = 2 * work.tokens * (shape.query_width / dims.tp + key_width) * size
    seconds += links.all_to_all(around_attention, 4, dims.cp, dims.ranks_per_row)
    return seconds + links.all_to_all(2 * work.routed_tokens * shape.width * size, 3, dims.ep, dims.ep)
