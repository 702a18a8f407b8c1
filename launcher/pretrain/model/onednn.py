"""fp32 matrix products by oneDNN, which on some CPUs is up to twice as fast as the library behind torch.mm."""

from typing import cast

import torch
from torch import Tensor


def has_onednn() -> bool:
    return hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As nn.functional.linear, with no gradient: (..., in) and (out, in) give (..., out)."""
    if torch.compiler.is_compiling():
        return cast(Tensor, _linear_op(inputs, weight, bias))
    return _linear(inputs, weight, bias)


def onednn_weight_grad(grad_output: Tensor, inputs: Tensor) -> Tensor:
    """grad_output.T @ inputs: (tokens, out) and (tokens, in) give (out, in)."""
    # oneDNN copies a transposed left operand, so the narrower one goes there.
    if grad_output.shape[1] <= inputs.shape[1]:
        return onednn_linear(grad_output.T, inputs.T)
    return onednn_linear(inputs.T, grad_output.T).T


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return cast(Tensor, torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], ""))


# The compiler's own lowering of that operator takes only frozen weights, so it is hidden in one of ours.
_linear_op = torch.library.custom_op("fmlaunch::product", _linear, mutates_args=())
_linear_op.register_fake(lambda inputs, weight, _: inputs.new_empty(*inputs.shape[:-1], weight.shape[0]))
