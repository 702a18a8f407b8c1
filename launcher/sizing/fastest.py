"""The quickest layout that fits, by a rough model of a step's time. The model only has to put layouts in order."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from launcher.config.parallel import BatchLayout, ParallelDims
from launcher.errors import InputError
from launcher.hardware.gpu_specs import GpuSpec
from launcher.sizing.fit import USUAL_TFLOPS, as_chosen, fits, tp_sizes_of
from launcher.sizing.policy import FP32_BYTES, defers_reduction, resolve_offload
from launcher.sizing.workload import Workload

COMPUTE_SHARE = 0.5
"""Of the GPU's peak, while it waits for nothing."""
RECOMPUTATION_COST = 0.25
MICRO_BATCH_COST_TOKENS = 400
"""A micro-batch's fixed cost, in tokens that take as long."""
# What one GPU sends in a second.
WITHIN_NODE_BYTES_PER_S = 200e9
BETWEEN_NODES_BYTES_PER_S = 40e9
TO_HOST_BYTES_PER_S = 15e9
RING_HOP_S = 5e-6
TP_ALL_REDUCES_PER_BLOCK = 7
UNHIDDEN_SHARE = 0.15
"""Of FSDP's traffic, what computing does not hide even where it takes longer."""


def fastest_flags(work: Workload, gpu: GpuSpec, nnodes: int) -> str | None:
    """On the same GPUs and at the same global batch. None if no layout fits."""
    ranks_per_node = work.dims.world_size // nnodes
    layouts = [one for one in _layouts(work, gpu, ranks_per_node) if fits(one, gpu)]
    if not layouts:
        return None
    best = min(layouts, key=lambda one: step_seconds(one, gpu, ranks_per_node))
    flags: dict[str, object] = {
        "tp_size": best.parallel.tp_size,
        "replicas": best.parallel.replicas,
        "batch_size": best.layout.batch_size,
        "grad_accum": best.layout.grad_accum,
        "global_batch_size": best.layout.global_batch_size,
    }
    if work.parallel.recomputation != "auto":
        flags["use_checkpoint"] = "auto"
    if best.offload != resolve_offload(work.parallel, work.state_bytes, best.dims, gpu.memory_bytes):
        flags["offload"] = best.offload
    return " ".join(f"--{key} {value}" for key, value in flags.items())


def step_seconds(work: Workload, gpu: GpuSpec, ranks_per_node: int) -> float:
    shape, dims, micro_batches = work.shape, work.dims, work.layout.grad_accum
    recomputed_share = work.speed.recomputed_blocks / shape.layers
    flops = (work.tokens / dims.tp + MICRO_BATCH_COST_TOKENS) * work.flops_per_token
    computing = micro_batches * flops / (COMPUTE_SHARE * (gpu.tflops or USUAL_TFLOPS) * 1e12)
    computing *= 1 + RECOMPUTATION_COST * recomputed_share

    def ring_seconds(total_bytes: float, collectives: int, ranks: int, span: int) -> float:
        """Of all-gathers or reduce-scatters among `ranks`, which lie within `span` neighbouring ones."""
        rate = WITHIN_NODE_BYTES_PER_S if span <= ranks_per_node else BETWEEN_NODES_BYTES_PER_S
        return (ranks - 1) * (total_bytes / ranks / rate + collectives * RING_HOP_S)

    gathers = 1 if work.speed.keeps_weights else 2 * micro_batches
    reductions = 1 if defers_reduction(work.trained_parameters, dims) else micro_batches
    moved = dims.dp_shard * (
        gathers * work.element_bytes * work.own_parameters + reductions * FP32_BYTES * work.own_trained
    )
    sharding = ring_seconds(moved, shape.layers * (gathers + reductions), dims.dp_shard, dims.model_shards)
    sharding += 2 * ring_seconds(FP32_BYTES * work.own_trained, shape.layers, dims.dp_replicate, dims.world_size)

    all_reduces = micro_batches * shape.layers * TP_ALL_REDUCES_PER_BLOCK
    activations = all_reduces * work.tokens * shape.width * work.element_bytes
    splitting = 2 * ring_seconds(activations, all_reduces, dims.tp, dims.tp)
    offloading = (micro_batches + 1) * work.own_state_bytes / TO_HOST_BYTES_PER_S if work.offload else 0
    return max(computing, sharding) + UNHIDDEN_SHARE * min(computing, sharding) + splitting + offloading


def _layouts(work: Workload, gpu: GpuSpec, ranks_per_node: int) -> Iterator[Workload]:
    ranks, rows = work.dims.world_size, work.layout.global_batch_size
    tp_sizes = [1] if work.parallel.float8 else tp_sizes_of(work.shape, ranks_per_node)
    for tp_size, replicas, offload in itertools.product(tp_sizes, _divisors(ranks), (False, True)):
        changes = {"tp_size": tp_size, "replicas": replicas, "use_checkpoint": "auto"}
        parallel = work.parallel.model_copy(update=changes)
        try:
            dims = ParallelDims.of(parallel, ranks)
        except InputError:
            continue
        # Offloading is for want of memory, of which replicas take more.
        if rows % dims.dp or (offload and replicas > 1):
            continue
        for batch_size in _divisors(rows // dims.dp):
            layout = BatchLayout(dims.dp, batch_size, rows // dims.dp // batch_size)
            yield as_chosen(replace(work, dims=dims, layout=layout, parallel=parallel, offload=offload), gpu)


def _divisors(number: int) -> list[int]:
    return [one for one in range(1, min(number, 2**16) + 1) if number % one == 0]
