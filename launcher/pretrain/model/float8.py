"""Float8 products in linear layers, by torchao, with one scale for each whole tensor."""

import torch
from torch import Tensor, nn
from torchao.float8 import Float8LinearConfig
from torchao.float8.float8_linear import Float8Linear

from launcher.sizing.compatibility import FLOAT8_TILE


class TrainingFloat8Linear(Float8Linear):  # type: ignore[misc]
    def forward(self, input: Tensor) -> Tensor:
        # An evaluation is to score the model as it is exported.
        output: Tensor = super().forward(input) if self.training else nn.Linear.forward(self, input)
        return output


def apply_float8(block: nn.Module, device: torch.device) -> int:
    """Converts the linear layers whose sizes allow it, and returns their number. A CPU emulates the products."""
    config = Float8LinearConfig(emulate=device.type != "cuda", pad_inner_dim=True)
    # An adapter's products are too thin to gain by it.
    layers = [module for name, module in block.named_modules() if type(module) is nn.Linear and ".lora_" not in name]
    layers = [layer for layer in layers if layer.in_features % FLOAT8_TILE == layer.out_features % FLOAT8_TILE == 0]
    for layer in layers:
        # torchao would put a new module in its place, which FSDP and the working copies would not fill.
        converted = Float8Linear.from_float(layer, config)
        vars(layer).update({name: value for name, value in vars(converted).items() if name not in vars(layer)})
        layer.__class__ = TrainingFloat8Linear
    return len(layers)
