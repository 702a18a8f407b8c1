"""Fused AdamW on each rank's own shards, with clipping and loss scaling folded into the same kernel.

torch's optimizer class and its clipping fail on parameters that live on different meshes, as they do
under tensor parallelism. The shards themselves are plain tensors.
"""

from collections import defaultdict

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

from launcher.config.fm9g.model import Fm9gConfig
from launcher.config.job import TrainJob
from launcher.pretrain.distributed.context import World
from launcher.pretrain.model.build import Model, rate_factor

EPSILON = 1e-8


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def copies_of(parameter: Tensor, world: World) -> int:
    """On how many ranks each of its numbers stands."""
    is_split = isinstance(parameter, DTensor) and "tp" in (parameter.device_mesh.mesh_dim_names or ())
    is_split = is_split and not parameter.placements[-1].is_replicate()  # type: ignore[attr-defined]
    return world.replicas * (1 if is_split else world.tp_size)


class Optimizer:
    def __init__(self, model: Model, fm9g: Fm9gConfig | None, job: TrainJob, world: World) -> None:
        self.job, self.world = job, world
        self.parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.first, self.second = ({name: torch.zeros_like(p) for name, p in self.parameters.items()} for _ in range(2))
        self.steps = {name: torch.zeros((), device=local(p).device) for name, p in self.parameters.items()}
        self.groups: dict[tuple[float, float], list[str]] = defaultdict(list)
        for name, parameter in self.parameters.items():
            decay = job.optimizer.weight_decay if job.optimizer.decay_norms or parameter.ndim > 1 else 0.0
            self.groups[rate_factor(name, parameter, fm9g), decay].append(name)

    def state(self) -> dict[str, Tensor]:
        kinds = {"exp_avg": self.first, "exp_avg_sq": self.second}
        return {f"{kind}.{name}": tensor for kind, tensors in kinds.items() for name, tensor in tensors.items()}

    def set_step(self, updates: int) -> None:
        for step in self.steps.values():
            step.fill_(updates)

    def zero_grad(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def squared_norm(self) -> Tensor:
        """This rank's part: summed over all ranks, it is the square of the whole gradient's norm."""
        by_copies = defaultdict(list)
        for parameter in self.parameters.values():
            if parameter.grad is not None:
                by_copies[copies_of(parameter, self.world)].append(local(parameter.grad))
        parts = [torch.nn.utils.get_total_norm(grads).double() ** 2 / copies for copies, grads in by_copies.items()]
        return torch.stack(parts).sum().to(self.world.device)

    @torch.no_grad()
    def step(self, lr: float, divisor: Tensor, skip: Tensor) -> None:
        """Gradients are divided by `divisor`. Both it and `skip` stay on the device, so the host need not wait."""
        device = next(iter(self.steps.values())).device
        divisor, skip = divisor.to(device, torch.float32), skip.to(device, torch.float32)
        for (factor, decay), group in self.groups.items():
            grads = {name: local(grad) for name in group if (grad := self.parameters[name].grad) is not None}
            weights, first, second, steps = (
                [local(tensors[name]) for name in grads]
                for tensors in (self.parameters, self.first, self.second, self.steps)
            )
            adamw(
                *(weights, list(grads.values()), first, second, [], steps),
                fused=True,
                grad_scale=divisor,
                found_inf=skip,
                lr=lr * factor,
                beta1=self.job.optimizer.adam_beta1,
                beta2=self.job.optimizer.adam_beta2,
                weight_decay=decay,
                eps=EPSILON,
                amsgrad=False,
                maximize=False,
            )
