"""Model FLOPs utilisation: the arithmetic that the model needs, as a share of what the devices could do."""

import time
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from launcher.hardware.gpu_specs import recognise_gpu
from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.metrics.totals import Totals
from launcher.pretrain.model.onednn import onednn_linear, suits_onednn
from launcher.pretrain.model.structure import layer_values
from launcher.sizing.shape import training_flops

TIMED_PRODUCTS = 4


@dataclass(frozen=True)
class MfuMeter:
    matrix_parameters: int
    """Those that every token is multiplied by."""
    attention_width: int
    """heads x head_dim, summed over the layers."""
    peak_flops: float
    """Per second, of all ranks."""

    @classmethod
    def of(cls, model: PreTrainedModel, context: DistributedContext) -> "MfuMeter":
        return cls(
            _matrix_parameters(model), _attention_width(model.config), context.world_size * peak_flops(context.device)
        )

    def mfu(self, totals: Totals, seconds: float) -> float:
        # The length of the document that the average token is in.
        document_length = totals.attention_pairs / max(1, totals.tokens)
        flops = totals.tokens * training_flops(self.matrix_parameters, self.attention_width, document_length)
        return flops / seconds / self.peak_flops


def _matrix_parameters(model: PreTrainedModel) -> int:
    """Without the embeddings, which are only looked up. One that is also the head counts as that."""
    others = (module for module in model.modules() if not isinstance(module, nn.Embedding))
    matrices = {matrix for module in others for matrix in module.parameters(recurse=False) if matrix.ndim > 1}
    return sum(matrix.numel() for matrix in matrices)


def _attention_width(config: PreTrainedConfig) -> int:
    layers = zip(
        *(layer_values(config, key) for key in ("num_attention_heads", "head_dim", "hidden_size")), strict=True
    )
    return sum(heads * head_dim if head_dim else width or 0 for heads, head_dim, width in layers if heads)


def peak_flops(device: torch.device) -> float:
    """The maker's figure for a GPU that is known; otherwise the best of a few matrix products."""
    if device.type == "cuda":
        card = recognise_gpu(torch.cuda.get_device_name(device))
        if card and card.tflops:
            return card.tflops * 1e12
        matrix = torch.ones(4096, 4096, device=device, dtype=torch.float16)
    else:
        matrix = torch.ones(512, 512, device=device)
    linear = onednn_linear if suits_onednn(matrix) else torch.nn.functional.linear
    times = []
    for _ in range(TIMED_PRODUCTS):
        began = time.perf_counter()
        linear(matrix, matrix)[0, 0].item()  # Reading a number waits for the GPU.
        times.append(time.perf_counter() - began)
    return 2 * len(matrix) ** 3 / min(times)
