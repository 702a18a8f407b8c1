"""AdamW as one compiled pass over a weight: it reads the gradient in any type, and writes the working copy too.

That moves 28 bytes a parameter. Casting the gradient, torch's fused kernel and casting the weight back move 44.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

EPSILON = 1e-8
SMALLEST_WEIGHT = 2**20
"""Numbers. For fewer, a call of compiled code takes longer than its work."""


def step_factors(
    steps: Tensor, lr: float, weight_decay: float, betas: tuple[float, float], grad_scale: Tensor, found_inf: Tensor
) -> Tensor:
    """What `update_in_one_pass` needs: (weights, 8), from each weight's count of steps, (weights,), with this one."""
    steps = steps.double()
    step_size = lr / (1 - betas[0] ** steps)
    correction = (1 - betas[1] ** steps).sqrt()
    decay = torch.full_like(steps, 1 - lr * weight_decay)
    factors = torch.stack([step_size, correction, decay, grad_scale.expand_as(steps), found_inf.expand_as(steps)], 1)
    return torch.nn.functional.pad(factors.float(), (0, 3))  # Compiled code wants each row aligned to 16 bytes.


def update_in_one_pass(
    weight: Tensor,
    copy: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    factors: Tensor,
    betas: tuple[float, float],
) -> None:
    """`factors` is a row of `step_factors`."""
    flat = [tensor.detach().view(-1).detach() for tensor in (weight, copy, grad.contiguous(), exp_avg, exp_avg_sq)]
    for tensor in flat:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)  # One kernel serves all sizes.
    _compiled_update()(*flat, factors.detach(), *betas)


@functools.cache
def _compiled_update() -> Callable[..., None]:
    return torch.compile(_update, dynamic=False)


def _update(
    weight: Tensor,
    copy: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    factors: Tensor,
    beta1: float,
    beta2: float,
) -> None:
    step_size, correction, decay, grad_scale, found_inf = factors[:5]
    grad = grad.float() / grad_scale
    new_avg = exp_avg + (1 - beta1) * (grad - exp_avg)
    new_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * grad * grad
    new_weight = weight * decay - step_size * new_avg / (new_avg_sq.sqrt() / correction + EPSILON)
    skips = found_inf > 0
    new_weight = torch.where(skips, weight, new_weight)
    exp_avg.copy_(torch.where(skips, exp_avg, new_avg))
    exp_avg_sq.copy_(torch.where(skips, exp_avg_sq, new_avg_sq))
    copy.copy_(new_weight)
    weight.copy_(new_weight)
