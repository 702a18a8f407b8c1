"""The table of `inspect_iters`: statistics of every parameter and its gradient."""

import math

import torch

from launcher.console import columns
from launcher.pretrain.optim.adamw import Optimizer, copies_of, local

HEADINGS = ("name", "shape", "max", "min", "std", "mean", "grad_std", "grad_mean")


@torch.no_grad()
def parameter_table(optimizer: Optimizer, step: int) -> str:
    world, rows = optimizer.world, []
    for parameter in optimizer.parameters.values():
        weight = local(parameter).flatten()
        grad = weight[:0] if parameter.grad is None else local(parameter.grad).flatten()
        ends = torch.aminmax(weight) if len(weight) else weight.new_tensor([math.inf, -math.inf])
        sums = torch.stack([weight.sum(), weight @ weight, grad.sum(), grad @ grad])
        rows.append(torch.cat([torch.stack(list(ends)), sums / copies_of(parameter, world) / parameter.numel()]))
    ranks = torch.stack(world.gather(torch.stack(rows).cpu())).double()
    figures = torch.cat([ranks[..., 1:2].amax(0), ranks[..., :1].amin(0), ranks[..., 2:].sum(0)], 1).tolist()
    table: list[tuple[str, ...]] = [HEADINGS]
    for (name, parameter), (high, low, mean, square, grad_mean, grad_square) in zip(
        optimizer.parameters.items(), figures, strict=True
    ):
        values = (high, low, _deviation(mean, square), mean, _deviation(grad_mean, grad_square), grad_mean)
        table.append((name, "x".join(map(str, parameter.shape)), *(f"{value:.3e}" for value in values)))
    return columns(table, indent=f"inspect {step}  ")


def _deviation(mean: float, mean_square: float) -> float:
    return math.sqrt(max(0.0, mean_square - mean**2))
