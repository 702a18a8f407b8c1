"""Fused AdamW on each rank's own shards, with clipping and loss scaling folded into the same kernel.

torch's optimizer class fails on parameters that live on different meshes, as they do under tensor parallelism.
The shards themselves are plain tensors.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from launcher.config.training import OptimizerSettings
from launcher.pretrain.distributed.shards import local_shard

EPSILON = 1e-8


@dataclass(frozen=True)
class ParamGroup:
    lr_multiplier: float
    weight_decay: float


class AdamW:
    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        settings: OptimizerSettings,
        lr_multiplier: Callable[[str, Tensor], float],
        steps_taken: int = 0,
    ) -> None:
        """`steps_taken` is for the bias correction, where the moments are then loaded from a checkpoint."""
        self.parameters = parameters
        self.settings = settings
        self.exp_avg = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
        self.exp_avg_sq = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
        # With offload this is the CPU, whatever device computes the gradients.
        self._device = local_shard(next(iter(parameters.values()))).device
        self.steps = {name: torch.full((), float(steps_taken), device=self._device) for name in parameters}
        self._groups: dict[ParamGroup, list[str]] = defaultdict(list)
        for name, parameter in parameters.items():
            decays = settings.decay_norms or parameter.ndim > 1
            group = ParamGroup(lr_multiplier(name, parameter), settings.weight_decay if decays else 0.0)
            self._groups[group].append(name)

    def state_dict(self) -> dict[str, Tensor]:
        """The live tensors, for a checkpoint to save or fill. Its keys are stored, and read KIND.PARAMETER."""
        state = {f"exp_avg.{name}": tensor for name, tensor in self.exp_avg.items()}
        state.update({f"exp_avg_sq.{name}": tensor for name, tensor in self.exp_avg_sq.items()})
        return state

    def set_steps_taken(self, steps: int) -> None:
        for count in self.steps.values():
            count.fill_(steps)

    def zero_grad(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def step(self, lr: float, grad_scale: Tensor, found_inf: Tensor) -> None:
        """Divides the gradients by `grad_scale` and applies them; or, if `found_inf`, changes nothing.

        Both are scalars on the device, so that the host need not wait for them.
        """
        grad_scale = grad_scale.to(self._device, torch.float32)
        found_inf = found_inf.to(self._device, torch.float32)
        for group, names in self._groups.items():
            grads = {name: grad for name in names if (grad := self.parameters[name].grad) is not None}
            adamw(
                params=[local_shard(self.parameters[name]) for name in grads],
                grads=[local_shard(grad) for grad in grads.values()],
                exp_avgs=[local_shard(self.exp_avg[name]) for name in grads],
                exp_avg_sqs=[local_shard(self.exp_avg_sq[name]) for name in grads],
                max_exp_avg_sqs=[],
                state_steps=[self.steps[name] for name in grads],
                fused=True,
                grad_scale=grad_scale,
                found_inf=found_inf,
                lr=lr * group.lr_multiplier,
                beta1=self.settings.adam_beta1,
                beta2=self.settings.adam_beta2,
                weight_decay=group.weight_decay,
                eps=EPSILON,
                amsgrad=False,
                maximize=False,
            )
