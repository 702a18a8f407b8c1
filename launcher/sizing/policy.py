"""The trainer's choices that decide its memory. The trainer and the estimate both take them from here."""

from launcher.config.model import ModelSpec
from launcher.config.training import TrainSettings
from launcher.units import GIB

STATE_BYTES = 16
"""For a parameter: an fp32 weight, its gradient and Adam's two moments."""
# What the state must leave free for gathered weights, activations and CUDA itself.
STATE_SHARE = 0.85
UNREDUCED_GRADIENTS_BYTES = GIB


def resolve_precision(train: TrainSettings, model: ModelSpec, on_gpu: bool) -> str:
    return train.precision if train.precision != "auto" else model.gpu_precision if on_gpu else "fp32"


def resolve_offload(train: TrainSettings, parameters_per_rank: float, gpu_bytes: float | None) -> bool:
    if gpu_bytes is None or train.offload != "auto":
        return gpu_bytes is not None and train.offload is True
    return STATE_BYTES * parameters_per_rank > STATE_SHARE * gpu_bytes


def defers_reduction(parameters: float, shards: int) -> bool:
    """Whether gradients are reduced once an update. Until then each rank holds them whole, so they must be small."""
    return shards > 1 and 4 * parameters <= UNREDUCED_GRADIENTS_BYTES


def loss_chunk_tokens(vocabulary: int, on_gpu: bool) -> int:
    """Tokens whose logits exist at one time. A CPU wants them in its cache; a GPU wants few, large products."""
    return max(1024, 2**28 // vocabulary) if on_gpu else max(256, 2**24 // vocabulary)
