"""Tensor parallelism: splitting each block's matrices by the plan that transformers has for the model."""

import fnmatch
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module
from transformers import PreTrainedConfig, PreTrainedModel

from launcher.errors import InputError
from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.distributed.shards import count_copies, local_shard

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
BUCKET_NUMBERS = 2**24


def tensor_parallel_plan(config: PreTrainedConfig, tp_size: int) -> TensorParallelPlan:
    """Empty for a size of 1. Raises InputError if the model cannot be split."""
    if tp_size == 1:
        return {}
    # The patterns with a wildcard are those within the blocks.
    plan = {f"*{pattern}": style for pattern, style in (config.base_model_tp_plan or {}).items() if "*" in pattern}
    # Gemma 3n's MLP keeps the largest of all its activations, which no rank would have.
    is_sparse = any(getattr(config, "activation_sparsity_pattern", None) or ())
    if not plan or is_sparse or not set(plan.values()) <= {*STYLES, SHARED_BY_HEADS}:
        raise InputError(f"tp_size {tp_size}: {config.model_type} models cannot be split here.", "Use --tp_size 1.")
    return plan


def _style_of(name: str, plan: TensorParallelPlan) -> str | None:
    return next((style for pattern, style in plan.items() if fnmatch.fnmatch(name, pattern)), None)


def apply_tensor_parallel(modules: dict[str, nn.Module], plan: TensorParallelPlan, context: DistributedContext) -> None:
    """`modules` are those of one block, by their names in the model. Every rank must hold the same weights."""
    readers = defaultdict(list)  # The layers that are split by column, by the name of the module that calls them.
    for name, module in modules.items():
        style = _style_of(name, plan)
        if style not in STYLES:
            continue
        layers = _layers_to_split(module, style)
        for layer in layers:
            parallelize_module(layer, context.tp_mesh, STYLES[style](), src_data_rank=None)
        if style.startswith("colwise"):
            readers[name.rpartition(".")[0]].append(layers[0])
    for siblings in readers.values():
        shared = _SharedInput(context.tp_mesh, len(siblings))
        for layer in siblings:
            layer.register_forward_pre_hook(shared.wrap, prepend=True)


def _layers_to_split(module: nn.Module, style: str) -> list[nn.Module]:
    """Of an adapter, the matrix on the side that is split. The split layer's own sum over the ranks then gives the
    other matrix its whole gradient on each rank."""
    if not hasattr(module, "base_layer"):
        return [module]
    matrix = "lora_B.default" if style.startswith("colwise") else "lora_A.default"
    return [module.get_submodule("base_layer"), module.get_submodule(matrix)]


class _SharedInput:
    """Layers that read the same tensor, as q, k and v do, get the same DTensor of it.

    Autograd then adds up their parts of its gradient first, and one all-reduce serves them all.
    """

    def __init__(self, mesh: DeviceMesh, readers: int) -> None:
        self.mesh = mesh
        self.readers = readers
        self.waiting = 0
        self.plain: Tensor | None = None
        self.wrapped: Tensor | None = None

    def wrap(self, _layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if args[0] is not self.plain:
            self.plain, self.waiting = args[0], self.readers
            self.wrapped = DTensor.from_local(args[0], self.mesh, [Replicate()], run_check=False)
        wrapped = self.wrapped
        self.waiting -= 1
        if not self.waiting:  # Or it would keep an activation that is meant to be recomputed.
            self.plain = self.wrapped = None
        return wrapped, *args[1:]


def partial_parameters(model: PreTrainedModel, tp_size: int) -> frozenset[str]:
    """Those that each rank holds whole and applies to its own heads or columns, and so has a part of the gradient of.

    Some plans forget one, such as a norm of each head or an activation's slope. It stands beside the split layers, and
    is too narrow to be meant for their input or their output.
    """
    plan, width = tensor_parallel_plan(model.config, tp_size), model.config.get_text_config().hidden_size
    styles = {name: _style_of(name, plan) for name, _ in model.named_modules()}
    callers = {name.rpartition(".")[0] for name, style in styles.items() if style == "colwise"}
    found = set()
    for name, parameter in model.named_parameters():
        owner = name.rpartition(".")[0]
        is_beside = not styles[owner] and owner.rpartition(".")[0] in callers
        if styles[owner] == SHARED_BY_HEADS or (is_beside and parameter.ndim <= 1 and parameter.numel() < width):
            found.add(name)
    return frozenset(found)


@torch.no_grad()
def reduce_replicated_gradients(model: PreTrainedModel, partial: frozenset[str], context: DistributedContext) -> None:
    """Once a step, for the parameters that every tensor-parallel rank holds.

    The gradients of those that are not `partial` are whole, but kernels may round them otherwise on each rank. With
    their mean, the copies stay equal bit for bit.
    """
    dims = context.dims
    grads = []
    for name, parameter in model.named_parameters():
        if parameter.grad is not None and count_copies(parameter, dims) > dims.dp_replicate:
            grad = local_shard(parameter.grad)
            grads.append(grad if name in partial else grad.div_(dims.tp))
    for bucket in _buckets(grads):
        flat = torch.cat([grad.flatten() for grad in bucket]).to(context.device)  # With offload they are on the host.
        dist.all_reduce(flat, group=context.tp_group)
        for grad, total in zip(bucket, flat.split([grad.numel() for grad in bucket]), strict=True):
            grad.copy_(total.view_as(grad))


def _buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    numbers = 0
    for tensor in tensors:
        bucket.append(tensor)
        numbers += tensor.numel()
        if numbers >= BUCKET_NUMBERS:
            yield bucket
            bucket, numbers = [], 0
    if numbers:
        yield bucket
