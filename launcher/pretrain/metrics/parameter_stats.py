"""The table of `inspect_iters`: statistics of every parameter and its gradient."""

import math

import torch
from torch import Tensor, nn
from torch.distributed import ReduceOp

from launcher.config.parallel import ParallelDims
from launcher.console import columns
from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.distributed.shards import count_copies, local_shard
from launcher.pretrain.optim.base import Optimizer

HEADINGS = ("name", "shape", "max", "min", "std", "mean", "grad_std", "grad_mean")


@torch.no_grad()
def parameter_table(optimizer: Optimizer, context: DistributedContext, step: int) -> str:
    """Of the whole parameters, however they are sharded. Every rank calls this."""
    parameters = optimizer.parameters
    own = torch.stack(
        [_shard_statistics(one, optimizer.applied_gradient(name), context.dims) for name, one in parameters.items()]
    )
    own = own.to("cpu", torch.float64)  # (parameters, 6)
    minima = context.reduce_on_host(own[:, 0].contiguous(), ReduceOp.MIN).tolist()
    maxima = context.reduce_on_host(own[:, 1].contiguous(), ReduceOp.MAX).tolist()
    moments = context.reduce_on_host(own[:, 2:].contiguous(), ReduceOp.SUM).tolist()

    table: list[tuple[str, ...]] = [HEADINGS]
    for index, (name, parameter) in enumerate(parameters.items()):
        mean, mean_square, grad_mean, grad_mean_square = moments[index]
        std = _std(mean, mean_square)
        grad_std = _std(grad_mean, grad_mean_square)
        figures = (maxima[index], minima[index], std, mean, grad_std, grad_mean)
        table.append((name, "x".join(map(str, parameter.shape)), *(f"{figure:.3e}" for figure in figures)))
    return columns(table, indent=f"inspect {step}  ")


def _shard_statistics(parameter: nn.Parameter, grad: Tensor | None, dims: ParallelDims) -> Tensor:
    """(6,): the shard's min and max, and its part of the mean and mean square of the weight and of the gradient."""
    weight = local_shard(parameter).flatten()
    grad = weight[:0] if grad is None else grad.flatten()
    # A small parameter leaves some ranks an empty shard.
    extremes = torch.stack(torch.aminmax(weight)) if len(weight) else weight.new_tensor([math.inf, -math.inf])
    sums = torch.stack([weight.sum(), weight @ weight, grad.sum(), grad @ grad])
    return torch.cat([extremes, sums / count_copies(parameter, dims) / parameter.numel()])


def _std(mean: float, mean_square: float) -> float:
    return math.sqrt(max(0.0, mean_square - mean**2))
