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
from launcher.pretrain.distributed.working_copies import WorkingCopies
from launcher.pretrain.optim.one_pass import EPSILON, SMALLEST_WEIGHT, step_factors, update_in_one_pass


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
        working_copies: WorkingCopies | None = None,
    ) -> None:
        """`steps_taken` is for the bias correction, where the moments are then loaded from a checkpoint.

        With `working_copies`, large weights are updated by compiled code, together with their copies.
        """
        self.working_copies = working_copies
        self._undivided: dict[str, Tensor] = {}
        """By name, the `grad_scale` of each gradient that the last step left as it was. It divides the others."""
        self.parameters = parameters
        self.settings = settings
        self.exp_avg = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
        self.exp_avg_sq = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
        # With offload this is the CPU, whatever device computes the gradients. Muon may leave it nothing of a LoRA.
        self._device = next((local_shard(parameter).device for parameter in parameters.values()), None)
        self.steps = {name: torch.full((), float(steps_taken), device=self._device) for name in parameters}
        self._groups: dict[ParamGroup, list[str]] = defaultdict(list)
        for name, parameter in parameters.items():
            decays = settings.decay_norms or parameter.ndim > 1
            group = ParamGroup(lr_multiplier(name, parameter), settings.weight_decay if decays else 0.0)
            self._groups[group].append(name)

    def state_dict(self) -> dict[str, Tensor]:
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
        grad_scale = grad_scale.to(device=self._device, dtype=torch.float32)
        found_inf = found_inf.to(device=self._device, dtype=torch.float32)
        self._undivided = {}
        for name, parameter in self.parameters.items():
            if parameter.grad is None:
                continue
            if self.working_copies and parameter.numel() >= SMALLEST_WEIGHT:
                self._undivided[name] = grad_scale
            elif parameter.grad.dtype != parameter.dtype:
                # Before any update, so that a step that runs out of memory has changed nothing.
                parameter.grad = parameter.grad.float()
        for group, names in self._groups.items():
            group_lr = lr * group.lr_multiplier
            in_one_pass = [name for name in names if name in self._undivided]
            if in_one_pass:
                self._one_pass_step(in_one_pass, group_lr, group.weight_decay, grad_scale, found_inf)
            others = [name for name in names if name not in self._undivided]
            self._fused_step(others, group_lr, group.weight_decay, grad_scale, found_inf)

    @torch.no_grad()
    def applied_gradient(self, name: str) -> Tensor | None:
        grad = self.parameters[name].grad
        if grad is None:
            return None
        return grad.float() / self._undivided[name] if name in self._undivided else local_shard(grad)

    def _fused_step(self, names: list[str], lr: float, decay: float, grad_scale: Tensor, found_inf: Tensor) -> None:
        grads = {name: grad for name in names if (grad := self.parameters[name].grad) is not None}
        weights = [local_shard(self.parameters[name]) for name in grads]
        adamw(
            params=weights,
            grads=[local_shard(grad) for grad in grads.values()],
            exp_avgs=[local_shard(self.exp_avg[name]) for name in grads],
            exp_avg_sqs=[local_shard(self.exp_avg_sq[name]) for name in grads],
            max_exp_avg_sqs=[],
            state_steps=[self.steps[name] for name in grads],
            fused=True,
            grad_scale=grad_scale,
            found_inf=found_inf,
            lr=lr,
            beta1=self.settings.adam_beta1,
            beta2=self.settings.adam_beta2,
            weight_decay=decay,
            eps=EPSILON,
            amsgrad=False,
            maximize=False,
        )
        torch.autograd.graph.increment_version(weights)  # The kernel does not, and working copies go by that.

    def _one_pass_step(self, names: list[str], lr: float, decay: float, grad_scale: Tensor, found_inf: Tensor) -> None:
        assert self.working_copies
        steps = [self.steps[name] for name in names]
        torch._foreach_add_(steps, [1 - found_inf] * len(steps))
        betas = self.settings.adam_beta1, self.settings.adam_beta2
        all_factors = step_factors(torch.stack(steps), lr, decay, betas, grad_scale, found_inf)
        for name, factors in zip(names, all_factors, strict=True):
            weight = self.parameters[name]
            assert weight.grad is not None
            copy = self.working_copies.of(weight)
            update_in_one_pass(weight, copy, weight.grad, self.exp_avg[name], self.exp_avg_sq[name], factors, betas)
            self.working_copies.mark_fresh(weight)
