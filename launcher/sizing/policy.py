"""The trainer's choices that decide its memory. The trainer and the estimate both take them from here."""

from launcher.config.model import ModelSpec
from launcher.config.parallel import ParallelDims
from launcher.config.training import ParallelSettings, Precision
from launcher.units import GIB

FP32_BYTES = 4
STATE_BYTES = 16
"""Per parameter: an fp32 weight, its gradient and Adam's two moments."""
# What the state must leave free for gathered weights, activations and CUDA itself.
STATE_SHARE = 0.85
UNREDUCED_GRADIENTS_BYTES = GIB
GPU_CHUNK_UNIT = 1024
"""Tokens. With other sizes, a product's last tiles leave most of the GPU idle."""


def resolve_precision(parallel: ParallelSettings, model: ModelSpec, on_gpu: bool) -> Precision:
    if parallel.precision != "auto":
        return parallel.precision
    return model.gpu_precision if on_gpu else "fp32"


def state_bytes(trained: int, frozen: int, precision: Precision) -> int:
    """From numbers of parameters. A frozen one is held only in the compute precision."""
    return STATE_BYTES * trained + (FP32_BYTES if precision == "fp32" else 2) * frozen


def resolve_offload(parallel: ParallelSettings, state: int, dims: ParallelDims, gpu_bytes: float | None) -> bool:
    """Whether weights and optimizer stay in host memory. `state` is their bytes; `gpu_bytes` is None on a CPU."""
    if gpu_bytes is None:
        return False
    if parallel.offload != "auto":
        return parallel.offload
    return state / dims.model_shards > STATE_SHARE * gpu_bytes


def defers_reduction(parameters: int, dims: ParallelDims) -> bool:
    """Whether gradients are reduced once per step. Until then each rank holds them whole, so they must be small."""
    return dims.dp_shard > 1 and FP32_BYTES * parameters <= UNREDUCED_GRADIENTS_BYTES


def usual_loss_chunk(vocabulary: int, on_gpu: bool) -> int:
    """Tokens whose logits exist at one time, with no memory to spare. A GPU needs larger products than a CPU."""
    if not on_gpu:
        return max(256, 2**24 // vocabulary)
    return max(1, 2**28 // vocabulary // GPU_CHUNK_UNIT) * GPU_CHUNK_UNIT
