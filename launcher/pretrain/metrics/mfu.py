"""Model FLOPs utilisation: the arithmetic that the model needs, as a share of what the devices could do."""

from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from launcher.hardware.gpu_specs import recognise_gpu
from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.metrics.totals import Totals
from launcher.pretrain.model.routing import Routing
from launcher.pretrain.model.structure import layer_values
from launcher.pretrain.speed.timing import machine_timing
from launcher.sizing.shape import training_flops


@dataclass(frozen=True)
class MfuMeter:
    matrix_parameters: int
    """Those that a token is multiplied by. A frozen one counts two thirds, since it gets no gradient."""
    attention_width: int
    """heads x head_dim, summed over the layers."""
    peak_flops: float
    """Per second, of all ranks."""
    decoder_parameters: int = 0
    """Of an encoder-decoder's, those that only its targets are multiplied by. Only its sources meet the others."""

    @classmethod
    def of(cls, model: PreTrainedModel, context: DistributedContext, cache_dir: str) -> "MfuMeter":
        decoder = [model.get_decoder(), model.get_output_embeddings()] if model.config.is_encoder_decoder else []
        return cls(
            _matrix_parameters(model, Routing.of(model.config)),
            _attention_width(model.config),
            context.world_size * peak_flops(context.device, cache_dir),
            sum(map(_matrix_parameters, decoder)),
        )

    def mfu(self, totals: Totals, seconds: float) -> float:
        # The length of the document that the average token is in.
        document_length = totals.attention_pairs / max(1, totals.tokens)
        matrices: float = self.matrix_parameters
        if self.decoder_parameters:
            share = totals.targets / max(1, totals.tokens)
            matrices = share * self.decoder_parameters + (1 - share) * (matrices - self.decoder_parameters)
        flops = totals.tokens * training_flops(matrices, self.attention_width, document_length)
        return flops / seconds / self.peak_flops


def _matrix_parameters(model: nn.Module, routing: Routing | None = None) -> int:
    """Without the embeddings, which are only looked up. One that is also the head counts as that."""
    others = (module for module in model.modules() if not isinstance(module, nn.Embedding))
    matrices = {matrix for module in others for matrix in module.parameters(recurse=False) if matrix.ndim > 1}
    total = 0.0
    for name, matrix in model.named_parameters():
        if matrix in matrices:
            share = 1.0 if matrix.requires_grad else 2 / 3
            if routing and (".experts." in name or (matrix.ndim == 3 and len(matrix) == routing.experts)):
                share *= routing.top_k / routing.experts
            total += share * matrix.numel()
    return round(total)


def _attention_width(config: PreTrainedConfig) -> int:
    layers = zip(
        *(layer_values(config, key) for key in ("num_attention_heads", "head_dim", "hidden_size")), strict=True
    )
    return sum(heads * head_dim if head_dim else width or 0 for heads, head_dim, width in layers if heads)


def peak_flops(device: torch.device, cache_dir: str) -> float:
    """The maker's figure for a GPU that is known; otherwise that of the machine's timing."""
    card = recognise_gpu(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    return card.tflops * 1e12 if card and card.tflops else machine_timing(device, cache_dir).best_rate(device)
