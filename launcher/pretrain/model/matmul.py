"""A linear layer's three products, by whichever library is quickest in fp32 on this CPU."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from launcher.config.training import MatmulLibrary
from launcher.pretrain.model import native
from launcher.pretrain.model.onednn import onednn_linear, onednn_weight_grad

LIBRARY_NAMES: dict[MatmulLibrary, str] = {
    "torch": "torch's usual library",
    "onednn": "oneDNN",
    "native": "our product in C++",
}


def linear(library: MatmulLibrary, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As nn.functional.linear, with no gradient: (..., in) and (out, in) give (..., out)."""
    if library == "onednn":
        return onednn_linear(inputs, weight, bias)
    if library == "torch":
        return nn.functional.linear(inputs, weight, bias)
    output = _native_product(inputs.reshape(-1, inputs.shape[-1]), weight.T).view(*inputs.shape[:-1], len(weight))
    return output if bias is None else output.add_(bias)


def weight_grad(library: MatmulLibrary, grad_output: Tensor, inputs: Tensor) -> Tensor:
    """grad_output.T @ inputs: (tokens, out) and (tokens, in) give (out, in), which need not be contiguous."""
    if library == "onednn":
        return onednn_weight_grad(grad_output, inputs)
    return grad_output.T @ inputs if library == "torch" else _native_product(grad_output.T, inputs)


def add_weight_grad(library: MatmulLibrary, total: Tensor, grad_output: Tensor, inputs: Tensor) -> Tensor:
    """The same, added to `total` in place. All are of one type."""
    if library == "onednn":
        return total.add_(onednn_weight_grad(grad_output, inputs))
    if library == "torch":
        return total.addmm_(grad_output.T, inputs)
    return cast(Tensor, torch.ops.fmlaunch.native_product_into(grad_output.T, inputs, total))


def _native_product(left: Tensor, right: Tensor) -> Tensor:
    return cast(Tensor, torch.ops.fmlaunch.native_product(left, right))


# As operators, they stay within a compiled block and show in a profile. `custom_op` would take longer over each call.
torch.library.define("fmlaunch::native_product_into", "(Tensor left, Tensor right, Tensor(a!) total) -> Tensor(a!)")
torch.library.impl("fmlaunch::native_product_into", "cpu", lambda *matrices: native.product(*matrices))
torch.library.define("fmlaunch::native_product", "(Tensor left, Tensor right) -> Tensor")
torch.library.impl("fmlaunch::native_product", "cpu", lambda left, right: native.product(left, right))
torch.library.register_fake(
    "fmlaunch::native_product", lambda left, right: left.new_empty(left.shape[0], right.shape[1])
)


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, library: MatmulLibrary, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.library = library
        ctx.save_for_backward(inputs if ctx.needs_input_grad[2] else None, weight)
        output = linear(library, inputs, weight, bias)
        # It is a view, which a model could not change in place. torch's own matmul hides that in the same way.
        return cast(Tensor, torch.ops.aten._unsafe_view(output, output.shape))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        flat_grad = grad_output.reshape(-1, grad_output.shape[-1])  # (tokens, out)
        grad_weight = None
        if inputs is not None:
            grad_weight = weight_grad(ctx.library, flat_grad, inputs.reshape(-1, inputs.shape[-1])).contiguous()
        grad_inputs = linear(ctx.library, grad_output, weight.T) if ctx.needs_input_grad[1] else None
        grad_bias = flat_grad.sum(0) if ctx.needs_input_grad[3] else None
        return None, grad_inputs, grad_weight, grad_bias


def _with_gradient(library: MatmulLibrary, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return cast(Tensor, _LinearFunction.apply(library, inputs, weight, bias))  # type: ignore[no-untyped-call]


class LibraryLinear(nn.Linear):
    library: MatmulLibrary

    def forward(self, input: Tensor) -> Tensor:
        return _with_gradient(self.library, input, self.weight, self.bias)


class LibraryConv1D(Conv1D):  # type: ignore[misc]
    """GPT-2's linear layer, whose weight is (in, out)."""

    library: MatmulLibrary

    def forward(self, x: Tensor) -> Tensor:
        return _with_gradient(self.library, x, self.weight.T, self.bias)


_WITH_LIBRARY: dict[type[nn.Module], type[nn.Module]] = {nn.Linear: LibraryLinear, Conv1D: LibraryConv1D}


def apply_library(library: MatmulLibrary, block: nn.Module) -> None:
    """Makes the block's linear layers use it. They must compute in fp32, on a CPU."""
    for module in block.modules():
        if type(module) in _WITH_LIBRARY:
            # A new module in its place would lose its hooks, and FSDP would go on filling the old one. torch's own
            # fully_shard and parametrize change a module's class in the same way.
            module.__class__ = _WITH_LIBRARY[type(module)]
            cast(LibraryLinear, module).library = library
