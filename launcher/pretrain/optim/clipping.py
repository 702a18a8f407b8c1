"""Clipping by the norm of the whole gradient. torch's own fails on parameters that live on different meshes."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from launcher.pretrain.distributed.context import DistributedContext
from launcher.pretrain.distributed.shards import count_copies, local_shard

EPSILON = 1e-6
"""As torch.nn.utils.clip_grad_norm_ has it."""


@torch.no_grad()
def local_squared_grad_norm(parameters: Iterable[nn.Parameter], context: DistributedContext) -> Tensor:
    """This rank's part, a float64 scalar: summed over all ranks, it is the square of the whole gradient's norm."""
    alike = defaultdict(list)  # By their number of copies, and their type.
    for parameter in parameters:
        if parameter.grad is not None:
            alike[count_copies(parameter, context.dims), parameter.grad.dtype].append(local_shard(parameter.grad))
    parts = []
    for (copies, _), grads in alike.items():
        norms = torch._foreach_norm(grads, dtype=torch.float32)  # get_total_norm would round them to 16 bits.
        parts.append(torch.linalg.vector_norm(torch.stack(norms)).double() ** 2 / copies)
    return torch.stack(parts).sum().to(context.device)


def clip_divisor(grad_norm: Tensor, max_norm: float) -> Tensor:
    """What the gradients are to be divided by: at least 1. A `max_norm` of 0 clips nothing."""
    if not max_norm:
        return torch.ones_like(grad_norm)
    return ((grad_norm + EPSILON) / max_norm).clamp(min=1)
