"""Tensor parallelism: splitting each block's matrices by the plan that transformers has for the model."""

import fnmatch
import functools
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedConfig

from launcher.config.parallel import check_tensor_parallel
from launcher.errors import InputError
from launcher.pretrain.distributed.context import DistributedContext

TensorParallelPlan = dict[str, str]
"""transformers' name of a style, by a pattern of modules' names."""

STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": functools.partial(ColwiseParallel, output_layouts=Replicate()),
    "rowwise_split_input": functools.partial(RowwiseParallel, input_layouts=Replicate()),
}
SHARED_BY_HEADS = "replicated_with_grad_allreduce"
"""The style of a norm that each rank holds whole, and applies to its own heads."""


def tensor_parallel_plan(config: PreTrainedConfig, tp_size: int) -> TensorParallelPlan:
    """Empty for a size of 1. Raises InputError if the model cannot be split."""
    if tp_size == 1:
        return {}
    check_tensor_parallel(config.to_dict(), tp_size)
    # The patterns with a wildcard are those within the blocks.
    plan = {f"*{pattern}": style for pattern, style in (config.base_model_tp_plan or {}).items() if "*" in pattern}
    if not plan or not set(plan.values()) <= {*STYLES, SHARED_BY_HEADS}:
        raise InputError(f"tp_size {tp_size}: {config.model_type} models cannot be split here.", "Use --tp_size 1.")
    return plan


def apply_tensor_parallel(modules: dict[str, nn.Module], plan: TensorParallelPlan, context: DistributedContext) -> None:
    """`modules` are those of one block, by their names in the model. Every rank must hold the same weights."""
    for name, module in modules.items():
        style = next((style for pattern, style in plan.items() if fnmatch.fnmatch(name, pattern)), None)
        if style == SHARED_BY_HEADS:
            _all_reduce_parameter_grads(module, context.tp_group)
        elif style:
            for layer in _layers_to_split(module, style):
                parallelize_module(layer, context.tp_mesh, STYLES[style](), src_data_rank=None)


def _layers_to_split(module: nn.Module, style: str) -> list[nn.Module]:
    """Of an adapter, the matrix on the side that is split. The split layer's own sum over the ranks then gives the
    other matrix its whole gradient on each rank, so that its copies stay equal."""
    if not hasattr(module, "base_layer"):
        return [module]
    matrix = "lora_B.default" if style.startswith("colwise") else "lora_A.default"
    return [module.get_submodule("base_layer"), module.get_submodule(matrix)]


def tp_share(per_target: Tensor, context: DistributedContext) -> Tensor:
    """Tensor-parallel ranks see the same rows, and each scores every n-th target. These are this rank's."""
    return per_target[context.tp_rank :: context.dims.tp]


def all_reduce_grad(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """`tensor` itself. In the backward pass its gradient is summed over `group`."""
    return cast(Tensor, _AllReduceGrad.apply(tensor, group))  # type: ignore[no-untyped-call]


class _AllReduceGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad = grad.contiguous()
        dist.all_reduce(grad, group=ctx.group)
        return grad, None


def _all_reduce_parameter_grads(module: nn.Module, group: ProcessGroup) -> None:
    handles: list[RemovableHandle] = []

    def all_reduce(grad: Tensor) -> Tensor:
        summed = grad.clone()
        dist.all_reduce(summed, group=group)
        return summed

    # FSDP swaps a module's parameters for gathered ones, so they can be hooked only when they are used.
    def hook_parameters(*_: object) -> None:
        while handles:
            handles.pop().remove()
        for parameter in module.parameters():
            if parameter.requires_grad:
                handles.append(parameter.register_hook(all_reduce))

    module.register_forward_pre_hook(hook_parameters)
