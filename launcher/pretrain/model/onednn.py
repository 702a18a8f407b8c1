"""fp32 matrix products on AMD CPUs, where torch's usual library, MKL, is 1.4 to 2 times slower than oneDNN."""

import contextlib
import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn


@functools.cache
def prefers_onednn() -> bool:
    """By the maker and not by a timing, so that a resumed run rounds as the unbroken one did."""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as description:
        is_amd = "AuthenticAMD" in description.read(200)
        return is_amd and torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return False


def suits_onednn(weight: Tensor) -> bool:
    return weight.device.type == "cpu" and weight.dtype == torch.float32 and prefers_onednn()


def times_transposed(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    product: Tensor = (_opaque if torch.compiler.is_compiling() else _product)(left, right, bias)
    return product


def _product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")  # type: ignore[no-any-return]


# The compiler's own lowering of that operator takes only frozen weights.
_opaque = torch.library.custom_op("fmlaunch::product", _product, mutates_args=())
_opaque.register_fake(lambda left, right, _: left.new_empty(*left.shape[:-1], len(right)))


def weight_gradient(slopes: Tensor, inputs: Tensor) -> Tensor:
    """slopes.T @ inputs. oneDNN copies a transposed left operand, so the narrower one goes there."""
    if slopes.shape[1] <= inputs.shape[1]:
        return times_transposed(slopes.T, inputs.T)
    return times_transposed(inputs.T, slopes.T).T


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return times_transposed(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        flat = slopes.reshape(-1, slopes.shape[-1])
        for_weight = weight_gradient(flat, inputs.reshape(-1, inputs.shape[-1])).contiguous()
        return times_transposed(slopes, weight.T), for_weight, flat.sum(0) if ctx.needs_input_grad[2] else None


class FastLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _Linear.apply(input, self.weight, self.bias)  # type: ignore[no-any-return, no-untyped-call]


def use_onednn(block: nn.Module) -> None:
    for module in block.modules():
        if type(module) is nn.Linear and suits_onednn(module.weight):
            module.__class__ = FastLinear
