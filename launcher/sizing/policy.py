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


def resolve_precision(parallel: ParallelSettings, model: ModelSpec, on_gpu: bool) -> Precision:
    if parallel.precision != "auto":
        return parallel.precision
    return model.gpu_precision if on_gpu else "fp32"


def resolve_offload(parallel: ParallelSettings, parameters: int, dims: ParallelDims, gpu_bytes: float | None) -> bool:
    """Whether weights and optimizer stay in host memory. `gpu_bytes` is None on a CPU."""
    if gpu_bytes is None:
        return False
    if parallel.offload != "auto":
        return parallel.offload
    return STATE_BYTES * parameters / dims.model_shards > STATE_SHARE * gpu_bytes


def defers_reduction(parameters: int, dims: ParallelDims) -> bool:
    """Whether gradients are reduced once per step. Until then each rank holds them whole, so they must be small."""
    return dims.dp_shard > 1 and FP32_BYTES * parameters <= UNREDUCED_GRADIENTS_BYTES


def loss_chunk_tokens(vocabulary: int, on_gpu: bool) -> int:
    """Tokens whose logits exist at one time. A CPU wants them in its cache; a GPU wants few, large products."""
    return max(1024, 2**28 // vocabulary) if on_gpu else max(256, 2**24 // vocabulary)
