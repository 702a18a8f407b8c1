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
    parts = [_squared_norm(grads) / copies for (copies, _), grads in alike.items()]
    return torch.stack(parts).sum().to(context.device)


def _squared_norm(grads: list[Tensor]) -> Tensor:
    """Of them all, in float64. torch's get_total_norm would round each one's to 16 bits."""
    if grads[0].is_cpu:
        # A row at a time. The CPU's kernel keeps a running sum, which falls 1% short over a large embedding.
        of_rows = (torch.linalg.vector_norm(grad, dim=-1, dtype=torch.float32) for grad in grads)
        return torch.stack([norms.double().square().sum() for norms in of_rows]).sum()
    return torch.stack(torch._foreach_norm(grads, dtype=torch.float32)).double().square().sum()


def clip_divisor(grad_norm: Tensor, max_norm: float) -> Tensor:
    """What the gradients are to be divided by: at least 1. A `max_norm` of 0 clips nothing."""
    if not max_norm:
        return torch.ones_like(grad_norm)
    return ((grad_norm + EPSILON) / max_norm).clamp(min=1)
