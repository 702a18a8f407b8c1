"""fp32 matrix products by oneDNN, which on some CPUs is up to twice as fast as the library behind torch.mm."""

from typing import Any, cast

import torch
from torch import Tensor, nn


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
_linear_op.register_fake(lambda inputs, weight, _: inputs.new_empty(*inputs.shape[:-1], len(weight)))


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        output = onednn_linear(inputs, weight, bias)
        # It is a view, which a model could not change in place. torch's own matmul hides that in the same way.
        return cast(Tensor, torch.ops.aten._unsafe_view(output, output.shape))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        flat_grad = grad_output.reshape(-1, grad_output.shape[-1])  # (tokens, out)
        grad_weight = None
        if inputs is not None:
            grad_weight = onednn_weight_grad(flat_grad, inputs.reshape(-1, inputs.shape[-1])).contiguous()
        grad_inputs = onednn_linear(grad_output, weight.T) if ctx.needs_input_grad[0] else None
        grad_bias = flat_grad.sum(0) if ctx.needs_input_grad[2] else None
        return grad_inputs, grad_weight, grad_bias


class OneDnnLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return cast(Tensor, _LinearFunction.apply(input, self.weight, self.bias))  # type: ignore[no-untyped-call]


def apply_onednn(block: nn.Module) -> None:
    """Makes the block's linear layers use oneDNN. They must compute in fp32, on a CPU."""
    for module in block.modules():
        if type(module) is nn.Linear:
            # A new module in its place would lose its hooks, and FSDP would go on filling the old one. torch's own
            # fully_shard and parametrize change a module's class in the same way.
            module.__class__ = OneDnnLinear
